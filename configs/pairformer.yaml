# The standard 20 cells: a training step of one Pairformer block, four variants at five lengths.
layer: pairformer
seq: [128, 256, 384, 512, 768]
variant: [torch, cueq-attn, cueq-mul, cueq]
