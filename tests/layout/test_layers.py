"""Includes between directories point one way, at every level of the tree."""

import os
import re
from pathlib import Path, PurePath

import pytest

ROOT = Path(__file__).resolve().parents[2]

# For each directory, the order of its subdirectories, lowest first. A subdirectory may include
# itself and those of earlier layers. Names in one string share a layer, and "." stands for the
# files directly in the directory.
LAYERS = {
    ".": ["include", "proto", "src"],
    "include": ["shoal"],
    "src": ["base", "simd", "rpc", "control", "driver", "group server client", "launch", "cli"],
    "src/rpc": [". net protobuf", "framing tls", "grpc", "codec"],
    "src/driver": ["common", "members shards", "job", "monitor record", "service"],
    "src/driver/monitor": ["page", "."],
    "src/group": ["core os", "connect", "control", "transport", "progress", "p2p", "."],
    "src/server": [
        "commit",
        "kernels",
        "core tables",
        "tensorflow",
        "checkpoint executor",
        "native",
        "replication",
        ".",
    ],
    "src/server/tensorflow": ["c_api", "child", "."],
    "src/launch": ["util", "job", "logs", "agent", ".", "backends", "client"],
    "src/launch/backends": [".", "kubernetes slurm yarn"],
}

# Directories outside the library may include only themselves and the public headers.
PUBLIC_API_USERS = ["python", "java", "examples"]


def find_includes(root, source):
    """Yields the directory, relative to `root`, of each project file that `source` includes."""
    pattern = r'^\s*#\s*(?:include|embed)\s*["<](.+?)[">]'
    for name in re.findall(pattern, source.read_text(), re.MULTILINE):
        candidates = [base / name for base in (source.parent, root / "include", root / "src")]
        if name.startswith("proto/"):
            yield PurePath("proto")
        elif found := next((path for path in candidates if path.is_file()), None):
            yield PurePath(os.path.relpath(found.parent, root))


def get_layer(parent, name):
    """Returns the index of the layer of `parent`/`name`, or None if LAYERS does not list it."""
    layers = LAYERS.get(str(parent), [])
    return next((index for index, layer in enumerate(layers) if name in layer.split()), None)


def may_include(user, used):
    if user.parts[0] in PUBLIC_API_USERS:
        return used.parts[0] in (user.parts[0], "include")
    if user == used:
        return True
    parent = PurePath(os.path.commonpath([user, used]))
    user_layer, used_layer = (
        get_layer(parent, (*path.relative_to(parent).parts, ".")[0]) for path in (user, used)
    )
    return None not in (user_layer, used_layer) and used_layer < user_layer


def find_violations(root):
    return {
        f"{source.relative_to(root)} includes {used}"
        for top in ["include", "src", *PUBLIC_API_USERS]
        for source in (root / top).rglob("*.[ch]")
        for used in find_includes(root, source)
        if not may_include(source.parent.relative_to(root), used)
    }


def test_the_layers_list_exactly_the_source_directories():
    actual = {path.relative_to(ROOT) for path in (ROOT / "src").rglob("*") if path.is_dir()}
    listed = {
        PurePath(parent, name)
        for parent, layers in LAYERS.items()
        for name in " ".join(layers).split()
        if parent.startswith("src")
    }
    assert actual == listed


def test_includes_point_to_earlier_layers():
    assert find_violations(ROOT) == set()


@pytest.mark.parametrize(
    ("user", "line", "used"),
    [
        ("src/base", '#include "rpc/net/x.h"', "src/rpc/net"),
        ("src/client", '#  include "../server/x.h"', "src/server"),
        ("src/group/core", '#include "group/transport/x.h"', "src/group/transport"),
        ("src/group/transport", '#include "group/x.h"', "src/group"),
        ("src/group", '#include "group/unlisted/x.h"', "src/group/unlisted"),
        ("src/launch/backends/slurm", '#include "../yarn/x.h"', "src/launch/backends/yarn"),
        ("python", "#include <base/x.h>", "src/base"),
        ("src/cli", '#include "../../tests/x.h"', "tests"),
    ],
)
def test_a_violation_is_found(tmp_path, user, line, used):
    for path, text in [(f"{user}/user.c", line), (f"{used}/x.h", "")]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert find_violations(tmp_path) == {f"{user}/user.c includes {used}"}
