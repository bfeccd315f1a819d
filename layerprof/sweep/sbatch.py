"""What a sweep asks of Slurm: `--slurm`, `--sbatch` and `--slurm-tasks`, checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from layerprof.spec.errors import UsageError, spelling

# The merge depends on these.
_OURS = ("array", "chdir", "clusters", "error", "job-name", "nodes", "output", "wait", "wrap")


class ClusterError(RuntimeError):
    """Slurm refused the jobs, or they ended with cases still missing."""


@dataclass(frozen=True)
class Cluster:
    options: Mapping[str, str | bool]  # of sbatch; True for one without a value
    tasks: int | None


def _pairs(value: object) -> list[tuple[object, object]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return [pair for item in value for pair in _pairs(item)]
    if not isinstance(value, str):
        raise UsageError(f"--sbatch takes OPTION=VALUE, not {value!r}")
    key, equals, text = value.partition("=")
    return [(key, text if equals else True)]


def sbatch_options(value: object) -> dict[str, str | bool]:
    """From `OPTION=VALUE` texts, a mapping, or a list of either."""
    options: dict[str, str | bool] = {}
    for typed, given in _pairs(value):
        name = spelling(typed).removeprefix("--")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise UsageError(f"--sbatch takes long options, such as partition=gpu, not {typed!r}")
        if name in _OURS:
            raise UsageError(f"--sbatch cannot set {name}, which layerprof depends on")
        if name in options:
            raise UsageError(f"--sbatch names {name} twice")
        # A line break would end the #SBATCH comment, and the shell would run the rest.
        if not isinstance(given, str | int | float) or not (str(given) or "\n").isprintable():
            raise UsageError(f"--sbatch {name} takes one line of text, not {given!r}")
        if spelling(given) != "false":
            options[name] = spelling(given) == "true" or str(given)
    return options
