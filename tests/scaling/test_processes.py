"""Two real processes, joined by `jax.distributed`, with two CPU devices each."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_processes_match_one_device_with_only_the_expected_collectives():
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.scaling.worker", f"localhost:{port}", str(process)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for process in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(outputs)
    assert all(output.count("agrees") == 5 for output in outputs), "\n".join(outputs)
