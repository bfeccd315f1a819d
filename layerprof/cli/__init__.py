"""Arguments in, exit codes out. Imports no torch, and each command imports its own work."""

import os
import signal
import sys

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from layerprof import __version__
from layerprof.cli import profile, saved, sweeps
from layerprof.report.formats import printable
from layerprof.results.files import WriteError
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.errors import CannotStart, UsageError, describe, spelling, unknown
from layerprof.sweep.sbatch import ClusterError

app = App(
    name="layerprof",
    help="Time, memory and correctness of structure-prediction layers.\n\n"
    "Example: layerprof pairformer --seq 128 256 512",
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative=(), show_default=False),
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.default(profile.profile)
app.command(sweeps.sweep)
app.command(sweeps.fit)
app.command(profile.list_catalogue, name="list")
app.command(profile.doctor)
app.command(saved.compare)
app.command(saved.report)


def _fail(message: str, code: int) -> int:
    print(f"layerprof: {printable(message)}", file=sys.stderr)
    return code


def _catch_mistyped_command(arguments: list[str]) -> None:
    """The first word is a command or a layer, so the nearest of either is suggested."""
    names = [*LAYERS, *(name for name in app if not name.startswith("-"))]
    for word in arguments[:1]:
        is_name = not word.startswith("-") and ":" not in word and not word.endswith(".py")
        if is_name and word not in names and spelling(word) not in LAYERS:
            raise unknown("layer or command", word, names)


def run_command(arguments: list[str]) -> int:
    try:
        _catch_mistyped_command(arguments)
        return app(arguments or ["--help"], exit_on_error=False, print_error=False) or 0
    except UnknownOptionError as error:
        flags = [name for known in error.argument_collection for name in known.names]
        typed = (error.token.keyword or error.token.value).partition("=")[0]
        return _fail(str(unknown("flag", typed, [f for f in flags if f.startswith("--")])), 2)
    except CycloptsError as error:
        return _fail(" ".join(str(error).split()), 2)
    except UsageError as error:
        return _fail(describe(error), 2)
    except (WriteError, CannotStart, ClusterError) as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt as interrupt:
        return _fail(
            ". ".join(["interrupted", *getattr(interrupt, "__notes__", [])]), 128 + signal.SIGINT
        )


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        code = run_command(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would otherwise complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    sys.exit(code)
