"""The attention core's backward pass, which recomputes the weights from each query's log total.

`deltas` holds sum(d_out * out) for each query. Past the last query, log totals are +inf and
deltas 0, so those weights and gradients are 0.
"""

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
def layerprof_attention_turn_bias(bias, bias_by_key, d_bias, n_padded, TILE: tl.constexpr):
    """Transposes the bias, and clears its gradient."""
    plane, within = tl.program_id(0), tl.arange(0, TILE)
    queries, keys = tl.program_id(1) * TILE + within, tl.program_id(2) * TILE + within
    tile = tl.load(plane_tile(bias, plane, n_padded, queries, keys))
    tl.store(plane_tile(bias_by_key, plane, n_padded, keys, queries), tl.trans(tile))
    tl.store(plane_tile(d_bias, plane, n_padded, queries, keys), 0.0)


@triton.jit(do_not_specialize=["n"])
def layerprof_attention_keys_backward(
    q, k, v, strides, bias_by_key, additive, spans, d_out, out_strides, log_totals, deltas,
    d_k, d_v, d_strides, n, n_padded, to_base_2, scale,
    HEADS: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    tl.static_assert(ROWS == 1)
    item, row, head, first_key = place(HEADS, KEYS, 1, FROM_END=True)
    line, keys = line_of(item, row, n), first_key + tl.arange(0, KEYS)
    ks, vs = load(k, strides, line, head, keys, n, D), load(v, strides, line, head, keys, n, D)
    dk, dv = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, D), tl.float32)
    has_keys = first_key < tl.load(spans + 2 * line + 1)
    for start in tl.range(0, tl.where(has_keys, n, 0), QUERIES, num_stages=PREFETCH):
        queries = tl.multiple_of(start, QUERIES) + tl.arange(0, QUERIES)
        qs = load(q, strides, line, head, queries, n, D)
        d_outs = load(d_out, out_strides, line, head, queries, n, D)
        tile = tl.load(plane_tile(bias_by_key, item * HEADS + head, n_padded, keys, queries))
        log_total = tl.load(per_query(log_totals, line, head, HEADS, n_padded, queries))
        delta = tl.load(per_query(deltas, line, head, HEADS, n_padded, queries))
        found = tl.dot(ks, tl.trans(qs), tile.to(tl.float32))
        weights = tl.exp2(found * to_base_2 - log_total[None, :])
        d_scores = weights * (tl.dot(vs, tl.trans(d_outs)) - delta[None, :])
        dv = tl.dot(weights.to(qs.dtype), d_outs, dv)
        dk = tl.dot(d_scores.to(qs.dtype), qs, dk)
    # Each key's gradient depends on its own weights alone, so the mask is needed only here.
    counts = tl.load(additive + line * n_padded + keys)[:, None] == 0
    store(d_k, d_strides, line, head, keys, n, tl.where(counts, dk * scale, 0.0))
    store(d_v, d_strides, line, head, keys, n, tl.where(counts, dv, 0.0))


@triton.jit
def _queries(q, strides, d_out, out_strides, log_totals, deltas, where, row, D: tl.constexpr):
    item, _, head, heads, n, n_padded, queries = where
    line = line_of(item, row, n)
    log_total = tl.load(per_query(log_totals, line, head, heads, n_padded, queries))
    return (
        load(q, strides, line, head, queries, n, D),
        load(d_out, out_strides, line, head, queries, n, D),
        tl.where(row < n, log_total, float("inf")),  # a repeated row adds nothing to the bias
        tl.load(per_query(deltas, line, head, heads, n_padded, queries)),
    )


