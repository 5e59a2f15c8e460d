"""The Hopper kernel for weights of 8 or 4 bits beside 16-bit inputs.

Only the left operand of `wgmma` can come from registers. So the product is transposed: each consumer widens 64 columns
of the weights there, and multiplies them by all of a tile's rows.
"""
