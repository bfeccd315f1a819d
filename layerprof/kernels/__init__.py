"""Our own Triton kernels, as torch.library operations. They know nothing of measuring."""
