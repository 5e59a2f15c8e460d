"""Moves a warpgroup's float32 sums to and from memory, as they lie in its registers.

Adjacent threads have adjacent vectors of 16 bytes. Gluon's own loads and stores would have their addresses hoisted,
which spills, and cannot reach another CTA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

type _Operands = tuple[tuple[str, ...], ...]


@gluon.constexpr_function
def _code(instruction: str, sums: tuple[str, ...], first: str, threads: str) -> str:
    is_global = ".global" in instruction
    code = f"{{ .reg .pred idle; .reg .b32 thread; .reg .b{64 if is_global else 32} place; mov.b32 thread, %tid.x;"
    code += f" and.b32 thread, thread, 127; setp.ge.u32 idle, thread, {threads}; @idle bra.uni done;"
    code += f" mad.{'wide' if is_global else 'lo'}.u32 place, thread, 16, {first};"
    for at in range(0, len(sums), 4):
        vector = f"{{{', '.join(sums[at : at + 4])}}}"
        code += " " + instruction.replace("PLACE", f"[place+{4 * at}*{threads}]").replace("VECTOR", vector)
    return code + " done: }"


@gluon.constexpr_function
def _store_global(_: _Operands, inputs: _Operands) -> str:
    return _code("st.global.v4.f32 PLACE, VECTOR;", inputs[1], inputs[0][0], "128")


@gluon.constexpr_function
def _load_global(outputs: _Operands, inputs: _Operands) -> str:
    return _code("ld.global.cg.v4.f32 VECTOR, PLACE;", outputs[0], inputs[0][0], "128")


@gluon.constexpr_function
def _store_in_cluster(_: _Operands, inputs: _Operands) -> str:
    (first,), (threads,), (barrier,), sums = inputs
    store = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 PLACE, VECTOR, [{barrier}];"
    return _code(store, sums, first, threads)


@gluon.constexpr_function
def _load_shared(outputs: _Operands, inputs: _Operands) -> str:
    (sums,), ((first,), (threads,)) = outputs, inputs
    return "".join(f"mov.b32 {x}, 0; " for x in sums) + _code("ld.shared.v4.f32 VECTOR, PLACE;", sums, first, threads)


@gluon.jit
def store_global(pointer: gl.tensor, sums: gl.tensor) -> None:
    gl.inline_asm(_store_global, ("l", "f"), (pointer, sums))


@gluon.jit
def load_global(pointer: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.inline_asm(_load_global, ("=&f", "l"), (pointer,), like.type)


@gluon.jit
def store_in_cluster(address: gl.tensor, sums: gl.tensor, barrier: gl.tensor, THREADS: gl.constexpr) -> None:
    """Those of the first warps, which have so many threads. Their bytes are counted at `barrier`."""
    gl.inline_asm(_store_in_cluster, ("r", "n", "r", "f"), (address, THREADS, barrier, sums))


@gluon.jit
def load_shared(address: gl.tensor, like: gl.tensor, THREADS: gl.constexpr) -> gl.tensor:
    """The other warps get zeros."""
    return gl.inline_asm(_load_shared, ("=&f", "r", "n"), (address, THREADS), like.type)
