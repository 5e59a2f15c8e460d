"""Split-KV attention: one kernel attends over each split of the keys, and a second combines a sequence's splits.

Combining in the first kernel would need zeroed counters, and so a second launch all the same.
"""
