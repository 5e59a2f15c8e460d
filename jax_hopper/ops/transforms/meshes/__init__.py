"""Runs an operation on each device's shard, where XLA would gather a custom call's operands onto every device."""
