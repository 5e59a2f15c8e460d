"""Attention in Gluon, for sm_90a."""
