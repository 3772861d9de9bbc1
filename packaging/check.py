"""Checks wheels and jars: each bundles the libraries that it links, with their licences.

usage: check.py ARCHIVE...
"""

import io
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from zipfile import ZipFile

from elftools.elf.elffile import ELFFile

GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|rt|pthread)\.so\.\d+")
COMPILED_IN = {"uthash", "openssl"}
TLS_SYMBOL = re.compile(r"(SSL|TLS|EVP|BIO|ERR|OPENSSL|OSSL|CRYPTO|SHA256)_.*")
WHEEL_BYTES_MAX = 8_000_000


def read_elf_files(archive: ZipFile) -> Iterator[ELFFile]:
    for content in map(archive.read, archive.namelist()):
        if content.startswith(b"\x7fELF"):
            yield ELFFile(io.BytesIO(content))


def list_tls_symbols(archive: ZipFile) -> set[str]:
    """Returns OpenSSL's dynamic symbols, through which another TLS library could interfere."""
    return {
        symbol.name
        for file in read_elf_files(archive)
        for symbol in file.get_section_by_name(".dynsym").iter_symbols()
        if TLS_SYMBOL.fullmatch(symbol.name)
    }


def list_linked_libraries(archive: ZipFile) -> set[str]:
    """Returns the DT_NEEDED entries of the archive's native code, excluding glibc."""
    names: set[str] = set()
    for file in read_elf_files(archive):
        dynamic = file.get_section_by_name(".dynamic")
        names.update(tag.needed for tag in dynamic.iter_tags("DT_NEEDED"))
    return {name for name in names if not GLIBC.fullmatch(name)}


def get_project_name(library: str) -> str:
    """Drops the version, and the hash that auditwheel adds: libuv-0a1b2c3d.so.1 is libuv."""
    return re.sub(r"(-[0-9a-f]{8})?\.so.*", "", library)


def find_violations(path: str) -> Iterator[str]:
    with ZipFile(path) as archive:
        sizes = {PurePosixPath(file.filename): file.compress_size for file in archive.infolist()}
        linked = list_linked_libraries(archive)
        tls_symbols = list_tls_symbols(archive)

    if tls_symbols:
        yield f"imports or exports OpenSSL's symbols, such as {min(tls_symbols)}"

    for library in linked - {file.name for file in sizes}:
        yield f"links {library} but does not bundle it"

    used = set(map(get_project_name, linked)) | (COMPILED_IN if linked else set())
    licensed = {file.stem for file in sizes if file.match("licenses/*.txt")}
    for project in used - licensed:
        yield f"lacks the licence of {project}"
    for project in licensed - used:
        yield f"has the licence of {project}, which it does not use"

    size_bytes = sum(size for file, size in sizes.items() if file.suffix != ".jar")
    if path.endswith(".whl") and size_bytes > WHEEL_BYTES_MAX:
        yield f"takes {size_bytes:,} bytes without the jar, over the limit of {WHEEL_BYTES_MAX:,}"


if __name__ == "__main__":
    found = [
        f"{path} {violation}"
        for path in sys.argv[1:]
        for violation in sorted(find_violations(path))
    ]
    sys.exit("\n".join(found) or None)
