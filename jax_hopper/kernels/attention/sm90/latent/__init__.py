"""The Hopper kernel for a latent cache, whose values are the first columns of its keys."""
