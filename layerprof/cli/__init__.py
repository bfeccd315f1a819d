"""Arguments in, exit codes out. Imports no torch, and each command imports its own work."""

import signal
import sys

from cyclopts import App, CycloptsError, Parameter

from layerprof import __version__
from layerprof.cli import saved
from layerprof.report.formats import printable
from layerprof.results.files import WriteError
from layerprof.spec.errors import UsageError, describe

app = App(
    name="layerprof",
    help="Time, memory and correctness of structure-prediction layers.\n\n"
    "Example: layerprof pairformer --seq 128 256 512",
    version=__version__,
    default_parameter=Parameter(consume_multiple=True, negative=(), show_default=False),
    help_format="plaintext",
    result_action="return_value",
)
app.command(saved.compare)
app.command(saved.report)


def _fail(message: str, code: int) -> int:
    print(f"layerprof: {printable(message)}", file=sys.stderr)
    return code


def run_command(arguments: list[str]) -> int:
    try:
        return app(arguments or ["--help"], exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        return _fail(" ".join(str(error).split()), 2)
    except UsageError as error:
        return _fail(describe(error), 2)
    except WriteError as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)


def main() -> None:
    sys.exit(run_command(sys.argv[1:]))
