"""`layerprof.watch` as a callback, for `lightning` and `pytorch_lightning` alike."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from layerprof.spec.errors import UsageError
from layerprof.training.totals import Totals
from layerprof.training.watch import Profile, checked_length, checked_options, watch

_LOGGED = ("forward_ms", "backward_ms", "recompute_ms", "self_ms", "saved_mib")


def _callback_classes() -> list[type]:
    """The two packages are copies of each other, and each Trainer accepts only its own class."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            classes.append(import_module(package).Callback)
    if not classes:
        raise ImportError("LayerProfCallback needs Lightning: pip install 'layerprof[lightning]'")
    return list(dict.fromkeys(classes))


def _metric_name(module: str) -> str:
    """MLflow, for one, refuses stars and brackets."""
    return re.sub(r"[^\w.\-]", "", module.replace("*", "all"))


class LayerProfCallback(*_callback_classes()):  # type: ignore[misc]
    """Watches each training batch as one step, logs the samples, and prints the profile at the end.

    Args:
        every, depth, include: as for `layerprof.watch`.
        length: a function from a batch to its length, where the model's inputs do not show it.
        verbose: whether rank 0 prints the profile when training ends.
    """

    def __init__(
        self,
        every: int = 50,
        *,
        depth: int | None = None,
        include: str | Iterable[str] | None = None,
        length: Callable[[Any], int] | None = None,
        verbose: bool = True,
    ) -> None:
        if length is not None and not callable(length):
            raise UsageError(f"length takes a function from a batch to its length, not {length!r}")
        self.every, self.depth, self.include = checked_options(every, depth, include)
        self.length, self.verbose = length, verbose
        self.profile: Profile | None = None
        self._global_steps: dict[int, int] = {}  # a sample is read some batches after it is taken

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_steps.clear()
        self.profile = watch(pl_module, self.every, depth=self.depth, include=self.include)
        self.profile.start().on_sample = partial(self._log, trainer, self.profile)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.profile and self.profile.sampler.begin_step():
            self._global_steps[self.profile.sampler.steps] = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self.profile:
            sampler = self.profile.sampler
            is_sampled = sampler.steps in self._global_steps
            length = self.length(batch) if self.length and is_sampled else None
            sampler.end_step(checked_length(length))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.profile:
            self.profile.stop()
            if self.verbose and trainer.is_global_zero:
                print(f"\n{self.profile}")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.profile:
            self.profile.stop(exception)

    def _log(self, trainer: Any, profile: Profile, step: int, sample: Totals) -> None:
        global_step = self._global_steps[step]
        self._global_steps = {later: at for later, at in self._global_steps.items() if later > step}
        metrics = {"layerprof/step_ms": sample.step_ms}
        if sample.length:
            metrics["layerprof/length"] = sample.length
        for row in profile.report.rows(sample):
            for column in _LOGGED:
                if (value := getattr(row, column)) is not None:
                    metrics[f"layerprof/{column}/{_metric_name(row.module)}"] = value
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=global_step)
