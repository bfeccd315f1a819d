# Linear attentions beside causal flash attention. See docs/suites.md.
#   pip install ".[linear-attention]"
#   layerprof sweep configs/linear-attention.yaml
layer: linear-attention
variant: [flash, flash-attn, gla, retention, rwkv6, rwkv7]
seq: [128, 256, 512, 1024, 2048, 4096, 8192, 16384]
mode: [infer, train]
precision: bf16
batch: 8
set: {heads: 64, head_dim: 64}
timeout: 3600 # the first call of a kernel family tunes it, which takes minutes
