"""The forward pass on float8 tensor cores, for a query, a key and a value in `float8_e4m3fn`."""
