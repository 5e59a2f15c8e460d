"""The parts of a `score_mod` that depend on the positions only through `k - q`, as ALiBi and relative biases do.

They are constant along each diagonal of the scores, so they can be computed once for each distance.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import mods
from jax_hopper.kernels.common import scalar
from jax_hopper.kernels.common.strided import divide
from jax_hopper.spec.attention.params import Derivative, Inputs, Mod, Options, axes_of, lengths, operand_name
from jax_hopper.spec.scalar.program import ARGUMENT, Program, Step, ancestors
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

AXIS = "distances"
_MOST_VECTORS = 2
_BLOCK = tl.constexpr(1024)
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def _by_distance(program: Program, mod: Mod, inputs: Inputs) -> list[bool]:
    """Whether each step stays as it is when the query and the key both move on by one."""

    def of_operand(name: str) -> int | None:
        is_fixed = "entries" in axes_of(name) or inputs.given()[name].shape[-1] == 1
        return 0 if is_fixed else 1 if name in mod.positions else None

    changes: list[int | None] = []
    for step in program.steps:
        known = [change for at in step.inputs if (change := changes[at]) is not None]
        if step.op == ARGUMENT:
            changes.append(of_operand(mod.operands[step.parameter - 1]) if step.parameter else None)
        elif len(known) == len(step.inputs) and step.op in _SIGNS:
            changes.append(sum(sign * change for sign, change in zip(_SIGNS[step.op], known, strict=True)))
        else:
            changes.append(0 if len(known) == len(step.inputs) and not any(known) else None)
    return [change == 0 for change in changes]


def is_by_distance(program: Program, mod: Mod, inputs: Inputs) -> bool:
    return _by_distance(program, mod, inputs)[-1]


def _reads(program: Program, mod: Mod) -> list[str]:
    return [mod.operands[step.parameter - 1] for step in program.steps if step.op == ARGUMENT and step.parameter]


def _parts(program: Program, mod: Mod, inputs: Inputs) -> dict[int, Program]:
    """The largest that give float32 and read a position, by their last steps."""
    steps, is_by_distance = program.steps, _by_distance(program, mod, inputs)
    each = {at: Program.of(steps, at) for at, x in enumerate(steps) if is_by_distance[at] and x.dtype == "float32"}
    moving = {at: part for at, part in each.items() if set(_reads(part, mod)) & set(mod.positions)}
    return {at: moving[at] for at in ancestors(steps, len(steps) - 1, moving.__contains__) if at in moving}


def _with_arguments(program: Program, places: dict[int, int]) -> Program:
    """Those steps become the arguments at those places."""
    steps = [Step(ARGUMENT, (), x.dtype, places[at]) if at in places else x for at, x in enumerate(program.steps)]
    return Program.of(steps, len(steps) - 1)


def split(options: Options, inputs: Inputs) -> tuple[Options, dict[str, Program]]:
    """A `score_mod` that reads those parts as operands, and the programs for them. It keeps only the score's slope."""
    if (mod := options.score_mod) is None:
        return options, {}
    assert isinstance(mod.value, Program)
    programs = [mod.value, *([mod.slope] if mod.slope else [])]
    found = [_parts(program, mod, inputs) for program in programs]
    distinct = list(dict.fromkeys(part for own in found for part in own.values()))[:_MOST_VECTORS]
    names = [operand_name("score_mod", at, AXIS) for at in range(len(distinct))]
    wider = mod._replace(operands=(*mod.operands, *names))
    programs = [
        _with_arguments(x, {at: 1 + len(mod.operands) + distinct.index(y) for at, y in own.items() if y in distinct})
        for x, own in zip(programs, found, strict=True)
    ]
    return dataclasses.replace(options, score_mod=_pruned(wider, programs)), dict(zip(names, distinct, strict=True))


def _pruned(mod: Mod, programs: Sequence[Program]) -> Mod:
    """With only the operands that its value and any slope read."""
    used = tuple(dict.fromkeys(name for program in programs for name in _reads(program, mod)))

    def renumbered(program: Program) -> Program:
        old = {at: x.parameter for at, x in enumerate(program.steps) if x.op == ARGUMENT and x.parameter}
        return _with_arguments(program, {at: 1 + used.index(mod.operands[place - 1]) for at, place in old.items()})

    value, *slopes = map(renumbered, programs)
    return Mod(used, value, tuple(Derivative(slope, None) for slope in slopes), is_additive=mod.is_additive)


@triton.jit
def origin(queries: tl.tensor) -> tl.tensor:
    """Where a vector has its entry for the first query and the first key. No tile of queries reaches before entry 0."""
    return (queries + 127) // 128 * 128


@triton.jit
def least_entry(queries: tl.tensor, query_stop: tl.tensor, first_key: tl.tensor) -> tl.tensor:
    """No pair of a block has one before it. It is that of the query just past the block, and so is aligned."""
    return origin(queries) + first_key - query_stop


def entries(queries: int, keys: int) -> int:
    return triton.cdiv(origin.fn(queries) + keys, _BLOCK.value) * _BLOCK.value


def vector(target: Target, options: Options, inputs: Inputs, part: Program) -> jax.Array:
    """[*batch, N, entries]. A kernel computes it, since XLA would not round as the other passes do."""
    (queries, keys), heads = lengths(options, inputs), inputs.query.shape[-2]
    like = jax.ShapeDtypeStruct((*inputs.batch, heads, entries(queries, keys)), jnp.dtype(part.steps[-1].dtype))
    return launch.launch(
        attention_scores_by_distance,
        target,
        ctas=like.size // _BLOCK.value,
        function=mods.function_of(options.score_mod, inputs, inputs.batch),
        sizes=(heads, queries, keys, like.shape[-1] // _BLOCK.value),
        outputs={"vector": like},
        PART=part,
    )["vector"]


def tabulated(target: Target, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
    """As `split`, with the vectors among the inputs."""
    rest, parts = split(options, inputs)
    return rest, inputs.updated({name: vector(target, options, inputs, part) for name, part in parts.items()})


@triton.jit
def attention_scores_by_distance(
    function: mods.Function, sizes: tl.tuple, vector: tl.tensor, PART: tl.constexpr
) -> None:
    """Each distance is evaluated on its first pair. One that no pair has gets the nearest's value."""
    heads, queries, keys, blocks = sizes
    matrix, block = divide(tl.program_id(0), blocks)
    batch, head = divide(matrix, heads)
    distances = block * _BLOCK + tl.arange(0, _BLOCK) - origin(queries)
    pairs = [tl.minimum(tl.maximum(x[0], 0), x[1] - 1) for x in ((-distances, queries), (distances, keys))]
    values = scalar.evaluate(PART, (0.0,) + mods.arguments(function, (batch, head, pairs[0], pairs[1])))
    tl.store(vector + tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK), values)
