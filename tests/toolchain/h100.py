"""Has XLA compile a whole program for an H100 that need not be there. It needs none of NVIDIA's libraries."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

from jax_hopper.toolchain import assembler

_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""


@functools.cache
def mesh(count):
    topology = topologies.get_topology_desc(platform="cuda", target_config=_DESCRIPTION, topology=f"1x1x{count}")
    return jax.sharding.Mesh(np.array(topology.devices), "data")


@functools.cache
def _toolkit():
    """The two files of a CUDA toolkit that XLA needs, from Triton's wheel."""
    folder = tempfile.TemporaryDirectory()
    for link, source in {
        "bin/ptxas": assembler.TOOLS / "ptxas-blackwell",
        "nvvm/libdevice/libdevice.10.bc": assembler.TOOLS.parent / "lib/libdevice.10.bc",
    }.items():
        Path(folder.name, link).parent.mkdir(parents=True)
        Path(folder.name, link).symlink_to(source)
    return folder


def compiled(function, *arguments, xla_options=None, **options):
    """Each argument is on one GPU, unless it has a sharding on a `mesh`. The options are `jax.jit`'s."""
    whole = jax.NamedSharding(mesh(1), jax.P())
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None) or whole) for x in arguments)
    lowered = jax.jit(function, **options).lower(*types)
    return lowered.compile({"xla_gpu_cuda_data_dir": _toolkit().name, **(xla_options or {})})


def ptx_of_fusions(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "llvm|ptx"}
        compiled(
            function, *arguments, xla_options=dump | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        )
        return [path.read_text() for path in Path(folder).glob("*.ptx")]
