"""Kernels for matrix products. This level holds what the Hopper and the portable kernel share."""
