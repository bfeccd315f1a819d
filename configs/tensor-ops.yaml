# Seven operations in three notations, under eager torch, torch.compile and jax.jit.
# See docs/suites.md.
#   pip install ".[tensor-ops]"
#   layerprof sweep configs/tensor-ops.yaml
layer: tensor-ops
variant:
  - index
  - einx
  - native
  - index+compile
  - einx+compile
  - native+compile
  - jax-index
  - jax-einx
  - jax-native
seq: 128
mode: [infer, train]
precision: fp32
batch: 8
