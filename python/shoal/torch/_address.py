"""Chooses the address on which rank 0's driver listens, when there is no `shoal run`."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

type _Address = ipaddress.IPv4Address | ipaddress.IPv6Address

LOOPBACK_HOST = "127.0.0.1"

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # The interface name, and the address of a sockaddr_in.


def get_network_id() -> str:
    """Returns a string that is equal in processes that share a loopback interface."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot_id} {Path('/proc/self/ns/net').stat().st_ino}"


def get_gloo_interface() -> str | None:
    """Returns the first interface of GLOO_SOCKET_IFNAME, unless SHOAL_INTERFACE overrides it."""
    if os.environ.get("SHOAL_INTERFACE"):
        return None
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or None


def choose_external_host(store: Store) -> str:
    """Returns an address of this host that other hosts can reach, if it has one."""
    for address in _generate_candidates(store):
        if not address.is_loopback:
            return f"[{address}]" if address.version == 6 else str(address)
    return LOOPBACK_HOST


def _generate_candidates(store: Store) -> Iterator[_Address]:
    """Yields addresses of this host, best first.

    The store's host may be "localhost" on that host alone, and Debian resolves a host's own name to
    127.0.1.1, so any of them may be a loopback address.
    """
    if interface := os.environ.get("SHOAL_INTERFACE") or get_gloo_interface():
        yield from _get_interface_addresses(interface)
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        yield from _get_source_addresses(store.host)
    for route in Path("/proc/net/route").read_text().splitlines()[1:]:
        _, destination, gateway, *_ = route.split()
        if int(destination, 16) == 0:
            gateway_bytes = int(gateway, 16).to_bytes(4, sys.byteorder)
            yield from _get_source_addresses(socket.inet_ntoa(gateway_bytes))
    yield from _get_source_addresses(socket.gethostname())
    for _, name in socket.if_nameindex():
        yield from _get_interface_addresses(name)


def _get_source_addresses(host: str) -> list[_Address]:
    """Returns the local address of the route to `host`, or [] if there is no route."""
    with contextlib.suppress(OSError):
        family, _, _, _, remote = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(remote)  # Selects a route without sending anything.
            return [ipaddress.ip_address(probe.getsockname()[0])]
    return []


def _get_interface_addresses(name: str) -> list[_Address]:
    """Returns the IPv4 address and the global IPv6 addresses of the interface `name`."""
    addresses: list[_Address] = []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(name.encode(), b""))
        addresses.append(ipaddress.IPv4Address(_IFREQ.unpack(reply)[1]))
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, _, _, scope, _, interface = line.split()
            if interface == name and int(scope, 16) == 0:
                addresses.append(ipaddress.IPv6Address(int(address, 16)))
    return addresses
