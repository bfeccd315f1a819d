"""Where the time and memory of a step go, sub-layer by sub-layer, from one labelled trace."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from torch._C._profiler import _EventType
from torch.autograd import DeviceType

from layerprof.measuring.ceilings import Ceilings
from layerprof.measuring.device import Device
from layerprof.measuring.trace import Kernel, Trace, busy_ms, span_of
from layerprof.measuring.workload import Cost
from layerprof.results.row import MIB, OUTSIDE, KernelTime, Part

_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_TOP_KERNELS = 3


class Owner(NamedTuple):
    name: str
    phase: str  # forward, backward or recompute


class Allocation(NamedTuple):
    at_ns: int
    address: int
    size: int  # negative for a release


class _Timeline:
    """The owner of each moment on the host: that of the innermost span around it."""

    def __init__(self, spans: Iterable[tuple[int, int, Owner]], forward_end_ns: int) -> None:
        self._spans = sorted(spans, key=lambda span: (span[0], -span[1]))
        self._starts = [start for start, _, _ in self._spans]
        self._forward_end_ns = forward_end_ns
        self._enclosing: list[int] = []
        for index, start in enumerate(self._starts):
            self._enclosing.append(self._innermost(index - 1, start))

    def _innermost(self, index: int, moment: int) -> int:
        while index >= 0 and self._spans[index][1] < moment:
            index = self._enclosing[index]
        return index

    def owner(self, moment: int) -> Owner:
        index = self._innermost(bisect_right(self._starts, moment) - 1, moment)
        if index >= 0:
            return self._spans[index][2]
        return Owner(OUTSIDE, "forward" if moment <= self._forward_end_ns else "backward")


def _host_events(trace: Trace) -> list[Any]:
    on_host = (event for event in trace.events if event.device_type() == DeviceType.CPU)
    return sorted(on_host, key=lambda event: (event.start_ns(), -event.duration_ns()))


class Attribution:
    """A backward node belongs to the sub-layer whose forward pass created it."""

    def __init__(self, trace: Trace, device: Device) -> None:
        self._trace, self._device = trace, device
        self._events = _host_events(trace)
        self.calls = [
            (start, end, Owner(name, "forward" if start <= trace.forward_end_ns else "recompute"))
            for start, end, name in trace.calls
        ]
        forward = _Timeline(self.calls, trace.forward_end_ns)
        # Operations show the number that the next node will get, so the last to show it made it.
        creators = {
            (event.start_thread_id(), event.sequence_nr()): forward.owner(event.start_ns()).name
            for event in self._events
            if event.sequence_nr() >= 0 and not event.fwd_thread_id()
        }
        self.nodes = [
            (*span_of(event), Owner(creators.get(node, OUTSIDE), "backward"))
            for event in self._events
            if event.name().startswith(_BACKWARD_NODE)
            for node in [(event.fwd_thread_id(), event.sequence_nr())]
        ]
        self.owner = _Timeline(self.calls + self.nodes, trace.forward_end_ns).owner

    def work(self) -> Iterator[tuple[Owner, Kernel]]:
        """Kernels by the moment of their launch; on a CPU, outermost operations."""
        if self._device.type == "cuda":
            for kernel in self._trace.kernels:
                yield self.owner(kernel.launched_ns or kernel.start_ns), kernel
            return
        reached = 0
        for event in self._events:
            is_operation = "::" in event.name() and not event.name().startswith(_BACKWARD_NODE)
            if is_operation and event.start_ns() >= reached:
                start, reached = span_of(event)
                yield self.owner(start), Kernel(event.name(), start, reached)

    def busy_ms(self, work: Mapping[Owner, list[Kernel]]) -> dict[Owner, float]:
        """Kernel time on a GPU. On a CPU, all of the step's wall time, Python's included."""
        spent: dict[Owner, float] = defaultdict(float)
        if self._device.type == "cuda":
            return spent | {owner: busy_ms(kernels) for owner, kernels in work.items()}
        marks = self._trace.marks
        edges = {edge for span in self.calls + self.nodes for edge in span[:2]}
        moments = sorted({*marks, *(edge for edge in edges if marks[0] < edge < marks[-1])})
        for start, end in pairwise(moments):
            spent[self.owner((start + end + 1) // 2)] += (end - start) / 1e6
        return spent

    def allocations(self) -> list[Allocation]:
        pending, found = list(self._trace.profiler.kineto_results.experimental_event_tree()), []
        while pending:
            event = pending.pop()
            pending.extend(event.children)
            if event.tag == _EventType.Allocation:
                fields = event.extra_fields
                if fields.device.type == self._device.type:
                    found.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size))
        return sorted(found, key=lambda allocation: allocation.at_ns)

    def kept_bytes(self) -> dict[str, int]:
        """What each sub-layer allocated that is still alive when the forward pass ends."""
        alive = {a.address: a for a in self.allocations() if a.at_ns <= self._trace.forward_end_ns}
        kept: dict[str, int] = defaultdict(int)
        for allocation in alive.values():
            kept[self.owner(allocation.at_ns).name] += max(0, allocation.size)
        return kept


def _top_kernels(kernels: Iterable[Kernel]) -> list[KernelTime]:
    alike = defaultdict(list)
    for kernel in kernels:
        alike[kernel.name].append(kernel)
    times = [KernelTime(name, busy_ms(runs), len(runs)) for name, runs in alike.items()]
    return sorted(times, key=lambda time: -time.ms)[:_TOP_KERNELS]


def parts_of(attribution: Attribution, train: bool) -> list[Part]:
    work: dict[Owner, list[Kernel]] = defaultdict(list)
    for owner, kernel in attribution.work():
        work[owner].append(kernel)
    calls = [owner.name for _, _, owner in attribution.calls if owner.phase == "forward"]
    spent, kept, parts = attribution.busy_ms(work), attribution.kept_bytes(), []
    for name in dict.fromkeys([*calls, OUTSIDE]):
        owners = [Owner(name, phase) for phase in ("forward", "backward", "recompute")]
        forward, backward, redone = (spent.get(owner, 0.0) for owner in owners)
        part = Part(name=name, calls=calls.count(name), forward_ms=forward)
        part.kernels = _top_kernels(kernel for owner in owners for kernel in work[owner])
        if train:
            part.backward_ms, part.recompute_ms = backward + redone, redone
            part.saved_mib = kept.get(name, 0) / MIB
        parts.append(part)
    total = sum(part.total_ms for part in parts)
    for part in parts:
        part.share = part.total_ms / total if total else 0.0
    return parts


def record_rates(parts: Iterable[Part], costs: Mapping[str, Cost], ceilings: Ceilings) -> None:
    for part in parts:
        if part.total_ms and (cost := costs.get(part.name)):
            part.tflops = cost.flops / part.total_ms / 1e9
            part.gb_per_s = cost.bytes / part.total_ms / 1e6
            part.floor_ms = ceilings.floor_ms(cost)
