"""Times encrypted allreduce between test hosts, beside plain text and unencrypted Gloo."""

import statistics

from compare import (
    KIB,
    LINK_BYTES_PER_US,
    MIB,
    format_number,
    format_size,
    print_heading,
    print_row,
    time_on_hosts,
)
from hosts.network import Network
from libraries import GLOO_HARNESS, HARNESS, BenchmarkCase

SIZES = [4 * KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB]
SHAPED_BYTES = 25 * MIB
ROUND_COUNT = 3

# Each library's program, and its options for `shoal run`.
LIBRARIES = {
    "Shoal, TLS": ([HARNESS], []),
    "Shoal, plain text": ([HARNESS], ["--encryption=off"]),
    "Gloo, plain text": (GLOO_HARNESS, []),
}


def time_library(network: Network, per_host: int, name: str, sizes: list[int]) -> list[float]:
    program, options = LIBRARIES[name]
    arguments = [word for size in sizes for word in BenchmarkCase(size).get_arguments()]
    return time_on_hosts(network, per_host, [*program, *arguments], options)


def compare_shaped_links() -> None:
    title = f"Allreduce of {format_size(SHAPED_BYTES)} on links of 1 Gbit/s"
    print_heading(title, "Hosts", "Library", "ms", "Of bound")
    for host_count, per_host in ((4, 1), (2, 2)):
        bound_us = 2 * SHAPED_BYTES * (host_count - 1) / host_count / LINK_BYTES_PER_US
        with Network(host_count) as network:
            network.limit_bandwidth("1gbit")
            for name in ("Shoal, TLS", "Shoal, plain text"):
                [time_us] = time_library(network, per_host, name, [SHAPED_BYTES])
                print_row(
                    f"{host_count} of {per_host}",
                    name,
                    f"{time_us / 1e3:.0f}",
                    f"{bound_us / time_us:.1%}",
                )


def compare_unshaped_links() -> None:
    title = "Allreduce on unshaped links, microseconds per call"
    print_heading(title, "Hosts", "Library", *map(format_size, SIZES))
    for host_count, round_count in ((2, ROUND_COUNT), (4, 1)):
        with Network(host_count) as network:
            rounds = [
                {name: time_library(network, 1, name, SIZES) for name in LIBRARIES}
                for _ in range(round_count)
            ]
        times = {
            name: [
                statistics.median(column) for column in zip(*(r[name] for r in rounds), strict=True)
            ]
            for name in LIBRARIES
        }
        for name, row in times.items():
            print_row(host_count, name, *map(format_number, row))
        pairs = zip(times["Shoal, TLS"], times["Gloo, plain text"], strict=True)
        print_row(
            host_count,
            "Shoal, TLS / Gloo",
            *(f"{gloo_us / tls_us:.2f}x" for tls_us, gloo_us in pairs),
        )


if __name__ == "__main__":
    compare_shaped_links()
    compare_unshaped_links()
