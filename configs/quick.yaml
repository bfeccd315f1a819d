# A first look: does cuEquivariance run here, and is it faster?
layer: pairformer
seq: [128, 384]
variant: [torch, cueq]
effort: quick
