"""Single values as people type them, whether on a command line, in YAML or in Python."""

import math
from contextlib import suppress
from numbers import Integral

from layerprof.spec.errors import UsageError, spelling

Value = bool | int | float | str | None

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def whole_number(what: str, value: object, least: int = 1, most: int = 1_000_000) -> int:
    try:
        number = int(str(value)) if isinstance(value, Integral | str) else None
    except ValueError:
        number = None
    if number is None or not least <= number <= most:
        raise UsageError(f"{what} takes a whole number from {least} to {most:,}, not {value!r}")
    return number


def _real(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def positive_number(what: str, value: object) -> float:
    if not 0 < (number := _real(value)) < math.inf:
        raise UsageError(f"{what} takes a number above 0, not {value!r}")
    return number


def probability(what: str, value: object) -> float:
    if not 0 <= (number := _real(value)) < 1:
        raise UsageError(f"{what} takes a number from 0 to below 1, not {value!r}")
    return number


def switch(what: str, value: object) -> bool:
    if spelling(value) not in _SWITCHES:
        raise UsageError(f"{what} takes true or false, not {value!r}")
    return _SWITCHES[spelling(value)]


def literal(what: str, value: object) -> Value:
    """An option of a user's own layer, whose type only its spelling can tell."""
    if not isinstance(value, Value):
        raise UsageError(f"{what} takes a number, true, false or text, not {value!r}")
    if isinstance(value, str):
        if spelling(value) in ("true", "false"):
            return switch(what, value)
        with suppress(ValueError):
            return int(value)
        if math.isfinite(_real(value)):
            return float(value)
    return value
