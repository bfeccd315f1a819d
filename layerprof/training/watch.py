"""`watch`: time and kept memory of each sub-module, from a few steps of a live training loop."""

from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Self

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from layerprof.report.formats import as_html, as_text
from layerprof.report.tables import Table
from layerprof.spec.errors import UsageError, describe
from layerprof.spec.values import whole_number
from layerprof.training.ranks import Exchange
from layerprof.training.sampler import Sampler
from layerprof.training.targets import Target, choose_targets
from layerprof.training.totals import ModuleRow, RankReport
from layerprof.training.watch_tables import slowest, watch_tables

if TYPE_CHECKING:
    import pandas

_NOTHING_SEEN = (
    "No sampled step has called a watched module. Call the model as model(x), not "
    "model.forward(x); if it is compiled, watch what torch.compile returned."
)


class Profile:
    """What `watch` returns. It can be read and printed during the loop and after it."""

    def __init__(self, targets: list[Target], every: int) -> None:
        self.report = RankReport(shows_outside=all(target.shown for target in targets))
        self._targets, self._every = targets, every
        self._sampler: Sampler | None = None
        self._exchange: Exchange | None = None
        self._other_ranks: list[RankReport] = []

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            raise UsageError("step() belongs inside `with layerprof.watch(model) as profile:`")
        return self._sampler

    def start(self) -> Sampler:
        """With `stop`, for a framework that begins and ends each step itself."""
        if not self._targets:
            raise UsageError("a profile is used once; call layerprof.watch(model) again")
        self._sampler = Sampler(self._targets, self._every, self.report)
        self._targets = []  # a finished profile must not keep the model alive
        self._exchange = Exchange.if_distributed()
        self.report.rank = self._exchange.rank if self._exchange else 0
        return self._sampler

    def stop(self, error: BaseException | None = None) -> None:
        sampler, exchange = self._sampler, self._exchange
        if sampler is None:
            return
        self._sampler = self._exchange = None
        sampler.close()
        if error is None:
            sampler.read(wait=True)
        else:
            self.report.note(f"Rank {self.report.rank} stopped early: {describe(error)}")
            with suppress(RuntimeError):  # the device may be stuck, or broken by that error
                sampler.read(wait=False)
        if exchange:
            exchange.publish(self.report, will_gather=error is None)
            if error is None:
                self._other_ranks = exchange.gather(self.report)

    def __enter__(self) -> Self:
        self.start().begin_step()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and self._sampler and not self._sampler.steps:
            self._sampler.end_step()
            self.report.note("step() was never called, so the whole block counts as one step.")
        self.stop(error)

    def step(self, length: int | None = None) -> None:
        """Ends a step. `length` overrides the input length under which that step is grouped."""
        self.sampler.end_step(checked_length(length))
        self.sampler.begin_step()

    def _reports(self) -> list[RankReport]:
        if self._sampler:
            self._sampler.read(wait=True)
        return sorted([self.report, *self._other_ranks], key=lambda report: report.rank)

    @property
    def slowest_rank(self) -> int | None:
        """The rank that spends the longest in the model. Others report when the block ends."""
        report = slowest(self._reports())
        return report.rank if report else None

    def rows(self, fold: bool = True) -> list[ModuleRow]:
        """One for each rank, length and module. `fold=False` lists repeated blocks one by one."""
        return [
            row
            for report in self._reports()
            for totals in report.totals
            for row in report.rows(totals, fold)
        ]

    def to_dataframe(self, fold: bool = True) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows(fold), columns=ModuleRow._fields)

    def _tables(self, fold: bool = True) -> list[Table]:
        return watch_tables(self._reports(), fold)

    def to_text(self, fold: bool = True) -> str:
        return as_text(self._tables(fold)) or _NOTHING_SEEN

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return as_html(self._tables()) or f"<p>{_NOTHING_SEEN}</p>"


def checked_length(length: object) -> int | None:
    if isinstance(length, torch.Tensor) and length.numel() == 1:
        length = int(length)
    return None if length is None else whole_number("length", length, most=10**9)


def checked_options(
    every: object, depth: object, include: object
) -> tuple[int, int | None, list[str]]:
    names = [] if include is None else [include]
    if isinstance(include, Iterable) and not isinstance(include, str):
        names = list(include)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"include takes module names such as 'tri_att_*', not {include!r:.60}")
    return (
        whole_number("every", every),
        None if depth is None else whole_number("depth", depth, least=0),
        [str(name) for name in names],
    )


def watch(
    model: nn.Module,
    every: int = 50,
    *,
    depth: int | None = None,
    include: str | Iterable[str] | None = None,
) -> Profile:
    """Profiles a model inside a training loop, without changing what the loop computes.

        with layerprof.watch(model) as profile:
            for batch in loader:
                ...
                profile.step()
        print(profile)

    Args:
        model: any module, also one that is compiled or wrapped in DistributedDataParallel.
        every: the first two steps are sampled, and then one in this many.
        depth: how many levels of modules to watch; a ModuleList is not a level. By default,
            down to the sub-layers of repeated blocks.
        include: glob patterns for the ends of module names, such as "tri_att_*".
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"watch takes a torch.nn.Module, not {type(model).__name__}")
    every, depth, patterns = checked_options(every, depth, include)
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise UsageError("watch cannot follow DataParallel's threads; use DistributedDataParallel")
    if isinstance(model, DistributedDataParallel):
        model = model.module  # so that waiting for other ranks is not time in the model
    return Profile(choose_targets(model, depth, patterns), every)