@triton.jit
def _score_gradients(
    of_queries, k, v, strides, tile, additive, where, row, keys, to_base_2,
    D: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    item, _, head, _, n, n_padded, _ = where
    qs, d_outs, log_total, delta = of_queries
    line = line_of(item, row, n)
    ks = load(k, strides, line, head, keys, n, D, MASKED)
    vs = load(v, strides, line, head, keys, n, D, MASKED)
    found = scores(qs, ks, tile, additive, line, n_padded, keys, MASKED)
    weights = tl.exp2(found * to_base_2 - log_total[:, None])
    return weights * (tl.dot(d_outs, tl.trans(vs)) - delta[:, None]), ks


@triton.jit
def _accumulate(
    dqs, of_rows, k, v, strides, bias, additive, d_bias, where, first, last, to_base_2,
    D: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    item, row, head, heads, _, n_padded, queries = where
    for start in tl.range(first, last, KEYS, num_stages=PREFETCH):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        tile = tl.load(plane_tile(bias, item * heads + head, n_padded, queries, keys))
        updated = ()
        for r in tl.static_range(ROWS):
            d_scores, ks = _score_gradients(
                of_rows[r], k, v, strides, tile.to(tl.float32), additive, where, row + r, keys,
                to_base_2, D, MASKED,
            )  # fmt: skip
            updated += (tl.dot(d_scores.to(ks.dtype), ks, dqs[r]),)
            d_tile = d_scores if r == 0 else d_tile + d_scores  # noqa: F821
        dqs = updated
        if d_bias is not None:
            target = plane_tile(d_bias, item * heads + head, n_padded, queries, keys)
            tl.atomic_add(target, d_tile, sem="relaxed")
    return dqs


@triton.jit(do_not_specialize=["n"])
def layerprof_attention_queries_backward(
    q, k, v, strides, bias, additive, spans, d_out, out_strides, log_totals, deltas,
    d_q, d_bias, d_strides, n, n_padded, to_base_2, scale,
    HEADS: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Also adds to `d_bias`, atomically, unless that is None."""
    item, row, head, start = place(HEADS, QUERIES, ROWS)
    queries = start + tl.arange(0, QUERIES)
    where = item, row, head, HEADS, n, n_padded, queries
    of_rows, dqs = (), ()
    for r in tl.static_range(ROWS):
        of_rows += (
            _queries(q, strides, d_out, out_strides, log_totals, deltas, where, row + r, D),
        )
        dqs += (tl.zeros((QUERIES, D), tl.float32),)
    unmasked, end = key_range(spans, item, row, n, KEYS, ROWS)
    dqs = _accumulate(
        dqs, of_rows, k, v, strides, bias, additive, d_bias, where, 0, unmasked, to_base_2,
        D, KEYS, ROWS, PREFETCH, False,
    )  # fmt: skip
    if unmasked < end:  # even a loop of no steps would fill its pipeline
        dqs = _accumulate(
            dqs, of_rows, k, v, strides, bias, additive, d_bias, where, unmasked, end, to_base_2,
            D, KEYS, ROWS, PREFETCH, True,
        )  # fmt: skip
    for r in tl.static_range(ROWS):
        if row + r < n:
            store(d_q, d_strides, line_of(item, row + r, n), head, queries, n, dqs[r] * scale)


@triton.jit(do_not_specialize=["n"])
def layerprof_attention_bias_backward(
    q, k, v, strides, bias, additive, d_out, out_strides, log_totals, deltas,
    d_bias, n, n_padded, to_base_2,
    HEADS: tl.constexpr, D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Sums over the rows in a fixed order, for deterministic mode."""
    plane = tl.program_id(0)
    queries = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    keys = tl.program_id(2) * KEYS + tl.arange(0, KEYS)
    where = plane // HEADS, 0, plane % HEADS, HEADS, n, n_padded, queries
    tile = tl.load(plane_tile(bias, plane, n_padded, queries, keys)).to(tl.float32)
    d_tile = tl.zeros_like(tile)
    for row in range(n):
        of_queries = _queries(q, strides, d_out, out_strides, log_totals, deltas, where, row, D)
        d_scores, _ = _score_gradients(
            of_queries, k, v, strides, tile, additive, where, row, keys, to_base_2, D, True
        )
        d_tile += d_scores
    tl.store(plane_tile(d_bias, plane, n_padded, queries, keys), d_tile)


@triton.jit(do_not_specialize=["n"])
def layerprof_attention_deltas(
    out, d_out, strides, deltas, n, n_padded,
    HEADS: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    item, row, head, start = place(HEADS, QUERIES, 1)
    line, queries = line_of(item, row, n), start + tl.arange(0, QUERIES)
    outs = load(out, strides, line, head, queries, n, D).to(tl.float32)
    d_outs = load(d_out, strides, line, head, queries, n, D).to(tl.float32)
    tl.store(per_query(deltas, line, head, HEADS, n_padded, queries), tl.sum(outs * d_outs, 1))
