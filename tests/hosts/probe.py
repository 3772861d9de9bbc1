"""Checks from a test host whether a task server admits its connections."""

import subprocess
import sys

PORT = 2222

# Sends the HTTP/2 connection preface, and prints the result.
PROBE_PROGRAM = r"""
import socket, sys
try:
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
        print("served" if connection.recv(1) else "refused")
except ConnectionRefusedError:
    print("not listening")
except ConnectionError:
    print("refused")
"""


def probe_server(host, address):
    command = [*host.command, sys.executable, "-SIc", PROBE_PROGRAM, address, str(PORT)]
    return subprocess.check_output(command, text=True).strip()
