"""Attention for heads too wide to keep in registers, as a series of matmuls over blocks of weights in global memory.

A fused kernel would compute the scores anew for each part of such a head. Storing them takes less time than that.
"""
