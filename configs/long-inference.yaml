# Inference on long inputs. A variant stops at the first length that does not fit.
layer: pairformer
mode: infer
seq: [768, 1024, 1536, 2048, 2560]
variant: [torch, cueq, cueq-tuned, fused]
effort: quick
