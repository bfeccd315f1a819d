"""The code that runs on the GPU. The modules above allocate its buffers and launch it."""
