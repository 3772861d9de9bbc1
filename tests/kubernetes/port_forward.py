"""The kubelet's side of `kubectl port-forward`: SPDY/3.1, with two streams for each connection."""

import asyncio
import contextlib
import mmap
import shutil
import ssl
import struct
import zlib

SYN_STREAM, SYN_REPLY, RST_STREAM, PING = 1, 2, 3, 6
CONTROL_PREFIX = 0x80030000
FLAG_FIN = 1
DICTIONARY_BYTES = 1423

UPGRADE_RESPONSE = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
    b"X-Stream-Protocol-Version: portforward.k8s.io\r\n\r\n"
)


def read_header_dictionary():
    """Returns the zlib dictionary of SPDY's headers, from the copy in kubectl."""
    with (
        open(shutil.which("kubectl"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
    ):
        start = program.find(b"\0\0\0\x07options\0\0\0\x04head")
        return program[start : start + DICTIONARY_BYTES]


def parse_headers(block):
    strings, offset = [], 4
    while offset < len(block):
        length = int.from_bytes(block[offset : offset + 4])
        strings.append(block[offset + 4 : offset + 4 + length].decode())
        offset += 4 + length
    return dict(zip(strings[::2], strings[1::2], strict=True))


class Session:
    """One kubectl's connection to the pod at `address`."""

    def __init__(self, writer, address, dictionary):
        self._writer, self._address = writer, address
        self._compressor = zlib.compressobj(zdict=dictionary)
        self._decompressor = zlib.decompressobj(zdict=dictionary)
        self._error_streams = {}  # By request id.
        self._pod_writers = {}  # By data stream.
        self._tasks = set()

    def _send_frame(self, prefix, payload, flags=0):
        if not self._writer.is_closing():
            self._writer.write(struct.pack("!II", prefix, flags << 24 | len(payload)) + payload)

    async def _copy_from_pod(self, reader, stream, error_stream):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                self._send_frame(stream, data)
                await self._writer.drain()
        self._send_frame(stream, b"", FLAG_FIN)
        self._send_frame(error_stream, b"", FLAG_FIN)

    async def _open_stream(self, stream, payload):
        headers = parse_headers(self._decompressor.decompress(payload[10:]))
        no_headers = self._compressor.compress(bytes(4)) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
        self._send_frame(CONTROL_PREFIX | SYN_REPLY, payload[:4] + no_headers)
        if headers["streamtype"] == "error":
            self._error_streams[headers["requestid"]] = stream
            return
        error_stream = self._error_streams.pop(headers["requestid"])
        try:
            reader, self._pod_writers[stream] = await asyncio.wait_for(
                asyncio.open_connection(self._address, headers["port"]), timeout=5
            )
        except OSError as error:
            self._send_frame(error_stream, f"error forwarding port: {error}".encode(), FLAG_FIN)
            self._send_frame(stream, b"", FLAG_FIN)
        else:
            self._tasks.add(asyncio.create_task(self._copy_from_pod(reader, stream, error_stream)))

    async def handle_frame(self, prefix, flags, payload):
        stream = int.from_bytes(payload[:4])
        if prefix == CONTROL_PREFIX | SYN_STREAM:
            await self._open_stream(stream, payload)
        elif prefix == CONTROL_PREFIX | PING:
            self._send_frame(prefix, payload)
        elif prefix == CONTROL_PREFIX | RST_STREAM and stream in self._pod_writers:
            self._pod_writers.pop(stream).close()
        elif prefix in self._pod_writers:
            self._pod_writers[prefix].write(payload)
            if flags & FLAG_FIN:
                self._pod_writers.pop(prefix).close()

    def close(self):
        for task in self._tasks:
            task.cancel()
        for writer in [self._writer, *self._pod_writers.values()]:
            writer.close()


def serve_forwards(listen_address, find_address):
    """`find_address(namespace, name)` returns a pod's IP address."""
    dictionary = read_header_dictionary()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("tls.crt", "tls.key")

    async def handle_connection(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        _, _, namespace, name = request.split()[1].decode().split("?")[0].split("/")
        writer.write(UPGRADE_RESPONSE)
        session = Session(writer, find_address(namespace, name), dictionary)
        with contextlib.closing(session), contextlib.suppress(EOFError, OSError):
            while True:
                prefix, word = struct.unpack("!II", await reader.readexactly(8))
                await session.handle_frame(
                    prefix, word >> 24, await reader.readexactly(word & 0xFFFFFF)
                )

    async def run_server():
        server = await asyncio.start_server(handle_connection, *listen_address, ssl=context)
        await server.serve_forever()

    asyncio.run(run_server())
