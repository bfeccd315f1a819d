"""Users' backends: `--plugin` files here in the parent, and what a worker needs to have them."""

import os
import pickle
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

from layerprof.spec.errors import UsageError, describe
from layerprof.spec.messages import Open
from layerprof.spec.settings import user_path
from layerprof.spec.user_code import pickled, run_file
from layerprof.spec.variants import UserBackend, set_backend, user_backends
from layerprof.sweep.process import IN_WORKER

Registered = dict[tuple[str, str], UserBackend]

_in_use: dict[Path, Registered] = {}


def parse_plugin(what: str, value: object) -> Path:
    path = user_path(what, value)
    if path.suffix != ".py" or not os.path.isfile(path):  # noqa: PTH113  never raises
        raise UsageError(f"{what} takes a Python file, and there is none at {value}")
    return path.resolve()


@cache
def _registered_by(path: Path, version: bytes) -> Registered:
    """Runs the file as a worker does, so that a `layerprof.run` in it starts nothing."""
    before = user_backends()
    try:
        with (
            patch.dict(os.environ, {IN_WORKER: "1"}),
            patch.object(sys, "path", list(sys.path)),
            redirect_stdout(sys.stderr),  # stdout is for the results
        ):
            run_file(path)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import --plugin {path}: {describe(error)}") from error
    finally:
        added = {key: new for key, new in user_backends().items() if new is not before.get(key)}
        _in_use[path] = added  # so that a file that fails half-way is forgotten too
    if not added:
        raise UsageError(f"--plugin {path} does not call layerprof.register_backend on import")
    return added


def _still_registered() -> Registered:
    now = user_backends()
    return {k: b for added in _in_use.values() for k, b in added.items() if now.get(k) is b}


def use_plugins(paths: tuple[Path, ...]) -> None:
    """Registers these files' backends, in the place of an earlier run's plugins."""
    for operation, name in _still_registered():
        set_backend(name, operation, None)
    _in_use.clear()
    for path in paths:
        _in_use[path] = _registered_by(path, path.read_bytes())
        for (operation, name), backend in _in_use[path].items():
            set_backend(name, operation, backend)


def opening(device: str | None, wants_boltz: bool) -> Open:
    """The worker imports the plugins itself, and is sent every other registered backend."""
    from_plugins = _still_registered()
    others = {key: backend for key, backend in user_backends().items() if key not in from_plugins}
    try:
        return Open(device, wants_boltz, pickled(others) if others else b"", tuple(_in_use))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"a registered backend cannot be sent to the worker ({describe(error)}); register it "
            "in a file of its own, and pass that file as plugin"
        ) from error
