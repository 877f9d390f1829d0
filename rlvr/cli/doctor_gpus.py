"""The checks of `rlvr doctor` that look at the machines with the GPUs: this one, or those of a short job."""

import secrets
from collections.abc import Callable
from functools import partial

from rlvr.cluster.inspection import Inspected, inspect_here, inspect_nodes
from rlvr.cluster.node_checks import (
    SlowerError,
    check_amd_vllm,
    check_compiler,
    check_driver,
    check_flashinfer,
    check_gpu_memory,
    check_network,
    check_nvcc,
    driver_needed,
)
from rlvr.cluster.node_facts import NodeFacts, note_torch
from rlvr.config.schema import Config
from rlvr.config.template import shipped
from rlvr.errors import RunError
from rlvr.runtime.run_paths import runs_folder

Checks = dict[str, Callable[[], str]]
"""Checks by name. Each returns what it found, or raises `RunError`."""


def gpu_checks(config: Config, *, job: bool) -> Checks:
    """Inspect the machines with the GPUs, and return the checks of what was found.

    On SLURM the inspection takes a short job. Unless `job` allows that, it is left out.
    """
    on_slurm = config.compute.scheduler == "slurm"
    if on_slurm and not job:
        return {"GPUs": _on_compute_nodes}

    scripts = shipped("run_in_venv.sh").parent
    kinds = ["trainer", "vllm"]
    if config.uses_sglang(judge=True):
        kinds.append("sglang")
    try:
        if on_slurm:
            folder = runs_folder(config) / f"doctor-nodes-{secrets.token_hex(4)}"
            inspected = inspect_nodes(config.compute, config.user.slurm, scripts, kinds, folder)
        else:
            inspected = inspect_here(config.compute, scripts, kinds)
    except RunError as error:
        return {"GPUs": partial(_fail, error)}
    return _checks_of(inspected, config)


def _fail(error: RunError) -> str:
    """Raise the error that prevented the inspection, so that it is shown as a failed check."""
    raise error


def _on_compute_nodes() -> str:
    """Say what the nodes will need, which is all that a login node can tell."""
    facts = NodeFacts()
    note_torch(facts)
    return f"they are on the compute nodes, where --job tries them; {driver_needed(facts)}"


def _checks_of(inspected: Inspected, config: Config) -> Checks:
    """Return the checks of each Python on each node."""
    on_slurm = config.compute.scheduler == "slurm"
    checks: Checks = {}
    for kinds, facts in inspected:
        place = f" on {facts.host}" if on_slurm else ""
        if len(kinds) == 1:  # It has a wrapper of its own.
            place += f" for {kinds[0]}"

        if _uses_gpus(config, facts):
            serves = "vllm" in kinds and facts.vllm and config.rollout.engine in ("auto", "vllm")
            needs_compiler = serves or "sglang" in kinds or config.train.compile
            checks[f"GPUs{place}"] = partial(check_driver, facts)
            checks[f"C compiler{place}"] = partial(check_compiler, facts, required=needs_compiler)
            if on_slurm and facts.gpu_bytes:
                checks[f"GPU memory{place}"] = partial(check_gpu_memory, facts, config.compute.gpu_gb)
            if serves and facts.amd_gpus:
                checks[f"vLLM{place}"] = partial(check_amd_vllm, facts, sleeps=config.rollout.colocate)
            elif serves:
                checks[f"FlashInfer{place}"] = partial(check_flashinfer, facts)
            if "sglang" in kinds and not facts.amd_gpus:
                checks[f"nvcc{place}"] = partial(check_nvcc, facts)
        elif config.device == "cpu":
            checks[f"GPUs{place}"] = lambda: "not used, since device=cpu"
        elif facts.amd_gpus:
            checks[f"GPUs{place}"] = partial(_unused_amd_gpus, facts)
        else:
            checks[f"GPUs{place}"] = lambda: "none, so runs use the CPU"

        if "trainer" in kinds and on_slurm:
            checks[f"NCCL between nodes{place}"] = partial(check_network, facts, config.compute.nodes)
    return checks


def _unused_amd_gpus(facts: NodeFacts) -> str:
    """Say why a run would leave AMD's GPUs idle. It is no failure, since many laptops have a small one."""
    try:
        return check_driver(facts)
    except RunError as error:
        raise SlowerError(f"runs use the CPU. {error}") from error


def _uses_gpus(config: Config, facts: NodeFacts) -> bool:
    """Tell whether a run is meant for GPUs. With `device=auto`, a broken one must not pass for none."""
    if config.device != "auto":
        return config.device == "cuda"
    if config.compute.scheduler == "slurm":
        return config.compute.gpus_per_node > 0
    return bool(facts.gpus or facts.driver_error or (facts.amd_gpus and facts.torch_hip))
