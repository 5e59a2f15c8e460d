"""What attention on one device and in a ring have in common once they are differentiated."""

import abc
import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_hopper import checkpoint_policies
from jax_hopper.ops.transforms import derivatives
from jax_hopper.ops.transforms.derivatives import Arrays
from jax_hopper.spec.attention.params import (
    QKV,
    Cotangents,
    Inputs,
    Options,
    Outputs,
    Saved,
    has_remainder,
    is_differentiable,
)


@dataclasses.dataclass(frozen=True)
class AttentionPasses(abc.ABC):
    """Kernels give the outputs and the gradients. Other derivatives are by default JAX's own, of the plain form."""

    options: Options

    checkpoint = checkpoint_policies.ATTENTION
    statistics = Outputs._fields[2:]

    @abc.abstractmethod
    def outputs(self, arrays: Arrays, with_remainder: bool) -> Outputs: ...

    @abc.abstractmethod
    def gradients(self, arrays: Arrays, saved: Saved, cotangents: Cotangents, names: Collection[str]) -> Arrays: ...

    @abc.abstractmethod
    def plain(self, arrays: Arrays) -> Outputs: ...

    def forward(self, inputs: Arrays, saves: bool) -> Arrays:
        return self.outputs(inputs, saves and has_remainder(Inputs.of({name: inputs[name] for name in QKV}))).given()

    def saved(self, outputs: Arrays) -> Arrays:
        return {name: x for name, x in outputs.items() if name in Saved._fields}

    def tangent(self, inputs: Arrays, saved: Arrays, tangents: Arrays) -> Arrays:
        return derivatives.tangent_of(functools.partial(self.results, "tangent"), inputs, tangents)

    def backward(self, inputs: Arrays, saved: Arrays, cotangents: Arrays, names: tuple[str, ...]) -> Arrays:
        # Kernels make the first three together. Any other takes a kernel of its own, so only if it is used.
        others = (name for name in names if name not in QKV and is_differentiable(name, inputs[name]))
        wanted, own = (*QKV, *others), tuple(inputs)
        given = {f"{name}_grad": x for name, x in cotangents.items()}
        if "output" not in cotangents:
            given["output_grad"] = jnp.zeros_like(saved["output"])

        def by_kernels(arrays: Arrays) -> Arrays:
            kept, grads = (
                Saved(**{name: arrays[name] for name in saved}),
                Cotangents(arrays["output_grad"], arrays.get("residual_grad")),
            )
            return self.gradients({name: arrays[name] for name in own}, kept, grads, wanted)

        def by_jax(arrays: Arrays) -> Arrays:
            def results(primals: Arrays) -> Arrays:
                computed = self.results("second derivative", {**{name: arrays[name] for name in own}, **primals})
                return {name: x for name, x in computed.items() if f"{name}_grad" in arrays}

            like, pullback = jax.vjp(results, {name: arrays[name] for name in wanted})
            return pullback({name: arrays[f"{name}_grad"] for name in like})[0]

        return derivatives.differentiated_as(by_jax, by_kernels, {**inputs, **saved, **given})

    def results(self, derivative: str, arrays: Arrays) -> Arrays:
        options = dataclasses.replace(self.options, request=self.options.request._replace(derivative=derivative))
        output, residual, *_ = dataclasses.replace(self, options=options).plain(arrays)
        return {"output": output, "residual": residual}
