"""One file a library: each swaps operations of a module and knows its kernels' names."""
