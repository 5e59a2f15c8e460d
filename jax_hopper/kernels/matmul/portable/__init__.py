"""The plain-Triton kernel for matrix products, for any GPU from sm_80 on and rows of any length."""
