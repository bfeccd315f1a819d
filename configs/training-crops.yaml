# The crop sizes of AlphaFold 3's training stages, on a short stack that is checkpointed as in training.
layer: pairformer
seq: [384, 640, 768]
variant: [torch, cueq, cueq-tuned, fused]
set:
  blocks: 4
  checkpoint: true
