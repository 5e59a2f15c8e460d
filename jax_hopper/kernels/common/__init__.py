"""Device functions that plain Triton and Gluon kernels share."""
