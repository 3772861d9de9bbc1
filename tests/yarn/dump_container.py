"""Prints a task's environment as JSON, and waits until the file named by argv[1] exists."""

import base64
import ctypes
import errno
import json
import os
import socket
import sys
import time
from pathlib import Path

import helper
import packed


def is_port_reserved(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        try:
            probe.bind((host, int(port)))
        except OSError as failure:
            return failure.errno == errno.EADDRINUSE
    return False


def is_shipped(path):
    return "/filecache/" in str(Path(path).resolve(strict=True))


def list_agent_libraries():
    """Returns the paths of Shoal's dependencies that this container's agent has loaded."""
    maps = Path(f"/proc/{os.getppid()}/maps").read_text().split()
    return [word for word in maps if any(f"/lib{n}" in word for n in ("uv", "nghttp2", "jansson"))]


for name in "libgiven.so", "libpacked.so", "libtensorflow_framework.so.2", "libshoal.so.0":
    ctypes.CDLL(name)
config = json.loads(os.environ["TF_CONFIG"])
dump = {
    "arguments": sys.argv[2:],
    "variable": os.environ["SPECIAL_STRINGS"],
    "config": config,
    "port_is_reserved": is_port_reserved(
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    ),
    "contents": [
        packed.ANSWER,
        helper.ANSWER,
        Path("data.zip/rows").read_text(),
        Path('a "$b" }} ✓:').read_text(),
    ],
    "library_path": os.environ["LD_LIBRARY_PATH"].split(":"),
    "libtensorflow_is_shipped": is_shipped(os.environ["SHOAL_LIBTENSORFLOW"]),
    "own_libraries_are_shipped": {is_shipped(path) for path in list_agent_libraries()} == {True},
    "tokens": base64.b64encode(
        Path(os.environ["HADOOP_TOKEN_FILE_LOCATION"]).read_bytes()
    ).decode(),
}
print(json.dumps(dump))
print("to stderr", file=sys.stderr)
while not Path(sys.argv[1]).exists():
    time.sleep(0.1)
