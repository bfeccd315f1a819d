# Whether torch.compile and CUDA graphs pay: at a length that the host bounds, and one that it does not.
layer: pairformer
seq: [128, 384]
variant:
  - torch
  - torch+graph
  - torch+compile
  - cueq
  - cueq+graph
  - cueq+compile
  - cueq-tuned+compile+graph
