"""A job of scripted members, with the driver on the switch and agents on test hosts."""

import os
import secrets

from group.scripted_job import Job


class MultiHostJob(Job):
    def __init__(self, bin_dir, network, size, *options, ipv6=False):
        switch = network.switch
        self.address = f"[{switch.address6}]:7000" if ipv6 else f"{switch.address}:7000"
        self._environment = os.environ | {"SHOAL_SECRET": secrets.token_hex(32)}
        options += ("--listen", self.address)
        super().__init__(bin_dir, size, *options, prefix=switch.command, env=self._environment)

    def start_agent(self, host, slot_count):
        agent = [self.bin_dir / "shoal", "agent", self.address, "-n", slot_count]
        return self.spawn([*host.command, *agent], self._environment)


def filter_by_host(host, processes):
    namespace = os.readlink(f"/proc/{host.pid}/ns/net")
    return [
        process
        for process in processes
        if os.readlink(process.get_proc_path("ns/net")) == namespace
    ]
