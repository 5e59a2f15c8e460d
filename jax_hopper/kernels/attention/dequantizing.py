"""For kernels that cannot read an operand of 8 bits: XLA makes its true values first."""

from collections.abc import Sequence
from typing import Any

from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention.params import QKV, ForwardSpec


def _dequantized(spec: ForwardSpec, names: Sequence[str]) -> ForwardSpec:
    return spec._replace(inputs=spec.inputs.dequantized([x for x in names if getattr(spec.inputs, x).itemsize == 1]))


def of_query(backend: Backend[ForwardSpec, Any]) -> Backend[ForwardSpec, Any]:
    return backend.after(lambda spec, _: _dequantized(spec, ["query"]))


def of_all_but_pages(backend: Backend[ForwardSpec, Any]) -> Backend[ForwardSpec, Any]:
    """A pool may be far larger than what the call reads of it."""
    return backend.after(lambda spec, _: _dequantized(spec, ["query"] if spec.options.page_size else QKV))
