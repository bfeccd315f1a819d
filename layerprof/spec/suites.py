"""The catalogue's entries for workloads beyond proteins."""

from functools import partial

from layerprof.spec.errors import choose
from layerprof.spec.layer import Layer, Option
from layerprof.spec.values import whole_number

TENSOR_OPS = (
    "layer-norm",
    "layer-norm-one-pass",
    "batch-norm",
    "batch-norm-one-pass",
    "channel-linear",
    "spatial-mlp",
    "attention",
)
_size = partial(whole_number, most=16_384)


def _heads(count: int) -> dict[str, Option]:
    return {
        "heads": Option(count, partial(whole_number, most=1_000), "heads of a suite's attention"),
        "head_dim": Option(64, _size, "width of each of those heads"),
    }


SUITES = {
    "linear-attention": Layer(
        "chunked linear attentions beside causal flash attention; each computes its own function",
        "layerprof.layers.linear_attention:linear_attention",
        _heads(64),
        sources=("builtin",),
        variants=(),
        own_variants=("flash", "flash-attn", "gla", "retention", "rwkv6", "rwkv7"),
        masks=("full",),
        batch=8,
        precision="bf16",
        gpu_lengths=tuple(2**power for power in range(7, 15)),
        cpu_lengths=(16, 32),
    ),
    "tensor-ops": Layer(
        "small operations written with index operations, einx and native calls, in torch and JAX",
        "layerprof.layers.tensor_ops:tensor_ops",
        {
            "op": Option(
                TENSOR_OPS[0], partial(choose, valid=TENSOR_OPS), "which operation", TENSOR_OPS
            ),
            "channels": Option(256, _size, "channels of each token"),
            "hidden": Option(256, _size, "hidden width of the spatial MLP"),
            **_heads(4),
        },
        sources=("builtin",),
        variants=(),
        own_variants=("index", "einx", "native", "jax-index", "jax-einx", "jax-native"),
        masks=("full",),
        batch=8,
        precision="fp32",
        gpu_lengths=(128, 1024),
        cpu_lengths=(16,),
    ),
}
