"""The Pairformer's operations in plain PyTorch, over any module with Boltz's parameter names.

The built-in block is made of these, and backends replace the pieces that they have kernels for.
Shapes: B batch, N tokens, H heads, D head width, C pair width.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from layerprof.backends.backend import is_outgoing, set_forward

# q, k, v [B, N, H, N, D], bias [B, 1, H, N, N], mask [B, N, 1, 1, N] -> [B, N, H, N, D]
Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _autocast_off(when: bool = True) -> AbstractContextManager[Any]:
    # CUDA's alone, as in Boltz: on a CPU the same code stays under autocast.
    return torch.autocast("cuda", enabled=False) if when else nullcontext()


def compute_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def mask_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Large, and finite in `dtype`, so that a fully masked row stays finite."""
    return min(1e9, torch.finfo(dtype).max / 2) * (mask.float() - 1)


def attention_core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    logits += mask_bias(mask, logits.dtype)
    logits += bias
    with _autocast_off(logits.dtype is torch.bfloat16):  # or the weights would double in size
        logits = logits.softmax(-1)
    return logits @ v


def in_chunks(
    core: Core, rows: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor
) -> Tensor:
    if rows >= q.shape[1]:
        return core(q, k, v, bias, mask)
    chunks = zip(*(tensor.split(rows, 1) for tensor in (q, k, v, mask)), strict=True)
    return torch.cat(
        [core(queries, keys, values, bias, m) for queries, keys, values, m in chunks], 1
    )


def triangle_attention(
    module: Any,
    x: Tensor,
    mask: Tensor | None = None,
    chunk_size: int | None = None,
    use_kernels: bool = False,
    *,
    core: Core = attention_core,
) -> Tensor:
    """Only the plain core is chunked: kernels never hold the logits."""
    mask = x.new_ones(x.shape[:-1]) if mask is None else mask
    if not module.starting:
        x, mask = x.transpose(-2, -3), mask.mT
    x = module.layer_norm(x)
    bias = module.linear(x).movedim(-1, -3).unsqueeze(-4)
    mask = mask[..., None, None, :] != 0
    if core is attention_core and chunk_size and chunk_size < x.shape[-3]:
        chunks = zip(x.split(chunk_size, -3), mask.split(chunk_size, -4), strict=True)
        x = torch.cat([_attend(module.mha, rows, bias, keys, core) for rows, keys in chunks], -3)
    else:
        x = _attend(module.mha, x, bias, mask, core)
    return x if module.starting else x.transpose(-2, -3)


def _attend(mha: Any, x: Tensor, bias: Tensor, mask: Tensor, core: Core) -> Tensor:
    def heads(projection: Any) -> Tensor:
        return projection(x).unflatten(-1, (mha.no_heads, -1))

    q, k, v = (heads(p).transpose(-2, -3) for p in (mha.linear_q, mha.linear_k, mha.linear_v))
    attended = core(q, k, v, bias, mask).transpose(-2, -3)
    return mha.linear_o((attended * heads(mha.linear_g).sigmoid()).flatten(-2))


def use_core(core: Core, module: Any) -> None:
    """Switches a triangle attention, whole or bare, to another core."""
    if hasattr(module, "attention_core"):
        module.attention_core = core
    else:
        set_forward(module, triangle_attention, core=core)


def triangle_multiplication(
    module: Any, x: Tensor, mask: Tensor, use_kernels: bool = False
) -> Tensor:
    normed = module.norm_in(x)
    x = module.p_in(normed) * module.g_in(normed).sigmoid()
    x = x * mask.unsqueeze(-1)
    a, b = x.float().chunk(2, dim=-1)
    x = torch.einsum("bikd,bjkd->bijd" if is_outgoing(module) else "bkid,bkjd->bijd", a, b)
    x = module.norm_out(x.to(module.norm_out.weight.dtype))
    return module.p_out(x) * module.g_out(normed).sigmoid()


def transition(module: Any, x: Tensor) -> Tensor:
    x = module.norm(x)
    x = silu(module.fc1(x)) * module.fc2(x)
    return module.fc3(x)


class Dropout(NamedTuple):
    """Drops whole rows or columns: those whose uniform random number is below the rate."""

    draws: Tensor
    rate: float

    @staticmethod
    def drawn(rate: float, z: Tensor, columns: bool = False) -> "Dropout":
        shape = (z.shape[0], 1, z.shape[2], 1) if columns else (*z.shape[:2], 1, 1)
        return Dropout(torch.rand(shape, dtype=torch.float32, device=z.device), rate)

    def scale(self, dtype: torch.dtype) -> Tensor:
        return (self.draws >= self.rate).to(dtype) / (1 - self.rate)


