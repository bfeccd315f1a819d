"""Reports from the other ranks, by way of the process group's key-value store.

A collective would hang as soon as one rank raised, left its loop early or was not watching.
"""

import os
import time
from contextlib import suppress
from itertools import count

import msgspec
import torch.distributed as dist

from layerprof.report.cells import listing
from layerprof.training.totals import RankReport

PATIENCE_S = 10.0
_MOST_READERS = 64  # every rank reading every report is quadratic load on one server
_watches = count()


class Exchange:
    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"layerprof/{attempt}/{next(_watches)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._post(f"began/{self.rank}", b"1")

    @classmethod
    def if_distributed(cls) -> "Exchange | None":
        is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return cls() if is_distributed else None

    def _post(self, key: str, value: bytes) -> None:
        with suppress(RuntimeError):  # the store's host has gone; the job's own error matters more
            self._store.set(key, value)  # type: ignore[arg-type]

    def publish(self, report: RankReport, will_gather: bool) -> None:
        self._post(f"report/{self.rank}", msgspec.msgpack.encode(report))
        if not will_gather or (self.rank and self._size > _MOST_READERS):
            self._post(f"done/{self.rank}", b"1")

    def gather(self, own: RankReport) -> list[RankReport]:
        """Waits a bounded time, and only for ranks that are watching too."""
        if self.rank and self._size > _MOST_READERS:
            return []
        others = [rank for rank in range(self._size) if rank != self.rank]
        reports: dict[int, RankReport] = {}
        deadline = time.monotonic() + PATIENCE_S
        with suppress(RuntimeError):
            for rank in others:
                if self._arrives(rank, deadline):
                    posted = self._store.get(f"report/{rank}")
                    reports[rank] = msgspec.msgpack.decode(posted, type=RankReport)
            self._leave_together(list(reports), deadline)
        if missing := [rank for rank in others if rank not in reports]:
            own.note(f"No report came from rank {listing(missing)}.")
        return list(reports.values())

    def _leave_together(self, others: list[int], deadline: float) -> None:
        """Rank 0 may host the store, and must not take it away from those still reading."""
        self._post(f"done/{self.rank}", b"1")
        while not self.rank and others and time.monotonic() < deadline:
            if self._store.check([f"done/{rank}" for rank in others]):
                return
            time.sleep(0.01)

    def _arrives(self, rank: int, deadline: float) -> bool:
        while not self._store.check([f"report/{rank}"]):
            if time.monotonic() > deadline or not self._store.check([f"began/{rank}"]):
                return False
            time.sleep(0.01)
        return True
