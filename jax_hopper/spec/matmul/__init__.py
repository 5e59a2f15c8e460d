"""A matrix product's parameters and its definition."""
