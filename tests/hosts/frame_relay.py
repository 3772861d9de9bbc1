"""Relays a test host's Ethernet frames to the bridge, to record them and to corrupt one.

Run as a program, this file is the relay process, in the network namespace of the test's switch.
"""

import select
import socket
import subprocess
import sys
from pathlib import Path

ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_VNET_HDR = 15  # Frames keep their offloaded checksums, so a changed one needs no new sum.
FRAME_BYTES_MAX = 2**17
TLS_RECORD_PREFIX = b"\x17\x03\x03"
CORRUPTED_FRAME_BYTES_MIN = 1200  # Larger than a handshake message or a heartbeat.


class FrameRelay:
    """Puts itself between `host` and the bridge of `network`. Every frame is written to `path`."""

    def __init__(self, network, host, path):
        self._path = Path(path)
        bridge_device = f"{host.name}-relay"
        network.switch.run_shell(f"""
            ip link set {host.name} nomaster
            ip link add {bridge_device} type veth peer name {host.name}-port
            ip link set {host.name}-port master bridge0 up
            ip link set {bridge_device} up""")
        program = [sys.executable, "-SI", __file__, host.name, bridge_device, path]
        self._process = subprocess.Popen(
            [*network.switch.command, *program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._process.stdout.readline() == b"ready\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def corrupt_next_frame(self, field):
        """Flips a bit in the next large frame that the host sends.

        `field` is "payload", or "length" for that of the frame's first TLS record.
        """
        self._process.stdin.write(f"{field}\n".encode())
        self._process.stdin.flush()
        assert self._process.stdout.readline() == b"ready\n"

    def read_capture(self):
        return self._path.read_bytes()


def open_device(name):
    device = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    device.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    device.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
    device.bind((name, ETH_P_ALL))
    return device


def relay_frames(host_device, bridge_device, capture):
    """Runs until stdin closes. A line on stdin names a field to corrupt."""
    field = None
    print("ready", flush=True)
    while True:
        for source in select.select([sys.stdin, host_device, bridge_device], [], [])[0]:
            if source is sys.stdin:
                if not (field := sys.stdin.readline().strip()):
                    return
                print("ready", flush=True)
                continue
            data, (_, _, packet_type, *_) = source.recvfrom(FRAME_BYTES_MAX)
            if packet_type == socket.PACKET_OUTGOING:
                continue
            frame = bytearray(data)
            if field and source is host_device and len(frame) >= CORRUPTED_FRAME_BYTES_MIN:
                offset = -101 if field == "payload" else frame.index(TLS_RECORD_PREFIX) + 3
                frame[offset] ^= 0x10
                field = None
            capture.write(frame)
            (bridge_device if source is host_device else host_device).send(frame)


if __name__ == "__main__":
    with open(sys.argv[3], "wb", buffering=0) as capture_file:
        relay_frames(open_device(sys.argv[1]), open_device(sys.argv[2]), capture_file)
