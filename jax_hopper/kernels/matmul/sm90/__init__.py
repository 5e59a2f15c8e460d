"""The Gluon kernel for matrix products on Hopper."""
