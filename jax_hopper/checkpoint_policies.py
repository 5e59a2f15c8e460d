"""Policies for `jax.checkpoint` that keep the kernels' results, which JAX's own policies do not see.

The names also serve `save_only_these_names` and `save_and_offload_only_these_names`.
"""

import jax

__all__ = ["ATTENTION", "MATMUL", "attention_saveable", "kernels_saveable"]

# Attention's output, its remainder, and two floats for each query and head.
ATTENTION = "jax_hopper_attention"
# A product's result, and what its activation was given.
MATMUL = "jax_hopper_matmul"

attention_saveable = jax.checkpoint_policies.save_only_these_names(ATTENTION)
kernels_saveable = jax.checkpoint_policies.save_only_these_names(ATTENTION, MATMUL)
