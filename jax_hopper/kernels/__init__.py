"""GPU code: how results are computed. But for `attention.problem`, the modules below need Triton."""
