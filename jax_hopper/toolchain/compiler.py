"""A Triton or Gluon kernel to a cubin for one target, through Triton's own passes and the disk cache."""

import dataclasses
import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import triton
from jax.extend.backend import register_backend_cache
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.experimental import gluon

from jax_hopper.toolchain import assembler, cache, limits, signature
from jax_hopper.toolchain.target import Target

# Raise it whenever this module or the assembler's flags would build something else from the same IR.
_RECIPE = 3
_HELPER = re.compile(r'(tt\.func private|tt\.call) @("[^"]*"|[\w.$]+)')

# Threads that want the same kernel wait for the first one's result.
_compiling = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Source:
    """A kernel, and all that is fixed about a call of it at compile time."""

    kernel: Any
    signature: Mapping[str, Any]
    constants: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]
    multiples_of_16: tuple[tuple[int, ...], ...] = ()
    # Whether the caller checks its results on the GPU where the assembler is suspect, and so may keep its speed.
    is_self_tested: bool = False
    # Whether all that the kernel reads stays as it is while the process lives, as in this package.
    is_fixed: bool = False


@dataclasses.dataclass(frozen=True)
class Binary:
    cubin: bytes
    name: str
    warps: int  # Worker warps included.
    blocks_per_cluster: int
    shared_memory: int
    tensor_memory: int  # In columns.
    scratch: int  # Bytes of global memory for each block.
    scratch_alignment: int
    descriptors: list[dict[str, Any]]
    report: str

    def to_bytes(self) -> bytes:
        facts = {name: value for name, value in vars(self).items() if name != "cubin"}
        return json.dumps(facts).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, entry: bytes) -> "Binary":
        facts, cubin = entry.split(b"\n", 1)
        return cls(cubin, **json.loads(facts))


class _Parsed(NamedTuple):
    """A kernel's first IR, its options, and the stages that lower it."""

    module: Any
    options: Any
    stages: dict[str, Any]


def gpu(target: Target) -> GPUTarget:
    return GPUTarget("cuda", target.capability, 32)


def build(source: Source, target: Target) -> Binary:
    # The text tells apart constants that are equal, such as 1 and 1.0.
    identity = source.kernel.fn, tuple(source.constants.values()), repr((source, tools(target)))
    with _compiling:
        key = _known_keys().get(identity)
        if (entry := cache.read(key) if key else None) is None:
            parsed = _checked_parse(source, target)
            key = _cache_key(source, target, parsed)
            if parsed.options.debug or (entry := cache.read(key)) is None:
                entry = _compile(source, target, parsed).to_bytes()
                cache.write(key, entry)
            if source.is_fixed:
                _known_keys()[identity] = key
    return Binary.from_bytes(entry)


def tools(target: Target) -> tuple[Any, ...]:
    """All that decides a cubin, but for its source."""
    variables = sorted(get_cache_invalidating_env_vars().items())
    return _RECIPE, triton.__version__, assembler.suited_to(target).release, target.name, variables


@functools.cache
def _known_keys() -> dict[Any, str]:
    """Of the sources that are fixed. Parsing one again, for each new shape, would take up to a second."""
    return {}


register_backend_cache(_known_keys, "jax_hopper's cache keys")


def _cache_key(source: Source, target: Target, parsed: _Parsed) -> str:
    """Triton's own digest of a kernel misses some of what it reads. The IR, printed without locations, cannot."""
    numbers: dict[str, int] = {}
    # Helpers go by number, so that renaming or moving one compiles nothing.
    text = _HELPER.sub(lambda x: f"{x[1]} {numbers.setdefault(x[2], len(numbers))}", parsed.module.str_nodebug())
    parts: tuple[Any, ...] = tools(target), text, parsed.options.hash(), source.is_self_tested
    parts += tuple(repair.__name__ for repair in _repairs(source, assembler.suited_to(target)))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _options(source: Source, target: Target, ptxas: assembler.Assembler, backend: Any) -> Any:
    fixed = {"arch": f"sm{target.capability}", "ptx_version": ptxas.ptx_version}
    known = [field.name for field in dataclasses.fields(CUDAOptions) if field.name not in fixed]
    if refused := [name for name in source.options if name not in known]:
        why = "follows from the GPU and its driver" if refused[0] in fixed else f"is not one of {known}"
        raise ValueError(f"backend_options cannot hold {refused[0]}, which {why}.")
    return backend.parse_options({"enable_fp_fusion": True, "ptx_options": "", **source.options, **fixed})


