"""Gluon parts that every Hopper kernel shares."""
