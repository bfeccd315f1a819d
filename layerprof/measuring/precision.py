"""What each --precision means for weights, inputs, autocast and TF32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    # The relative error of one rounding, or for fp32 of summing in another order. It stands in
    # for plain PyTorch's error wherever that is smaller.
    error_floor: float
    mixed: bool = False
    tf32: bool = False

    @property
    def storage(self) -> torch.dtype:
        return torch.float32 if self.mixed else self.compute

    def cast(self, tensor: Tensor) -> Tensor:
        """Autocast takes tensors as they come; every other precision converts them."""
        return tensor if self.mixed or not tensor.is_floating_point() else tensor.to(self.compute)

    def autocast(self, device_type: str) -> torch.autocast:
        return torch.autocast(device_type, self.compute if self.mixed else None, self.mixed)

    @contextmanager
    def matmul_settings(self) -> Iterator[None]:
        with ExitStack() as undo:
            _restore_tf32_settings_on(undo)
            torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = self.tf32
            yield


def _restore_tf32_settings_on(undo: ExitStack) -> None:
    # Since torch 2.9 there are two sets of switches. Writing an old one overwrites the new ones,
    # so those are put back last, and reading an old one raises once the sets disagree.
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        cudnn = backends.cudnn
        for owner in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)


PRECISIONS = {
    "bf16-mixed": Precision(torch.bfloat16, 2**-9, mixed=True),
    "fp16-mixed": Precision(torch.float16, 2**-12, mixed=True),
    "bf16": Precision(torch.bfloat16, 2**-9),
    "fp16": Precision(torch.float16, 2**-12),
    "tf32": Precision(torch.float32, 2**-11, tf32=True),
    "fp32": Precision(torch.float32, 2e-5),
}