def _parse(source: Source, target: Target, ptxas: assembler.Assembler) -> _Parsed:
    backend, context = triton.compiler.make_backend(gpu(target)), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    options = _options(source, target, ptxas, backend)
    # XLA aligns every buffer, and the launcher checks that it did.
    pointers = [
        path
        for name, kinds in source.signature.items()
        for path, kind in signature.leaves(kinds, (source.kernel.arg_names.index(name),))
        if kind.startswith("*")
    ]
    aligned = {path: backend.parse_attr("D") for path in (*pointers, *source.multiples_of_16)}
    parser = gluon.GluonASTSource if source.kernel.is_gluon() else triton.compiler.ASTSource
    tree = parser(source.kernel, dict(source.signature), dict(source.constants), aligned)
    implementations = backend.get_codegen_implementation(options), backend.get_module_map()
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    del stages["cubin"]
    return _Parsed(tree.make_ir(gpu(target), options, *implementations, context), options, stages)


def _explain(source: Source, target: Target, ptxas: assembler.Assembler) -> None:
    """Triton refuses some features in its own words. Parsing for a GPU that has them shows which it was."""
    for capability in {90, 100} - {target.capability}:
        try:
            text = str(_parse(source, Target(capability), ptxas).module)
        except (triton.CompilationError, RuntimeError):
            continue
        limits.check_features(source.kernel.__name__, text, target)


def _checked_parse(source: Source, target: Target) -> _Parsed:
    name, ptxas = source.kernel.__name__, assembler.suited_to(target)
    limits.check_features(name, repr((source.signature, source.options)), target)
    limits.check_threads(name, source.options["num_warps"])
    try:
        return _parse(source, target, ptxas)
    except (triton.CompilationError, RuntimeError):
        _explain(source, target, ptxas)
        raise


def _compile(source: Source, target: Target, parsed: _Parsed) -> Binary:
    name, ptxas, (module, options, stages) = source.kernel.__name__, assembler.suited_to(target), parsed
    facts = {"num_warps": options.num_warps}
    for stage, lower in stages.items():
        # Before each, since LLVM ends the process on an instruction that its target lacks.
        if stage != "ptx":
            limits.check_features(name, str(module), target)
        module = lower(module, facts)
        if options.debug:
            print(module)
    limits.check_features(name, module, target)
    limits.check_threads(name, facts["num_warps"])

    ptx = _without_source_locations(module)
    for repair in _repairs(source, ptxas):
        ptx = repair(ptx)
    flags = [*options.ptx_options.split(), *([] if options.enable_fp_fusion else ["--fmad=false"])]
    cubin, report = ptxas.assemble(ptx, target, flags)
    return Binary(
        cubin,
        facts["name"],
        facts["num_warps"],
        options.num_ctas,
        facts["shared"],
        facts["tmem_size"] or 0,
        facts["global_scratch_size"],
        facts["global_scratch_align"],
        facts["tensordesc_meta"] or [],
        report,
    )


def _repairs(source: Source, ptxas: assembler.Assembler) -> list[Callable[[str], str]]:
    """What keeps the PTX clear of that assembler's faults."""
    is_needed = {
        _without_overlap: ptxas.is_suspect and not source.is_self_tested,
        _without_negations: ptxas.drops_negations,
    }
    return [repair for repair in is_needed if is_needed[repair]]


def _without_negations(ptx: str) -> str:
    return re.sub(r"(?<=[\n;{])(\s*)neg\.s32\s+([%\w]+),([^;]+);", r"\1not.b32 \2,\3; add.s32 \2, \2, 1;", ptx)


def _without_overlap(ptx: str) -> str:
    """Awaits each `wgmma` at once if any has an operand in registers, which a suspect assembler then cannot spoil."""
    if not re.search(r"wgmma\.mma_async[^;]*\}\s*,\s*\{", ptx):
        return ptx
    return re.sub(r"wgmma\.commit_group\.sync\.aligned\s*;", r"\g<0> wgmma.wait_group.sync.aligned 0;", ptx)


def _without_source_locations(ptx: str) -> str:
    """They name the install path, which would give each machine other bytes and defeat JAX's compile cache."""
    code = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"^\s*\.(loc|file)\s.*\n", "", code + "\n", flags=re.MULTILINE)
