"""Causal attentions in plain PyTorch, as their papers define them. Tensors are [B, N, H, D]."""

from collections.abc import Iterator

import torch
from torch import Tensor


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5


def _mix(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bhij,bjhd->bihd", weights, v)


def _distances(q: Tensor) -> Tensor:
    """[N, N]: how far each key lies behind each query."""
    positions = torch.arange(q.shape[1], device=q.device)
    return positions[:, None] - positions


def softmax_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _mix(_scores(q, k).masked_fill(_distances(q) < 0, -torch.inf).softmax(-1), v)


def retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """No softmax; head h forgets 2^(-5-h) of the past at each token."""
    kept = 1 - 2.0 ** (-5 - torch.arange(q.shape[2], device=q.device))
    decay = (kept[:, None, None] ** _distances(q)).tril()
    return _mix(_scores(q, k) * decay.to(q.dtype), v)


def _by_token(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.unbind(1) for tensor in tensors), strict=True)


def _empty_state(k: Tensor) -> Tensor:
    """[B, H, D of keys, D of values]"""
    batch, _, heads, width = k.shape
    return k.new_zeros(batch, heads, width, width)


def _outer(key: Tensor, value: Tensor) -> Tensor:
    return key[..., :, None] * value[..., None, :]


def _read(query: Tensor, state: Tensor) -> Tensor:
    return (query[..., None, :] @ state).squeeze(-2)


def gla(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    """Each token chooses how much of the state to keep, for each key channel."""
    state, outputs = _empty_state(k), []
    for query, key, value, kept in _by_token(q, k, v, log_decay.exp()):
        state = kept[..., None] * state + _outer(key, value)
        outputs.append(_read(query, state))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


def rwkv6(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, bonus: Tensor) -> Tensor:
    """As GLA, but a token reads the state before it, and itself with the weight `bonus` [H, D]."""
    state, outputs = _empty_state(k), []
    for query, key, value, kept in _by_token(q, k, v, log_decay.exp()):
        outputs.append(_read(query, state + _outer(bonus * key, value)))
        state = kept[..., None] * state + _outer(key, value)
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


def rwkv7(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """As GLA, but each token also reads the state at `a` and writes what it finds at `b`."""
    state, outputs = _empty_state(k), []
    for query, key, value, kept, source, target in _by_token(q, k, v, log_decay.exp(), a, b):
        state = kept[..., None] * state + _outer(target, _read(source, state)) + _outer(key, value)
        outputs.append(_read(query, state))
    return torch.stack(outputs, 1)
