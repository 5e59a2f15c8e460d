"""A Triton or Gluon kernel to a cubin for one target, through Triton's own passes and the disk cache."""

import dataclasses
import hashlib
import json
import re
import threading
from collections.abc import Mapping
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon

from jax_hopper.toolchain import assembler, cache, signature
from jax_hopper.toolchain.errors import ToolchainError
from jax_hopper.toolchain.target import Target

# Raise it whenever this module or the assembler's flags would build something else from the same source.
_RECIPE = 1

# Threads that want the same kernel wait for the first one's result.
_compiling = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Source:
    """A kernel, and all that is fixed about a call of it at compile time."""

    kernel: Any
    signature: Mapping[str, Any]
    constants: Mapping[tuple[int, ...], Any]
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Binary:
    cubin: bytes
    name: str
    warps: int  # Worker warps included.
    blocks_per_cluster: int
    shared_memory: int
    descriptors: list[dict[str, Any]]
    report: str

    def to_bytes(self) -> bytes:
        facts = {name: value for name, value in vars(self).items() if name != "cubin"}
        return json.dumps(facts).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, entry: bytes) -> "Binary":
        facts, cubin = entry.split(b"\n", 1)
        return cls(cubin, **json.loads(facts))


def build(source: Source, target: Target) -> Binary:
    key = _cache_key(source, target)
    with _compiling:
        if (entry := cache.read(key)) is None:
            entry = _compile(source, target).to_bytes()
            cache.write(key, entry)
    binary = Binary.from_bytes(entry)
    if binary.shared_memory > target.shared_memory:
        raise ToolchainError(
            f"Kernel {binary.name} needs {binary.shared_memory} bytes of shared memory, but {target.name} gives a "
            f"block {target.shared_memory}. Use smaller tiles or fewer stages."
        )
    return binary


def _cache_key(source: Source, target: Target) -> str:
    tools = (_RECIPE, triton.__version__, assembler.bundled().release, target.name)
    settings = (source.signature, source.constants, source.options, get_cache_invalidating_env_vars())
    described = repr((tools, source.kernel.cache_key, [sorted(part.items()) for part in settings]))
    return hashlib.sha256(described.encode()).hexdigest()


def _compile(source: Source, target: Target) -> Binary:
    ptxas = assembler.bundled()
    gpu = GPUTarget("cuda", target.capability, 32)
    backend = triton.compiler.make_backend(gpu)
    fixed = {"arch": f"sm{target.capability}", "ptx_version": ptxas.ptx_version, "enable_fp_fusion": True}
    options = backend.parse_options({**source.options, **fixed})
    # XLA aligns every buffer, and the launcher checks that it did.
    aligned = {
        path: backend.parse_attr("D")
        for name, kinds in source.signature.items()
        for path, kind in signature.leaves(kinds, (source.kernel.arg_names.index(name),))
        if kind.startswith("*")
    }
    parser = gluon.GluonASTSource if source.kernel.is_gluon() else triton.compiler.ASTSource
    tree = parser(source.kernel, dict(source.signature), dict(source.constants), aligned)

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = tree.make_ir(gpu, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    del stages["cubin"]
    facts = {"num_warps": options.num_warps}
    for stage in stages.values():
        module = stage(module, facts)
    if facts["global_scratch_size"]:
        raise ToolchainError(
            f"Kernel {facts['name']} asks for global scratch memory, which the shim does not provide. "
            "Make tensor descriptors on the host."
        )
    cubin, report = ptxas.assemble(_without_source_locations(module), target)
    descriptors = facts["tensordesc_meta"] or []
    return Binary(cubin, facts["name"], facts["num_warps"], options.num_ctas, facts["shared"], descriptors, report)


def _without_source_locations(ptx: str) -> str:
    """They name the install path, which would give each machine other bytes and defeat JAX's compile cache."""
    code = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"^\s*\.(loc|file)\s.*\n", "", code + "\n", flags=re.MULTILINE)
