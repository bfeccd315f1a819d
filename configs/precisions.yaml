# What each precision costs in time, memory and error.
layer: pairformer
seq: [256, 512]
precision: [bf16-mixed, fp16-mixed, bf16, fp16, tf32, fp32]
variant: [torch, cueq]
exclude:
  - {precision: fp32, variant: cueq}  # its attention has no backward pass without TF32
