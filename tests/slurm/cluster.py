"""A real Slurm cluster of two nodes, all on this machine's loopback, with no root needed."""

import getpass
import os
import signal
import subprocess
from pathlib import Path

from polling import wait_until
from task_servers import reserve_address

NODES = ["n1", "n2"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/{process_tracker}
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
MessageTimeout=60
KillWait=10
NodeName=DEFAULT CPUs=4 RealMemory=2000
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} Gres=gpu:fake:4
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} Gres=gpu:fake:2
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=second Nodes=n2 State=UP
"""

# Slurm only checks that the files exist.
GRES_CONFIGURATION = """
NodeName=n1 Name=gpu Type=fake File={home}/gpu[0-3]
NodeName=n2 Name=gpu Type=fake File={home}/gpu[0-1]
"""


class Cluster:
    """n1 has four fake GPUs, and n2 has two.

    The `process_tracker` "linuxproc" signals every process of a step. "pgid" signals only an agent,
    as Slurm's default "cgroup" does, which needs root and creates cgroups at the hierarchy's root.
    """

    def __init__(self, home: Path, process_tracker: str) -> None:
        self._home = home
        self._daemons = []
        ports = [reserve_address().split(":")[1] for _ in range(3)]
        configuration = CONFIGURATION.format(
            home=home, user=getpass.getuser(), ports=ports, process_tracker=process_tracker
        )
        (home / "slurm.conf").write_text(configuration)
        (home / "gres.conf").write_text(GRES_CONFIGURATION.format(home=home))
        for index in range(4):
            (home / f"gpu{index}").symlink_to(os.devnull)
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}

    def _start(self, *command: str) -> None:
        with (self._home / "daemons.log").open("a") as log:
            self._daemons.append(
                subprocess.Popen(command, env=self._get_environment(), stdout=log, stderr=log)
            )

    def _get_environment(self) -> dict[str, str]:
        return os.environ | self.env | {"PATH": os.environ["PATH"] + ":/usr/sbin"}

    def __call__(self, *command: str) -> str:
        return subprocess.check_output(command, env=self._get_environment(), text=True).strip()

    def start(self) -> None:
        home = self._home
        self("mungekey", "--create", f"--keyfile={home}/munge.key")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        # Without --force, munged rejects a socket in a private directory.
        self._start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists, "munged")
        self._start("slurmctld", "-D", "-c")
        for node in NODES:
            (home / node).mkdir()
            self._start("slurmd", "-D", "-N", node)
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            log = (self._home / "daemons.log").read_text(errors="replace")
            assert all(daemon.poll() is None for daemon in self._daemons), log
            return self("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle"

        wait_until(lambda: is_idle() and not self.list_jobs(), "both nodes to be idle")

    def list_jobs(self, fields: str = "%i") -> list[str]:
        return self("squeue", "-h", "-o", fields).splitlines()

    def close(self) -> None:
        for daemon in self._daemons:
            daemon.send_signal(signal.SIGKILL)
            daemon.wait()
