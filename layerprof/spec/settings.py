"""Settings from the flags that `measure` and the command line share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layerprof.spec.case import EFFORTS, Settings
from layerprof.spec.errors import UsageError, choose
from layerprof.spec.values import switch, whole_number


def text(what: str, value: object) -> str:
    is_text = isinstance(value, str | int | float | os.PathLike) and "\0" not in str(value)
    if not is_text or not str(value):
        raise UsageError(f"{what} takes one piece of text, not {value!r}")
    return str(value).encode(errors="replace").decode()


def user_path(what: str, value: object) -> Path:
    try:
        return Path(text(what, value)).expanduser()
    except RuntimeError:
        raise UsageError(f"{what} {value} is in the home folder of no known user") from None


def _trace_folder(value: object) -> str:
    folder = user_path("--trace", value).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"--trace takes a folder that can be written, unlike {value}")
    return str(folder)


def read_settings(flags: Mapping[str, Any]) -> Settings:
    """`flags` holds only those that were given."""
    return Settings(
        effort=choose("--effort", flags.get("effort", "normal"), EFFORTS),
        check=not switch("--no-check", flags.get("no_check", False)),
        cold=switch("--cold", flags.get("cold", False)),
        seed=whole_number("--seed", flags.get("seed", 0), 0, 2**32 - 1),
        label=text("--label", flags["label"]) if "label" in flags else None,
        breakdown=switch("--breakdown", flags.get("breakdown", False)),
        trace=_trace_folder(flags["trace"]) if "trace" in flags else None,
    )
