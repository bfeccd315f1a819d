"""Whether a variant's values are right: its error against fp32, beside plain PyTorch's own."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

TOLERATED_RATIO = 2.0
# A gradient this far below the typical one is zero in exact arithmetic, and holds only rounding.
_NEGLIGIBLE = 1e-4
# The errors of two right answers can differ twofold by chance, where there are few values.
_FEW_VALUES = 32
# Beyond this, plain PyTorch is too far from fp32 to tell a right variant from a wrong one.
_USELESS_YARDSTICK = 0.25
# A sub-layer this far off, in a variant whose outputs are right, returns some other quantity.
_OTHER_QUANTITY = 0.5

OUTPUT, GRADIENT, SUB_LAYER = "output", "gradient of", "output of"
Name = tuple[str, str]  # one of those kinds, and which
Values = Mapping[Name, Tensor]


@dataclass
class Errors:
    relative: dict[Name, float] = field(default_factory=dict)
    nonfinite: int = 0

    def largest(self, *kinds: str) -> float | None:
        errors = [error for (kind, _), error in self.relative.items() if kind in kinds]
        return max(errors) if errors and all(map(math.isfinite, errors)) else None


@dataclass
class Verdict:
    errors: Errors
    ratio: float
    worst: Name | None
    wrong: str | None = None
    empty: str | None = None  # why the check could not have failed
    incomplete: str | None = None  # what it had to leave out


def _norm(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return torch.linalg.vector_norm(tensor if mask is None else torch.where(mask, tensor, 0))


def _real(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()


def _to_floats(numbers: Sequence[Tensor]) -> list[float]:
    """With one wait for the device, not one for each number."""
    if not numbers:
        return []
    return torch.stack([n.to(numbers[0].device, torch.float64) for n in numbers]).tolist()


class Judge:
    """Holds a reference's fp32 values.

    `carried` lists for each value the tensors that a residual connection may have added to it.
    Errors are relative to what remains without them, the update.
    """

    def __init__(
        self,
        reference: Values,
        masks: Mapping[Name, Tensor | None],
        carried: Mapping[Name, Sequence[Tensor]],
        floor: float,
    ) -> None:
        self._reference = {name: _real(value) for name, value in reference.items()}
        self._masks, self._floor = masks, floor
        sizes = []
        for name, value in self._reference.items():
            alike = [other for other in carried.get(name, ()) if other.shape == value.shape]
            norms = [_norm(value - other.detach(), masks.get(name)) for other in alike]
            sizes.append(torch.stack([_norm(value, masks.get(name)), *norms]).min())
        self._sizes = dict(zip(self._reference, _to_floats(sizes), strict=True))
        self._scales = self._scales_of_errors(noise=())
        self.plain = Errors()

    def calibrate(self, plain: Values) -> None:
        """Takes plain PyTorch's values in the case's precision as the yardstick."""
        self.plain = self.errors(plain)
        if noise := {name for name, error in self.plain.relative.items() if 1 < error < math.inf}:
            self._scales = self._scales_of_errors(noise)
            self.plain = self.errors(plain)

    def has(self, name: Name) -> bool:
        return name in self._reference

    def _scales_of_errors(self, noise: Collection[Name]) -> dict[Name, float]:
        roots = {name: math.sqrt(value.numel() or 1) for name, value in self._reference.items()}
        typical = {n: size / roots[n] for n, size in self._sizes.items() if n[0] == GRADIENT}
        scales = dict(self._sizes)
        middle, largest = median(typical.values() or [0.0]), max(typical.values(), default=0.0)
        for name, size in typical.items():
            if name in noise or size <= _NEGLIGIBLE * middle:
                scales[name] = largest * roots[name]
        # A value that the layer only passes on is judged against itself.
        for name in [name for name, scale in scales.items() if not scale]:
            scales[name] = _norm(self._reference[name], self._masks.get(name)).item() or roots[name]
        return scales

    def update_in(self, name: Name, output: Tensor, stream: Tensor) -> Tensor:
        """A sub-layer's output, less the stream if it has added the residual itself.

        Plain PyTorch rounds that sum too, but outside the sub-layer. So whatever one rounding of
        the sum explains is not counted. The choice is made on the device, without waiting.
        """
        expected = self._reference.get(name)
        if expected is None or expected.shape != output.shape:
            return output
        total = _real(output)
        rounding = total.abs().log2().floor().exp2() * (torch.finfo(output.dtype).eps / 2)
        update = expected.clamp(total - stream - rounding, total - stream + rounding)
        far, near = (_norm(value - expected, self._masks.get(name)) for value in (output, update))
        return torch.where(near < far, update, output)

    def errors(self, values: Values) -> Errors:
        names, numbers = [], []
        errors = Errors()
        for name, expected in self._reference.items():
            value = values.get(name)
            if value is not None and value.shape == expected.shape:
                names.append(name)
                numbers.append(_norm(_real(value) - expected, self._masks.get(name)))
            elif name[0] == OUTPUT:
                errors.relative[name] = math.inf
        for name, distance in zip(names, _to_floats(numbers), strict=True):
            error = distance / self._scales[name]
            errors.relative[name] = error if math.isfinite(error) else math.inf
        suspects = [
            values[name]
            for name in names
            if name[0] == OUTPUT or (name[0] == GRADIENT and math.isinf(errors.relative[name]))
        ]
        errors.nonfinite = int(sum(_to_floats([(~value.isfinite()).sum() for value in suspects])))
        return errors

    def _allowance(self, name: Name, plain_at_worst: float) -> float:
        plain = self.plain.relative.get(name, math.inf)
        if math.isinf(plain) or self._reference[name].numel() < _FEW_VALUES:
            plain = plain_at_worst
        return max(self._floor, plain)

    def verdict(self, values: Values) -> Verdict:
        errors = self.errors(values)
        plain_at_worst = max(filter(math.isfinite, self.plain.relative.values()), default=0.0)
        ratios = {
            name: error / self._allowance(name, plain_at_worst)
            for name, error in errors.relative.items()
            if name[0] != SUB_LAYER or error < _OTHER_QUANTITY
        }
        doubtful = [
            name
            for name, ratio in ratios.items()
            if ratio > TOLERATED_RATIO
            and self.plain.relative.get(name) == math.inf
            and errors.relative[name] < _USELESS_YARDSTICK
        ]
        worst = max((n for n in ratios if n not in doubtful), key=ratios.__getitem__, default=None)
        verdict = Verdict(errors, ratios[worst] if worst else 0.0, worst)
        if doubtful:
            verdict.incomplete = (
                f"plain PyTorch's {' '.join(doubtful[0])} is not finite at this precision, so "
                "there is no error to compare with"
            )
        if not all(map(math.isfinite, self._sizes.values())):
            verdict.empty = "the fp32 reference is not finite"
        elif worst and verdict.ratio > TOLERATED_RATIO:
            verdict.wrong = self._explain(worst, values.get(worst), errors, verdict.ratio)
        else:
            verdict.empty = self._why_empty()
        return verdict

    def _explain(self, name: Name, value: Tensor | None, errors: Errors, ratio: float) -> str:
        subject, shape = " ".join(name), tuple(self._reference[name].shape)
        if value is None:
            return f"{subject} is missing"
        if value.shape != shape:
            return f"{subject} has shape {tuple(value.shape)}, not {shape}"
        if name[0] == GRADIENT and not value.any():
            return f"{subject} is missing, or zero"
        if math.isinf(ratio):
            return f"{subject} is not finite"
        return f"{subject} is off by {errors.relative[name]:.1e}, {ratio:.1f} times plain PyTorch"

    def _why_empty(self) -> str | None:
        outputs = [name for name in self._sizes if name[0] == OUTPUT]
        gradients = [size for (kind, _), size in self._sizes.items() if kind == GRADIENT]
        if not outputs:
            return "it returns no tensor to check"
        masks = [self._masks.get(name) for name in outputs]
        if all(mask is not None and not mask.any() for mask in masks):
            return "every position is masked, so there is nothing to compare"
        unchanged = not any(self._sizes[name] for name in outputs)
        if unchanged or 2 * gradients.count(0) > len(gradients):
            sign = "its output is its input, or zero" if unchanged else "most gradients are zero"
            return (
                f"{sign}, so any kernel would pass; freshly initialised layers are like that, "
                "and layerprof.randomize(module) cures it"
            )
        if (self.plain.largest(OUTPUT) or 0) > _USELESS_YARDSTICK:
            return "plain PyTorch is itself far from fp32 here, so a wrong variant would pass"
        return None
