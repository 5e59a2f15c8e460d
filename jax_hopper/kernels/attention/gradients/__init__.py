"""A plain Triton kernel for each gradient. The portable back end takes all of them, and the Hopper one a few."""
