"""Attention in plain Triton, for any NVIDIA GPU from sm_80 on."""
