"""The child process that owns the device, so that a fault costs one row and not the run."""
