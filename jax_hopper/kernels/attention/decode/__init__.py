"""A few queries over a long cache, at the speed of memory. Plain Triton, for every GPU."""