def _with_dropout(
    block: Any, module: Any, z: Tensor, *others: Any, use_kernels: bool, columns: bool = False
) -> Tensor:
    # Boltz draws in eval too, so a seed then gives the same diffusion noise afterwards.
    dropout = Dropout.drawn(block.dropout * block.training, z, columns)
    if getattr(module, "adds_residual", False):
        return module(z, *others, use_kernels, dropout=dropout)
    # Under autocast the scale is fp32, and keeps the pair stream so.
    scale = dropout.scale(block.transition_z.norm.weight.dtype)
    return z + scale * module(z, *others, use_kernels)


def _with_residual(module: Any, update: Callable[..., Tensor], x: Tensor, *others: Any) -> Tensor:
    if getattr(module, "adds_residual", False):
        return update(x, *others, residual=True)
    return x + update(x, *others)


def pair_block(
    block: Any,
    z: Tensor,
    pair_mask: Tensor,
    chunk_size_tri_attn: int | None = None,
    use_kernels: bool = False,
    *_flags: bool,
    **_named_flags: bool,
) -> Tensor:
    updated = partial(_with_dropout, block, use_kernels=use_kernels)
    z = updated(block.tri_mul_out, z, pair_mask)
    z = updated(block.tri_mul_in, z, pair_mask)
    z = updated(block.tri_att_start, z, pair_mask, chunk_size_tri_attn)
    z = updated(block.tri_att_end, z, pair_mask, chunk_size_tri_attn, columns=True)
    return _with_residual(block.transition_z, block.transition_z, z)


def biased_attention(module: Any, s: Tensor, bias: Tensor, mask: Tensor, k_in: Tensor) -> Tensor:
    """The single track's attention, given its pair bias [B, H, N, N]."""
    q, k, v = (  # [B, H, N, D]
        x.unflatten(-1, (module.num_heads, -1)).transpose(1, 2).float()
        for x in (module.proj_q(s), module.proj_k(k_in), module.proj_v(k_in))
    )
    gate = module.proj_g(s).sigmoid()
    bias = bias + 1e6 * (mask[:, None, None].float() - 1)
    with _autocast_off():
        attended = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v
    return module.proj_o(gate * attended.transpose(1, 2).flatten(2).to(gate.dtype))


def attend_after(norm: Any, attention: Any, s: Tensor, z: Tensor, mask: Tensor) -> Tensor:
    """The single track's attention, in the weights' own precision."""
    with _autocast_off():
        normed = norm(s.to(norm.weight.dtype))
        return attention(normed, z.to(norm.weight.dtype), mask.float(), normed)


def attend_to_pair(owner: Any, s: Tensor, z: Tensor, mask: Tensor) -> Tensor:
    return attend_after(owner.pre_norm_s, owner.attention, s, z, mask)


def pairformer_block(
    block: Any,
    s: Tensor,
    z: Tensor,
    mask: Tensor,
    pair_mask: Tensor,
    chunk_size_tri_attn: int | None = None,
    use_kernels: bool = False,
    *_flags: bool,
    attend: Callable[..., Tensor] = attend_to_pair,
    **_named_flags: bool,
) -> tuple[Tensor, Tensor]:
    z = pair_block(block, z, pair_mask, chunk_size_tri_attn, use_kernels)
    s = s.to(block.pre_norm_s.weight.dtype)
    s = _with_residual(block.attention, partial(attend, block), s, z, mask)
    with _autocast_off():
        return block.s_post_norm(_with_residual(block.transition_s, block.transition_s, s)), z


def _attend_with_norm(owner: Any, s: Tensor, z: Tensor, mask: Tensor, **folded: bool) -> Tensor:
    return owner.attention(s, z, mask, owner.pre_norm_s, **folded)


def _attend_as_called(
    forward: Callable[..., Tensor],
    attention: Any,
    s: Tensor,
    z: Tensor,
    mask: Tensor,
    norm: Any = None,
    **named: Any,
) -> Tensor:
    """FairScale's checkpoints run the block's own forward pass, which has applied the norm."""
    if norm is None:
        return type(attention).forward(attention, s, z, mask, **named)
    return forward(attention, s, z, mask, norm, **named)


def use_pair_bias_attention(forward: Callable[..., Tensor], owner: Any) -> None:
    """`forward(attention, s, z, mask, norm)` includes the norm that Boltz applies before it."""
    set_forward(owner.attention, partial(_attend_as_called, forward))
    own, wrapper = type(owner).forward, vars(owner).get("forward")
    if wrapper and getattr(wrapper, "func", None) not in (own, pairformer_block):
        return  # replacing it would drop its checkpointing
    takes_attend = "attend" in inspect.signature(own).parameters
    set_forward(owner, own if takes_attend else pairformer_block, attend=_attend_with_norm)
