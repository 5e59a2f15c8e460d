"""The values, which float8 `wgmma` takes only with their keys contiguous: how they are transposed, and multiplied.

A transposed stage has a row of 128 bytes for each column, and then eight rows of ones, whose product is the sum of the
weights. Of every 16 keys, a row holds 0, 1, 8, 9, 2, 3, 10, 11 and so on. That is the order in which a transposing
`ldmatrix` gives them, and also the order in which a quad holds its weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from jax_hopper.kernels.attention.sm90.forward_producer import END
from jax_hopper.kernels.sm90 import fragments
from jax_hopper.kernels.sm90.aggregate import aggregate
from jax_hopper.kernels.sm90.pipeline import Pipeline
from jax_hopper.kernels.sm90.tiles import allocate_tiles

KEYS = gl.constexpr(128)  # In a block.
WARPS = gl.constexpr(3)  # That transpose. With two, the consumers often wait for them.
_GROUP = gl.constexpr(8)  # Rows, after which the swizzle repeats.
_AHEAD = 3  # Loads in flight. Each queues behind the operands of the consumers' products.


@aggregate
class Transposed:
    pipeline: Pipeline  # Its buffer is groups of rows, since a stage has no power of two of them.
    width: gl.constexpr

    @gluon.jit
    def allocate(STAGES: gl.constexpr, WIDTH: gl.constexpr, CONSUMER_WARPS: gl.constexpr) -> "Transposed":
        GROUPS: gl.constexpr = WIDTH // _GROUP + 1
        groups = allocate_tiles(gl.float8e4nv, STAGES * GROUPS, _GROUP, KEYS)
        ones = gl.full([_GROUP, KEYS], 1.0, gl.float32, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
        for stage in gl.static_range(STAGES):
            groups.index((stage + 1) * GROUPS - 1).store(ones.to(gl.float8e4nv))
        fence_async_shared()
        return Transposed(Pipeline.of_stages(STAGES, (groups,), CONSUMER_WARPS, WARPS, 1), WIDTH)

    @gluon.jit
    def tile(self, index: gl.tensor) -> gl.shared_memory_descriptor:
        return self.pipeline.buffers[0].index(self.pipeline.stage(index) * (self.width // _GROUP + 1))

    @gluon.jit
    def start_product(
        self, index: gl.tensor, words: gl.tensor, PART: gl.constexpr, COLUMNS: gl.constexpr, WITH_SUMS: gl.constexpr
    ) -> gl.tuple:
        """Of words from `weights.py` and one part of the columns. The last part may come with the weights' sums."""
        HAS_SUMS: gl.constexpr = WITH_SUMS and (PART + 1) * COLUMNS == self.width
        RESULTS: gl.constexpr = (COLUMNS + _GROUP * HAS_SUMS) // 2
        CODE: gl.constexpr = _product_code(RESULTS, PART * COLUMNS, COLUMNS == self.width)
        CONSTRAINTS: gl.constexpr = "=f," * RESULTS + "r," * (KEYS // 8) + "r"
        if HAS_SUMS:
            return gl.inline_asm(
                CODE, CONSTRAINTS, (words, self.tile(index)), (_sums_type(COLUMNS), _sums_type(_GROUP))
            )
        else:
            return (gl.inline_asm(CODE, CONSTRAINTS, (words, self.tile(index)), _sums_type(COLUMNS)),)


@gluon.constexpr_function
def _sums_type(columns: int) -> gl.distributed_type:
    return gl.distributed_type(gl.float32, [fragments.ROWS.value, columns], fragments.layout(columns))


@gluon.constexpr_function
def _product_code(results: int, column: int, starts_early: bool) -> str:
    """With a fence for each step, the first may start before the last one's weights are made. That takes registers.

    A descriptor counts in 16 bytes. Its high word is the stride between groups of rows, and the swizzle.
    """
    operands = [f"${index}" for index in range(results + KEYS.value // 8 + 1)]
    sums, (*words, tile) = ", ".join(operands[:results]), operands[results:]
    code = f"{{ .reg .b32 first, low; .reg .b64 descriptor; bfe.u32 first, {tile}, 4, 14;"
    for step in range(len(words) // 4):
        code += " wgmma.fence.sync.aligned;" * (starts_early or step == 0)
        code += (
            f" add.s32 low, first, {column * KEYS.value // 16 + 2 * step}; mov.b64 descriptor, {{low, {64 | 1 << 30}}};"
            f" wgmma.mma_async.sync.aligned.m64n{2 * results}k32.f32.e4m3.e4m3 {{{sums}}},"
            f" {{{', '.join(words[4 * step : 4 * step + 4])}}}, descriptor, {min(step, 1)}, 1, 1;"
        )
    return code + " wgmma.commit_group.sync.aligned; }"


@gluon.jit
def transposer(keys: Pipeline, narrow: Pipeline, transposed: Transposed) -> None:
    """It runs as a pair of warps, each with 64 keys of about two thirds of the columns, and as one warp with the rest.

    The keys' pipeline tells it when to end.
    """
    OWN: gl.constexpr = gl.num_warps()
    thread = gl.arange(0, 32 * OWN, gl.BlockedLayout([1], [32], [OWN], [0]))
    key = thread // 32 * (KEYS // OWN) + thread % 32
    BOX: gl.constexpr = narrow.buffers[0].layout.swizzle_byte_width
    sources = BOX * key + (BOX * key >> 3 & BOX - 16)
    # Half the quads store their odd column first, which puts a matrix's rows in different banks.
    column = 2 * (thread % 8) + (thread // 4 + thread // 8) % 2
    targets = KEYS * column + 16 * (key // 16 ^ column % 8)
    selectors = gl.where(thread % 32 < 16, 0x6420, 0x7531)
    step, first = gl.to_tensor(0), gl.to_tensor(0)
    while first != END:
        narrow.consumer_wait(step)
        transposed.pipeline.producer_acquire(step)
        arguments = [narrow.tile(step), sources, transposed.tile(step), targets, selectors]
        gl.inline_asm(_transposing_code(transposed.width, BOX, OWN), "r,r,r,r,r", arguments)
        fence_async_shared()
        narrow.consumer_release(step)
        transposed.pipeline.producer_commit(step)
        keys.consumer_wait(step)
        first = keys.metadata(step, 0)
        keys.consumer_release(step, first != END)
        step += 1


@gluon.constexpr_function
def _transposing_code(width: int, box: int, warps: int) -> str:
    """It takes 32 keys of 16 columns at a time. `box` is how many columns of a narrow stage lie together."""
    kind = "matrix.sync.aligned.m8n8.x4"
    code = (
        f"{{ .reg .b32 source, target, other, place, old<{4 * _AHEAD}>, new<4>;"
        " add.u32 source, $0, $1; add.u32 target, $2, $3; xor.b32 other, $4, 0x1111;"
    )
    cut = 16 * round(width / 16 * 2 / 3)
    columns = range(0, cut, 16) if warps == 2 else range(cut, width, 16)
    chunks = [(key, column) for key in range(0, KEYS.value // warps, 32) for column in columns]

    def load(at: int) -> str:
        key, column = chunks[at]
        return (
            f" xor.b32 place, source, {column % box}; ld{kind}.trans.shared.b16"
            f" {{{', '.join(f'old{at % _AHEAD * 4 + word}' for word in range(4))}}},"
            f" [place+{box * (column // box * KEYS.value + key)}];"
        )

    code += "".join(map(load, range(_AHEAD)))
    for at, (key, column) in enumerate(chunks):
        for word in range(4):
            pair = at % _AHEAD * 4 + word // 2 * 2
            code += f" prmt.b32 new{word}, old{pair}, old{pair + 1}, {'other' if word % 2 else '$4'};"
        code += load(at + _AHEAD) if at + _AHEAD < len(chunks) else ""
        code += f" xor.b32 place, target, {key};"
        code += f" st{kind}.shared.b16 [place+{KEYS.value * column}], {{new0, new1, new2, new3}};"
    return code + " }"
