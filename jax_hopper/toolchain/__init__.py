"""The shim between Triton and XLA: kernels are compiled for one exact GPU and travel as finished cubins.

`errors`, `architectures`, `driver` and `cache` need no other package, and `api`, `stack` and `target` only JAX. The
other modules need Triton: see `stack.check`.
"""
