"""The few instructions that Gluon lacks, or only offers behind a barrier for the whole warpgroup."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def arrive_as_warp(barrier: gl.shared_memory_descriptor, condition: gl.tensor = True) -> None:
    """One arrival for each warp, which waits for no other warp."""
    gl.inline_asm(
        "{ .reg .pred leader; bar.warp.sync -1; elect.sync _|leader, -1; and.pred leader, leader, $1;"
        " @leader mbarrier.arrive.shared::cta.b64 _, [$0]; }",
        "r,b",
        [barrier, gl.to_tensor(condition)],
    )


@gluon.jit
def expect_as_warp(barrier: gl.shared_memory_descriptor, byte_count: gl.tensor) -> None:
    """As `arrive_as_warp`, but the barrier also waits for so many bytes."""
    gl.inline_asm(
        "{ .reg .pred leader; bar.warp.sync -1; elect.sync _|leader, -1;"
        " @leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1; }",
        "r,r",
        [barrier, gl.to_tensor(byte_count)],
    )


@gluon.jit
def wait(barrier: gl.shared_memory_descriptor, phase: gl.tensor) -> None:
    gl.inline_asm(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra.uni again; }",
        "r,r",
        [barrier, phase],
    )


@gluon.jit
def wait_if(barrier: gl.shared_memory_descriptor, phase: gl.tensor, condition: gl.tensor) -> None:
    """Where the condition is false, no branch is taken."""
    gl.inline_asm(
        "{ .reg .pred done; not.pred done, $2;"
        " again: @$2 mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra.uni again; }",
        "r,r,b",
        [barrier, phase, condition],
    )


@gluon.constexpr_function
def _waiting_code(count: int) -> str:
    tests = "".join(
        f" mbarrier.try_wait.parity.shared::cta.b64 done{at}, [${2 * at}], ${2 * at + 1};" for at in range(count)
    )
    joined = "".join(f" and.pred done0, done0, done{at};" for at in range(1, count))
    return f"{{ .reg .pred done<{count}>; again:{tests}{joined} @!done0 bra.uni again; }}"


@gluon.jit
def wait_for_all(arguments: gl.tuple) -> None:
    """They are each barrier and its phase."""
    gl.inline_asm(_waiting_code(len(arguments) // 2), "r" + ",r" * (len(arguments) - 1), arguments)


@gluon.jit
def peek(barrier: gl.shared_memory_descriptor, phase: gl.tensor) -> gl.tensor:
    """Whether `wait` would return at once. Each thread has its own answer, so nothing need wait for it yet."""
    return gl.inline_asm("mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;", "=b,r,r", [barrier, phase], gl.int1)


@gluon.jit
def store_word(words: gl.shared_memory_descriptor, INDEX: gl.constexpr, value: gl.tensor) -> None:
    gl.inline_asm(f"st.shared.b32 [$0+{4 * INDEX}], $1;", "r,r", [words, gl.to_tensor(value).to(gl.int32)])


@gluon.jit
def load_word(words: gl.shared_memory_descriptor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.inline_asm(f"ld.shared.b32 $0, [$1+{4 * INDEX}];", "=r,r", [words], gl.int32)


@gluon.constexpr_function
def _vote(outputs: tuple[tuple[str, ...], ...], inputs: tuple[tuple[str, ...], ...]) -> str:
    first, *others = inputs[0]
    gathered = "".join(f" or.pred any, any, {flag};" for flag in others)
    return f"{{ .reg .pred any; mov.pred any, {first};{gathered} vote.sync.any.pred {outputs[0][0]}, any, -1; }}"


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Differs between warps, so a branch on it must hold no barrier, no `wgmma` and no use of shared memory."""
    return gl.inline_asm(_vote, ("=b", "b"), [flags], gl.int1)


@gluon.jit
def warp_in_group() -> gl.tensor:
    """From 0 to 3. A branch on it has the limits of one on `any_in_warp`."""
    CODE: gl.constexpr = "{ .reg .b32 thread; mov.b32 thread, %tid.x; bfe.u32 $0, thread, 5, 2; }"
    return gl.inline_asm(CODE, "=r", result_types=gl.int32)


@gluon.jit
def all_in_group(flag: gl.tensor) -> gl.tensor:
    """For a scalar that differs between a warpgroup's warps. It takes the last barrier, which Triton leaves free."""
    CODE: gl.constexpr = (
        "{ .reg .pred all; setp.ne.b32 all, $1, 0; bar.red.and.pred all, 15, 128, all; selp.b32 $0, 1, 0, all; }"
    )
    return gl.inline_asm(CODE, "=r,r", [flag], gl.int32)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    """One instruction, good to 2**-22, where `gl.log2` takes thirty."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def round_pair(low: gl.tensor, high: gl.tensor, DTYPE: gl.constexpr, RELU: gl.constexpr) -> gl.tensor:
    """Words that each hold two float32 numbers, rounded to 16 bits."""
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = f"cvt.rn{'.relu' if RELU else ''}.{PAIR}.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,f,f", [low, high], gl.int32, is_pure=False, pack=1)


@gluon.jit
def widen_pair(words: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The reverse of `round_pair`."""
    CODE: gl.constexpr = (
        "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        if DTYPE == gl.bfloat16
        else "{ .reg .f16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    )
    return gl.inline_asm_elementwise(CODE, "=&r,=&r,r", [words], (gl.float32, gl.float32), is_pure=False, pack=1)


@gluon.jit
def opaque_zero(count: gl.tensor) -> gl.tensor:
    """Zero for any count under 2**31, but what is computed from it cannot be hoisted out of the loop that counts."""
    return gl.inline_asm("shr.u32 $0, $1, 31;", "=r,r", [count], gl.int32, is_pure=True)


@gluon.jit
def low_bits(count: gl.tensor) -> gl.tensor:
    """Words with their lowest `count` bits set, for any count from 0 up."""
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, is_pure=True, pack=1)


@gluon.jit
def prefetch(first: gl.tensor, BYTES: gl.constexpr, condition: gl.tensor) -> None:
    """Into L2, once for the warp."""
    gl.inline_asm(
        "{ .reg .pred leader; elect.sync _|leader, -1; and.pred leader, leader, $2;"
        " @leader cp.async.bulk.prefetch.L2.global [$0], $1; }",
        "l,n,b",
        [first, BYTES, condition],
    )


@gluon.jit
def prefetch_descriptor(KERNEL: gl.constexpr, DESCRIPTOR: gl.constexpr) -> None:
    """Into TMA's cache. It is named as in `cluster.load_for_all`."""
    gl.inline_asm(
        "{ .reg .pred leader; .reg .b32 thread; .reg .b64 map; mov.b32 thread, %tid.x; setp.eq.b32 leader, thread, 0;"
        + f" mov.b64 map, {KERNEL}_param_{7 * DESCRIPTOR}; cvta.param.u64 map, map;"
        + " @leader prefetch.tensormap [map]; }"
    )


@gluon.jit
def lane() -> gl.tensor:
    return gl.inline_asm("mov.b32 $0, %laneid;", "=r", result_types=gl.int32)


@gluon.jit
def from_lane(value: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,n", [value, LANE], gl.int32)


@gluon.jit
def await_copies(barrier: gl.shared_memory_descriptor) -> None:
    """Makes the barrier's phase wait for this thread's `cp.async` too."""
    gl.inline_asm("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", "r", [barrier])
