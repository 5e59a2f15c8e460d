"""Arrays of few bits, with their scales."""
