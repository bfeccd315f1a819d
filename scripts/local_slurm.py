"""Runs a one-node Slurm on loopback, without accounting, for as long as a command runs.

    python scripts/local_slurm.py layerprof sweep configs/quick.yaml --slurm

Needs Debian's slurmctld, slurmd and slurm-client. It has no authentication, so any user of this
machine can run jobs as you while it is up: use it in a container, or on a machine of your own.
"""

import argparse
import getpass
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONFIG = """\
ClusterName=local
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes={host} Default=YES
"""


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _wait_for(command: list[str], answer: str, environment: dict[str, str]) -> bool:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode == 0 and done.stdout.strip() == answer:
            return True
        time.sleep(0.1)
    return False


@contextmanager
def local_slurm() -> Iterator[Path]:
    """Yields the file to name in SLURM_CONF."""
    host = socket.gethostname()
    # The daemons listen on the address of the host's name.
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        raise OSError(f"{host} is not a loopback address, so others could reach this Slurm")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        config, log = folder / "slurm.conf", folder / "daemons.log"
        names = {"host": host.partition(".")[0], "user": getpass.getuser(), "folder": folder}
        config.write_text(CONFIG.format(ports=_free_ports(2), **names))
        (folder / "spool").mkdir()
        environment = os.environ | {"SLURM_CONF": str(config)}
        output = stack.enter_context(log.open("w"))
        for daemon in ("slurmctld", "slurmd"):
            process = subprocess.Popen(
                [f"/usr/sbin/{daemon}", "-D"],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the command, which then cancels its jobs
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
        if not _wait_for(["sinfo", "--noheader", "--format=%T"], "idle", environment):
            raise RuntimeError(f"Slurm did not start:\n{log.read_text()}")
        try:
            yield config
        finally:
            subprocess.run(["scancel", "--partition=main"], env=environment, check=True)
            _wait_for(["squeue", "--noheader"], "", environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="by default, a shell")
    command = parser.parse_args().command or ["bash"]
    with local_slurm() as config:
        return subprocess.call(command, env=os.environ | {"SLURM_CONF": str(config)})


if __name__ == "__main__":
    sys.exit(main())
