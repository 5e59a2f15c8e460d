"""The shim between Triton and XLA: kernels are compiled for one exact GPU and travel as finished cubins.

`errors`, `target` and `stack` import anywhere. The other modules need Triton: see `stack.why_unavailable`.
"""
