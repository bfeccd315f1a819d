"""Chooses the steps to sample, attaches to the model for those alone, and sums what they show."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, islice
from weakref import WeakSet

import torch
from torch import nn

from layerprof.spec.errors import UsageError
from layerprof.training.exits import Exits
from layerprof.training.kept import KeptMemory
from layerprof.training.probes import Probes
from layerprof.training.recorder import Plan, Recorder
from layerprof.training.targets import Target
from layerprof.training.timeline import EventClock, HostClock
from layerprof.training.torch_internals import CAN_SEE_SAVED_TENSORS
from layerprof.training.totals import Label, RankReport, Totals
from layerprof.training.turns import Turns

# Counting memory visits every autograd node, so it is done for new shapes and now and then.
RECOUNT_EVERY = 16
_MOST_SHAPES = 1024
_watched: WeakSet[nn.Module] = WeakSet()


def is_sampled(step: int, every: int) -> bool:
    """Step 0 serves a loop of one step; step 1 is the first that is warm."""
    return step == 0 or (step - 1) % every == 0


def _device_of(model: nn.Module) -> torch.device:
    devices: Iterator[torch.device] = (
        it.device for it in chain(model.parameters(), model.buffers())
    )
    if not torch.cuda.is_initialized():  # spares a search of every weight in each sampled step
        devices = islice(devices, 1)
    device = next((it for it in devices if it.type not in ("cpu", "meta")), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"watch times models on a CPU or a CUDA device, not on {device.type}")
    return device


class Sampler:
    def __init__(self, targets: Sequence[Target], every: int, report: RankReport) -> None:
        self._model = targets[0].module
        if any(target.module in _watched for target in targets):
            raise UsageError("this model is being watched already; leave that `with` block first")
        self._clock = HostClock(_device_of(self._model))
        _watched.update(target.module for target in targets)
        self.steps = 0
        self.on_sample: Callable[[int, Totals], None] | None = None
        self._targets, self._every, self._report = targets, every, report
        self._probes = Probes(targets)
        self._unread: deque[tuple[int, Recorder]] = deque()
        self._samples_of: Counter[Hashable] = Counter()  # by input shapes
        self._turns = Turns(targets)
        self._exits = Exits()
        self._samples = 0

    def begin_step(self) -> bool:
        """Returns whether the step is sampled."""
        self._abandon_step()
        if is_sampled(self.steps, self._every):
            device = _device_of(self._model)  # the model may have moved
            if device != self._clock.device or not self._report.device:
                on_gpu = device.type == "cuda"
                self._clock = EventClock(device) if on_gpu else HostClock(device)
                self._report.device = torch.cuda.get_device_name(device) if on_gpu else "CPU"
            self._probes.attach()
            self._probes.recorder = Recorder(self._clock, self._plan_for, self._exits)
        return self._probes.recorder is not None

    def end_step(self, length: int | None = None) -> None:
        recorder = self._probes.recorder
        self._abandon_step()
        if recorder and recorder.calls:
            recorder.length = length or recorder.length
            self._unread.append((self.steps, recorder))
            self._samples += 1
            if recorder.overflowed:
                self._report.note("A step was too long to record, and only its start counts.")
        self.steps += 1
        self.read(wait=False)

    def _abandon_step(self) -> None:
        if recorder := self._probes.recorder:
            recorder.stop()
            self._probes.detach()

    def _plan_for(self, shapes: Hashable) -> Plan:
        if len(self._samples_of) >= _MOST_SHAPES:
            self._samples_of.clear()
        earlier = self._samples_of[shapes]
        self._samples_of[shapes] += 1
        if not CAN_SEE_SAVED_TENSORS:
            self._report.note(f"torch {torch.__version__} is too old to show kept memory.")
        elif not earlier or not self._samples % RECOUNT_EVERY:
            self._samples_of[shapes] = max(earlier, 1)  # or the same blocks would lose their turn
            self._exits.forget()
            return Plan(KeptMemory(self._model, self._clock.device))
        # The first warm sample is whole too, so that a short loop has one.
        is_whole = earlier < 2 or not self._clock.is_costly
        return Plan() if is_whole else Plan(None, *self._turns.closed_and_untimed(earlier))

    def read(self, wait: bool) -> None:
        """Adds finished samples to the report. The device is waited for only if asked."""
        while self._unread and (wait or self._unread[0][1].timeline.is_readable()):
            step, recorder = self._unread.popleft()
            if (tally := self._turns.completed_by(recorder.read())) is None:
                continue
            self._report.labels = [
                Label(it.name, it.folded, it.is_leaf, it.compiled)
                for it in self._targets
                if it.shown
            ]
            sample = tally.totals()
            if self.on_sample:
                self.on_sample(step, sample)
            self._report.add(sample)

    def close(self) -> None:
        self._abandon_step()
        _watched.difference_update(target.module for target in self._targets)
