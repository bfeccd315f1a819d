# Lengths at which kernels fall back or slow down, each beside a round one: around cuEquivariance's
# threshold of 100 tokens, one past a tile, and off the multiples of 8. Real inputs are padded.
layer: pairformer
seq: [100, 101, 128, 129, 255, 256, 383, 384, 500, 512]
mask: padded
variant: [torch, cueq, cueq-tuned, fused]
