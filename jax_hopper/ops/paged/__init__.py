"""The calls that read and write a paged KV cache."""
