"""Runs references and variants with dropout off, and gathers their values for the judge."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layerprof.measuring.arguments import Arguments
from layerprof.measuring.holdings import Holdings
from layerprof.measuring.judge import GRADIENT, OUTPUT, SUB_LAYER, Judge, Name, Verdict
from layerprof.measuring.nested import tensors_in
from layerprof.measuring.pairing import pair_weights
from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.step import Bench, GraphedStep, Step
from layerprof.measuring.sublayers import SubLayer, hooked, sub_layers
from layerprof.measuring.workload import Function, Workload
from layerprof.results.row import Row

_SUB_LAYER_SAMPLE = 2**18  # values kept of each, so that a deep stack's fit in memory
_FURTHEST_BY_CHANCE = 1.5  # two independent draws are at most √2 of their size apart


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _sample(tensor: Tensor) -> Tensor:
    stride = math.ceil(tensor.numel() / _SUB_LAYER_SAMPLE)
    while math.gcd(stride, tensor.numel()) > 1:  # or some channels would never be seen
        stride += 1
    return tensor.flatten()[:: stride or 1].clone()


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds the generators that a step draws from, and no other card's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class Checker:
    """Checks variants against one reference. Dropout must be off while it is in use."""

    def __init__(self, workload: Workload, reference: Function, bench: Bench, seed: int) -> None:
        self._workload, self._bench, self._seed = workload, bench, seed
        self._reference = reference
        self._weights = Holdings(reference).trainable()
        self._masks: dict[Name, Tensor | None] = {}
        self._masks_by_shape: dict[torch.Size, Tensor | None] = {}
        self._judge = self._run_reference()
        self._judge.calibrate(self._eager_values(reference, bench, self._weights))

    def _run_reference(self) -> Judge:
        bench, exact = self._bench, PRECISIONS["fp32"]
        holdings = Holdings(self._reference)
        arguments = Arguments(bench.arguments.args, bench.arguments.kwargs, _widen, bench.train)
        with holdings.converted(_widen), exact.matmul_settings():
            in_fp32 = replace(bench, arguments=arguments, precision=exact)
            values = self._eager_values(self._reference, in_fp32, holdings.trainable())
        # Copies, since the variants may write to the buffer that the reference returned.
        outputs = {name: value.clone() for name, value in values.items() if name[0] == OUTPUT}
        values |= outputs
        carried = {
            name: [t for t in arguments.tensors if t.is_floating_point()] for name in outputs
        }
        if bench.train:
            incoming = [
                bench.outputs.gradient(index, output)
                for index, output in enumerate(outputs.values())
                if output.is_floating_point()
            ]
            carried |= {(GRADIENT, name): incoming for name in arguments.trainable()}
        return Judge(values, self._masks, carried, bench.precision.error_floor)

    def _values(
        self, step: Step | GraphedStep, bench: Bench, weights: dict[str, Tensor], seed: int
    ) -> dict[Name, Tensor]:
        seed_device(bench.device.torch, seed)
        outcome = step.run()
        values = {(OUTPUT, bench.outputs.name(n)): out for n, out in enumerate(outcome.outputs)}
        is_reference = bench is not self._bench
        if is_reference:
            for n, (name, output) in enumerate(values.items()):
                mask = bench.outputs.mask(n, output)
                self._masks[name] = self._masks_by_shape[output.shape] = mask
        if bench.train:
            for label, leaf in (bench.arguments.trainable() | weights).items():
                if (gradient := outcome.gradients.get(leaf)) is not None:
                    values[GRADIENT, label] = gradient.to_dense()
                elif not is_reference:  # a forgotten gradient is as wrong as one of zero
                    values[GRADIENT, label] = torch.zeros_like(leaf)
        return values

    def _eager_values(
        self, function: Function, bench: Bench, weights: dict[str, Tensor]
    ) -> dict[Name, Tensor]:
        """With each sub-layer's own output too, since a block hides the error of one of them."""
        samples: dict[str, tuple[torch.Size, Tensor]] = {}

        def keep(layer: SubLayer, inputs: Any, output: Any) -> None:
            tensors = tensors_in(output)
            if layer.path in samples or not tensors or not tensors[0].is_floating_point():
                return
            sample = _sample(tensors[0].detach())
            for carried in tensors_in(inputs)[:1]:
                if carried.shape == tensors[0].shape and bench is self._bench:
                    stream = _sample(carried.detach())
                    sample = self._judge.update_in((SUB_LAYER, layer.path), sample, stream)
            samples[layer.path] = tensors[0].shape, sample

        step = Step.of(function, bench)
        with hooked(sub_layers(function, self._workload.parts), keep):
            values = self._values(step, bench, weights, self._seed)
        for path, (shape, sample) in samples.items():
            values[SUB_LAYER, path] = sample
            mask = self._masks_by_shape.get(shape)
            if mask is not None and (SUB_LAYER, path) not in self._masks:
                self._masks[SUB_LAYER, path] = _sample(mask.expand(shape))
        return values

    def check(
        self, function: Function, final_step: Callable[[], Step | GraphedStep] | None
    ) -> Verdict:
        """`final_step` gives the compiled or captured form, where that is what gets timed."""
        weights, differing = pair_weights(self._weights, Holdings(function).weights())
        values = self._eager_values(function, self._bench, weights)
        if final_step is None:
            step: Step | GraphedStep = Step.of(function, self._bench)
        else:
            values = {name: value for name, value in values.items() if name[0] == SUB_LAYER}
            step = final_step()
            values |= self._values(step, self._bench, weights, self._seed)
        verdict = self._judge.verdict(values)
        unpaired = [n for n in self._weights if n not in weights and self._judge.has((GRADIENT, n))]
        if verdict.wrong and self._draws_its_own_noise(step, verdict):
            verdict.wrong = None
            verdict.empty = "its outputs are random, and its dropout could not be switched off"
        elif verdict.wrong and differing:
            verdict.wrong += f"; its weights are not the reference's ({differing[0]} differs)"
        elif unpaired:
            verdict.incomplete = (
                f"it holds no copy of {len(unpaired)} of the reference's weights, such as "
                f"{unpaired[0]}, so their gradients were not compared"
            )
        return verdict

    def _draws_its_own_noise(self, step: Step | GraphedStep, verdict: Verdict) -> bool:
        """Whether chance explains the error: the seed decides the outputs, but the reference's
        seed brings them no nearer than another. A race, which no seed decides, is not excused."""

        def error_with(seed: int) -> float:
            values = self._values(step, self._bench, {}, seed)
            return self._judge.errors(values).largest(OUTPUT) or 0.0

        own, other = verdict.errors.largest(OUTPUT) or 0.0, error_with(self._seed + 1)
        is_seeded = other != own and other == error_with(self._seed + 1)
        return is_seeded and 0.9 * other <= own <= _FURTHEST_BY_CHANCE

    def record(self, verdict: Verdict, row: Row) -> None:
        errors = verdict.errors
        row.nonfinite = errors.nonfinite
        if verdict.empty:
            return
        row.error = errors.largest(OUTPUT, GRADIENT)
        row.plain_error = self._judge.plain.largest(OUTPUT, GRADIENT)
        row.output_error, row.gradient_error = errors.largest(OUTPUT), errors.largest(GRADIENT)
        row.error_ratio = verdict.ratio if math.isfinite(verdict.ratio) else None
        row.worst_tensor = " ".join(verdict.worst) if verdict.worst else None
        if row.check_is_lenient:
            plain = self._judge.plain.relative
            where = max((name for name in plain if name[0] != SUB_LAYER), key=plain.__getitem__)
            row.notes.append(
                f"plain PyTorch's own error is large at this precision, most of all in the "
                f"{' '.join(where)}, so the check is lenient there"
            )
