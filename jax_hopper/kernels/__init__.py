"""GPU code: how results are computed. The modules below need Triton."""
