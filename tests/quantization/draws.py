"""Random calls with quantised operands, which the Hopper kernels take in place."""

from tests.decode import draws as decoding
from tests.draws import chance, length, one_of
from tests.quantization import attention, cases
from tests.quantization.attention import HEAD, TENSOR, TOKEN
from tests.quantization.cases import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8, U4


def product(rng, _):
    inputs, dtype = one_of(rng, BF16, BF16, F16), one_of(rng, I8, I8, I4, U4, E4M3, E5M2, E2M1)
    rows, k, n, is_transposed = length(rng, 1, 700), 32 * length(rng, 1, 60), 32 * length(rng, 1, 50), chance(rng, 0.5)
    turned = slice(None, None, -1 if is_transposed else 1)
    block_shape = one_of(rng, k, 32, 64, 96, 128, 256), one_of(rng, 1, 1, 1, 24, 128)
    zero_points = one_of(rng, None, None, dtype, F32) if dtype in (I8, I4, U4) else None
    # Float16 lacks the range for the scales of float8.
    scales = one_of(rng, F32, E8M0, BF16 if dtype in (E4M3, E5M2) else inputs)
    format = dtype, block_shape[turned], scales, zero_points
    if chance(rng, 0.7):
        return cases.matmul((rows, k), (k, n)[turned], *format, inputs=inputs, transpose_b=is_transposed)
    groups = length(rng, 1, 6)
    sizes = rng.multinomial(rows, rng.dirichlet([0.5] * (groups + 1)))[:groups]
    return cases.ragged((rows, k), sizes, (k, n)[turned], *format, inputs=inputs, transpose_rhs=is_transposed)


def block_scaled(rng, _):
    rows, k, n = length(rng, 1, 1500), 128 * length(rng, 1, 16), 8 * length(rng, 1, 250)
    format = one_of(rng, E4M3, E4M3, E5M2), (one_of(rng, 1, 128, 128, 256), one_of(rng, 128, 128, k)), F32
    if chance(rng, 0.7):
        call = cases.matmul((rows, k), (n, k), *format, transpose_b=True)
    else:
        sizes = rng.multinomial(rows, rng.dirichlet([0.5] * 4))[:3]
        call = cases.ragged((rows, k), sizes, (n, k), *format, transpose_rhs=True)
    return cases.in_float8(call, (one_of(rng, 1, 1, 128), 128))


def _sizes(rng):
    size = one_of(rng, 64, 128, 128, 256, 16 * length(rng, 1, 16))
    return size, one_of(rng, size, size, 16 * length(rng, 1, 16))


def _kinds(rng, count):
    return [one_of(rng, TOKEN, TOKEN, HEAD, TENSOR) for _ in range(count)]


def cache(rng, _):
    queries = one_of(rng, length(rng, 1, 16), length(rng, 17, 300))
    case = decoding.over_pages(rng, queries, _sizes(rng), one_of(rng, BF16, BF16, F16))
    return attention.cache(case, one_of(rng, I8, I8, E4M3, E5M2), *_kinds(rng, 2), one_of(rng, F32, F32, BF16))


def float8_attention(rng, _):
    over = decoding.over_pages if chance(rng, 0.3) else decoding.over_a_cache
    return attention.float8(over(rng, length(rng, 17, 400), _sizes(rng), BF16), *_kinds(rng, 3))
