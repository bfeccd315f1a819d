"""The attention core's forward pass: a running softmax that never holds the N^3 logits."""

import triton
import triton.language as tl

from layerprof.kernels.programs.core_tiles import (
    key_range,
    line_of,
    load,
    per_query,
    place,
    plane_tile,
    scores,
    store,
)


@triton.jit
def _attend(
    softmaxes, qs, k, v, strides, bias, additive, where, first, last, to_base_2,
    D: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    item, row, head, heads, n, n_padded, queries = where
    for start in tl.range(first, last, KEYS, num_stages=PREFETCH):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        tile = tl.load(plane_tile(bias, item * heads + head, n_padded, queries, keys))
        updated = ()
        for r in tl.static_range(ROWS):
            line = line_of(item, row + r, n)
            highest, total, weighted = softmaxes[r]
            ks = load(k, strides, line, head, keys, n, D, MASKED)
            vs = load(v, strides, line, head, keys, n, D, MASKED)
            found = scores(qs[r], ks, tile.to(tl.float32), additive, line, n_padded, keys, MASKED)
            higher = tl.maximum(highest, tl.max(found, 1) * to_base_2)
            weights = tl.exp2(found * to_base_2 - higher[:, None])
            decay = tl.exp2(highest - higher)
            weighted = tl.dot(weights.to(vs.dtype), vs, weighted * decay[:, None])
            updated += ((higher, total * decay + tl.sum(weights, 1), weighted),)
        softmaxes = updated
    return softmaxes


@triton.jit(do_not_specialize=["n"])
def layerprof_attention_forward(
    q, k, v, strides, bias, additive, spans, out, out_strides, log_totals, n, n_padded, to_base_2,
    HEADS: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    item, row, head, start = place(HEADS, QUERIES, ROWS, FROM_END=True)
    queries = start + tl.arange(0, QUERIES)
    qs, softmaxes = (), ()
    for r in tl.static_range(ROWS):
        qs += (load(q, strides, line_of(item, row + r, n), head, queries, n, D),)
        # A finite start, so that a tile of masked keys gives weights of 0 and not NaN.
        highest = tl.full((QUERIES,), -1e30, tl.float32)
        softmaxes += ((highest, tl.zeros_like(highest), tl.zeros((QUERIES, D), tl.float32)),)
    unmasked, end = key_range(spans, item, row, n, KEYS, ROWS)
    where = item, row, head, HEADS, n, n_padded, queries
    softmaxes = _attend(
        softmaxes, qs, k, v, strides, bias, additive, where, 0, unmasked, to_base_2,
        D, KEYS, ROWS, PREFETCH, False,
    )  # fmt: skip
    if unmasked < end:  # even a loop of no steps would fill its pipeline
        softmaxes = _attend(
            softmaxes, qs, k, v, strides, bias, additive, where, unmasked, end, to_base_2,
            D, KEYS, ROWS, PREFETCH, True,
        )  # fmt: skip
    for r in tl.static_range(ROWS):
        line = line_of(item, row + r, n)
        highest, total, weighted = softmaxes[r]
        # An empty row gives zeros, and a log total that makes its weights 0 in the backward pass.
        has_keys = total != 0
        total = tl.where(has_keys, total, 1.0)
        store(out, out_strides, line, head, queries, n, weighted * (1 / total)[:, None])
        if log_totals is not None:
            log_total = tl.where(has_keys, highest + tl.log2(total), float("inf"))
            pointers = per_query(log_totals, line, head, HEADS, n_padded, queries)
            tl.store(pointers, log_total, queries < n)
