"""Answers the parent's requests, one at a time, until it hangs up."""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from layerprof.backends.swapping import find_backend, line_up, operations_in
from layerprof.layers.boltz import boltz_module
from layerprof.layers.building import build_workload
from layerprof.layers.weights import WeightsError
from layerprof.measuring.bench import set_up_bench
from layerprof.measuring.device import DeviceFault
from layerprof.measuring.entry import Entry
from layerprof.measuring.environment import describe_environment
from layerprof.measuring.session import Session, failure
from layerprof.measuring.workload import Workload
from layerprof.results.ready import Ready
from layerprof.results.row import Row, Status, unmeasured
from layerprof.spec.case import Case, Settings
from layerprof.spec.collector import collection_paused
from layerprof.spec.errors import Unavailable, UsageError, describe
from layerprof.spec.messages import (
    Activity,
    Attempt,
    Describe,
    Description,
    Exercise,
    Fault,
    Job,
    LoadBackends,
    Open,
    Refusal,
)
from layerprof.spec.user_code import import_file
from layerprof.spec.variants import PRESETS, set_backend
from layerprof.worker.fitting import try_length
from layerprof.worker.machine import open_device


def _why_not(load: Callable[[], object]) -> str | None:
    try:
        load()
    except Unavailable as error:
        return str(error)
    return None


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._has_built = False
        self._handlers: dict[type, Callable[[Any], object]] = {
            Open: self._open,
            Describe: self._describe,
            Job: self._measure,
            Exercise: self._exercise,
            LoadBackends: self._load_backends,
            Attempt: lambda attempt: try_length(attempt, self),
        }

    def serve(self) -> None:
        while True:
            try:
                request = self._connection.recv()
            except EOFError:
                return
            try:
                answer = self._handlers[type(request)](request)
            except UsageError as error:
                answer = Refusal(describe(error))
            except DeviceFault as error:
                answer = Fault(str(error))
            self._connection.send(answer)

    def announce(self, variant: str | None, phase: str) -> None:
        self._connection.send(Activity(variant, phase, log_position=os.fstat(2).st_size))

    def _open(self, request: Open) -> Ready:
        sys.path.append(str(Path.cwd()))  # last, so that no file here hides a library
        why_no_boltz = cache(lambda: _why_not(boltz_module) if request.wants_boltz else None)
        self.device, self.no_gpu = open_device(request.device, meanwhile=why_no_boltz)
        try:
            for plugin in request.plugins:
                import_file(plugin)
            backends = pickle.loads(request.user_backends) if request.user_backends else {}
        except Exception as error:
            raise UsageError(f"a registered backend does not load: {describe(error)}") from error
        for (operation, name), backend in backends.items():
            set_backend(name, operation, backend)
        gc.freeze()  # later collections then skip the imported modules, and take no time
        gc.enable()
        return Ready(describe_environment(self.device), self.no_gpu, why_no_boltz())

    def build(self, case: Case, seed: int = 0) -> Workload:
        """Clears what the last case left behind, and builds the next."""
        self.announce(None, "building")
        self._has_built = True
        if "torch._inductor.compile_fx" in sys.modules:
            torch.compiler.reset()
        gc.collect()
        self.device.release_cache()
        return build_workload(case, self.device.torch, seed)

    def _describe(self, request: Describe) -> Description | None:
        try:
            workload = self.build(request.case)
        except UsageError:
            raise
        except Exception:  # the case's own rows will say why
            return None
        return Description(tuple(workload.variants), bool(operations_in(workload.baseline)))

    def _import_backends(self, job: Job) -> None:
        """Before the first case is built, so that all that is new can be frozen like the rest."""
        self.announce(None, "loading libraries")
        with collection_paused():
            for pair in {pair for variant in job.variants for pair in variant.backends}:
                _why_not(find_backend(*pair).load)
            gc.freeze()

    def _measure(self, job: Job) -> list[Row]:
        try:
            if not self._has_built and not self.no_gpu:
                self._import_backends(job)
            workload = self.build(job.case, job.settings.seed)
            self.announce(None, "loading libraries")
            contenders = line_up(workload, job.variants, self.no_gpu, job.companions)
            self.announce(None, "placing inputs")
            return Session(
                workload,
                contenders,
                job.baseline,
                job.case,
                job.settings,
                self.device,
                self.announce,
                job.seconds,
            ).run()
        except (DeviceFault, WeightsError):
            raise
        except Exception as error:
            self.device.check_health()
            traceback.print_exception(error, limit=-4)
            return unmeasured(job, *failure(error))

    def _exercise(self, request: Exercise) -> str | None:
        case = request.case
        try:
            workload = self.build(case)
            (contender,) = line_up(workload, [request.variant], self.no_gpu)
            row = Row.of(case, request.variant.name, Status.OK, Settings())
            with set_up_bench(workload, [contender], case, self.device, seed=0) as bench:
                Entry(contender, row).start(bench)
        except Exception as error:
            return describe(error)
        return None

    def _load_backends(self, _: LoadBackends) -> dict[str, str | None]:
        self.announce(None, "loading libraries")
        causes = {}
        for name, preset in PRESETS.items():
            backends = (find_backend(*pair) for pair in preset.backends.items())
            found = (_why_not(backend.load) for backend in backends if not backend.optional)
            causes[name] = next(filter(None, found), None)
        return causes
