"""A call of any op, together with the kernel that must serve it."""

from typing import NamedTuple

import jax
import numpy as np

from tests.attention import judge as attention_judge
from tests.decode.calls import Inference
from tests.layers.cases import Call as Layer
from tests.matmul import judge as matmul_judge
from tests.mods.judge import Case
from tests.quantization.cases import Call as Narrow

_JUDGES = {attention_judge.Call: attention_judge, matmul_judge.Call: matmul_judge}


class Trial(NamedTuple):
    implementation: str
    call: attention_judge.Call | matmul_judge.Call | Inference | Case | Layer | Narrow

    def program(self):
        """A function that gives all results, gradients included, and its arguments."""
        if isinstance(self.call, Layer | Narrow):
            return self.call.program(self.implementation)
        if isinstance(self.call, Case):
            return self.call.both(self.call.function(self.implementation)), (self.call.primals, self.call.cotangents)
        if isinstance(self.call, Inference | attention_judge.Tangent):
            return self.call.function(self.implementation), (self.call.arrays,)
        return _JUDGES[type(self.call)].function(self.call, self.implementation)

    def check(self):
        if isinstance(self.call, Inference | attention_judge.Tangent | Case | Layer | Narrow):
            self.call.check(self.implementation)
        else:
            _JUDGES[type(self.call)].check(self.call, self.implementation)

    def __str__(self):
        given = {**self.call.arrays, **self.call.options}
        outline = jax.tree.map(
            lambda x: f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) and x.ndim else x, given
        )
        return ", ".join([self.implementation, *(f"{name}={x}" for name, x in outline.items())])
