"""Matrix products: their arguments, their gradient, their XLA forms, and their arrangement for the kernels."""
