"""Questions to Slurm. None needs `sacct`, which clusters without accounting lack."""

import os
import subprocess

from layerprof.spec.errors import UsageError
from layerprof.sweep.sbatch import Cluster, ClusterError


def _ask(*command: str) -> str:
    # SQUEUE_PARTITION and its like would hide jobs from us, which would then seem to have ended.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=plain)
    except FileNotFoundError:
        raise UsageError(f"--slurm needs Slurm's {command[0]} command, which is not here") from None
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def offers_gpus(cluster: Cluster) -> bool:
    chosen = (
        [f"--partition={cluster.options['partition']}"] if "partition" in cluster.options else []
    )
    return "gpu" in _ask("sinfo", "--noheader", "--format=%G", *chosen)


def _ours(name: str) -> tuple[str, str]:
    return f"--user={os.getuid()}", f"--name={name}"


def live_states(name: str) -> list[str]:
    """The state of each task of that name that is waiting, running or ending."""
    return _ask("squeue", "--all", "--noheader", "--array", "--format=%T", *_ours(name)).split()


def cancel(name: str) -> None:
    _ask("scancel", *_ours(name))
