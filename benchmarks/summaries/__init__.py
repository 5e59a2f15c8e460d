"""What each suite's rows come to, with no GPU. Each module has `ratios(rows)` and `tables(rows)`."""

from benchmarks.summaries import attention, decode, matmul, scaling, training

__all__ = ["attention", "decode", "matmul", "scaling", "training"]
