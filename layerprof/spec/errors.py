"""The errors that users read, and the one-line form that they take."""

from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_MESSAGE = 300
_ALSO_CALLED = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "gpu": "cuda",
    "eval": "infer",
}


class UsageError(ValueError):
    """The request itself is wrong. The message is one line that names the cause."""


class Unavailable(Exception):
    """This cannot run on this machine. The message gives the cause and the fix."""


class CannotStart(RuntimeError):
    """No worker could be started, so nothing can be measured."""


class RunReached(BaseException):
    """A worker, importing a script for its workload, came to that script's own `layerprof.run`."""


def spelling(text: object) -> str:
    """The form in which names are compared: case, padding and `_` against `-` do not count."""
    return str(text).strip().lower().replace("_", "-")


def unknown(what: str, value: object, valid: Iterable[str]) -> UsageError:
    names = {spelling(name): name for name in valid}
    problem = f"unknown {what} {str(value)!r}"
    typed = spelling(value)[:100]
    typed = _ALSO_CALLED.get(typed, typed)
    swapped = [name for name in names if sorted(name) == sorted(typed)]
    if nearest := swapped or get_close_matches(typed, names, n=1, cutoff=0.5):
        return UsageError(f"{problem}; did you mean {names[nearest[0]]!r}?")
    if not names:
        return UsageError(f"{problem}; there are none to choose from")
    return UsageError(f"{problem}; choose from {', '.join(names.values())}")


def choose(what: str, value: object, valid: Iterable[str]) -> str:
    """The valid name that `value` spells."""
    names = list(valid)
    if value in names:
        return str(value)
    for name in names:
        if spelling(name) == spelling(value):
            return name
    raise unknown(what, value, names)


def describe(error: BaseException) -> str:
    """An exception in one line. One without a message is named by the line that raised it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, UsageError | Unavailable):
        return " ".join(lines)
    if lines:
        cut = "..." * (len(lines[0]) > _LONGEST_MESSAGE)
        return f"{type(error).__name__}: {lines[0][:_LONGEST_MESSAGE]}{cut}"
    from traceback import extract_tb

    frames = extract_tb(error.__traceback__)
    place = f" in {frames[-1].name}: {frames[-1].line}" if frames else ""
    return f"{type(error).__name__}{place}"
