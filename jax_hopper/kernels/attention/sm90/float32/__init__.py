"""Float32 attention on Hopper. Each operand is the sum of two bfloat16 terms, and each product is three `wgmma`s.

A CTA has a tile of 128 rows, one producer warp and two consumers. There are so many products to each softmax that one
consumer's keep the tensor cores busy while the other takes its softmax, and neither overlaps its own.
"""
