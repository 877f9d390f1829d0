"""The first part: describe the machine, and see whether torch can compute on its GPU."""

import os
from dataclasses import asdict

import psutil

from benchmarks.gpu_proof_parts.bench import GIB, Bench
from rlvr.cluster.node_checks import check_driver
from rlvr.cluster.node_facts import inspect_node
from rlvr.errors import RunError


def describe(bench: Bench) -> None:
    """Record the GPUs, the driver and the compilers, and time a large matrix product."""
    facts = inspect_node()  # before torch is imported, which may be what fails
    bench.record(**{name: value for name, value in asdict(facts).items() if name != "host"})
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bench.record(cores=cores, host_memory_gib=round(psutil.virtual_memory().total / GIB, 1))

    import torch

    from benchmarks.gpu_proof_parts.workload import seconds_of
    from rlvr.models.hardware import Hardware

    if bench.size.device == "cuda" and not torch.cuda.is_available():
        bench.record(gpu_usable=False)
        try:
            reason = f"Yet the driver seems right: {check_driver(facts)}. Check CUDA_VISIBLE_DEVICES."
        except RunError as error:
            reason = str(error).replace(", or set device=cpu", "")
        raise RunError(f"torch cannot use a GPU. {reason} --small tries the proof's own code on a CPU.")

    hardware = Hardware.choose(bench.size.device, bench.size.precision)
    try:
        hardware.check()
    except RunError:
        bench.record(gpu_usable=False)
        raise
    bench.record(computes_on=str(hardware))
    if hardware.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        bench.record(
            gpu_usable=True,
            gpu=torch.cuda.get_device_name(),
            gpu_memory_gib=round(total / GIB, 1),
            gpu_free_gib=round(free / GIB, 1),  # Far less than all of it means that the GPU is shared.
        )

    width = bench.size.length // 2
    matrix = torch.randn(width, width, device=hardware.device, dtype=hardware.dtype)
    seconds = min(seconds_of(lambda: matrix @ matrix) for _ in range(10))
    bench.record(matmul_tflops=round(2 * width**3 / seconds / 1e12, 3))
