"""Choose and make the engine and the trainer that a plan asks for. Neither is started."""

import importlib.util

from rlvr.cluster.children import Children, reaper_for
from rlvr.cluster.slurm import Life
from rlvr.engines.base import Engine
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.pool import Pool
from rlvr.engines.vllm import VllmServers
from rlvr.errors import RunError
from rlvr.plan import Plan
from rlvr.training.hardware import Hardware
from rlvr.training.policy import TrainerSpec
from rlvr.training.rank_trainer import RankTrainer
from rlvr.training.trainer import ThreadTrainer, Trainer


def choose_hardware(plan: Plan) -> Hardware:
    """Choose the device and the compute type. A job that was given GPUs must use them."""
    config, compute = plan.config, plan.config.compute
    given_gpus = compute.scheduler == "slurm" and compute.gpus_per_node and config.device == "auto"
    return Hardware.choose("cuda" if given_gpus else config.device, config.precision)


def make_children(plan: Plan) -> Children:
    """Make the means to queue jobs."""
    config = plan.config
    reaper = reaper_for(config.compute, config.user.slurm, plan.directory.logs / "slurm", Life.current().job)
    return Children(reaper, plan.lease, config.rollout.vllm.hang_seconds + config.compute.disk_delay_seconds)


def make_engine(plan: Plan, hardware: Hardware, children: Children, max_length: int) -> Engine:
    """Make the embedded engine, or a pool of vLLM servers."""
    config, rollout = plan.config, plan.config.rollout
    installed = config.compute.wrappers.vllm or importlib.util.find_spec("vllm")
    on_gpu = hardware.device.type == "cuda"
    unfit = on_gpu and config.train.lora.rank and hardware.dtype.itemsize == 4
    if rollout.needs_vllm and unfit:
        raise RunError(
            "vLLM's LoRA kernels cannot compute in fp32. Set precision=bf16 or rollout.engine=embedded."
        )
    if not rollout.needs_vllm and not (rollout.engine == "auto" and installed and on_gpu and not unfit):
        return EmbeddedEngine(plan.model.folder, hardware, rollout.embedded)
    servers = VllmServers(plan.model.folder, hardware, plan.nodes(), max_length)
    members = servers.colocated(rollout.vllm) if rollout.colocate else []
    if plan.replica:
        members += servers.queued(rollout.replica_vllm, rollout.replicas, children, plan.replica)
    elif rollout.replicas:
        members += servers.local(rollout.replica_vllm, rollout.replicas)
    return Pool(members)


def make_trainer(plan: Plan, hardware: Hardware) -> Trainer:
    """Make the trainer: a thread for the simplest runs, and otherwise a process for each rank."""
    config, compute = plan.config, plan.config.compute
    spec = TrainerSpec(
        plan.model.folder, config.train, config.algorithm, config.rollout.temperature, config.seed
    )
    if (
        compute.scheduler == "slurm"
        or compute.ranks > 1
        or compute.wrappers.trainer
        or config.train.cpu_offload
    ):
        return RankTrainer(spec, hardware, plan.nodes())
    return ThreadTrainer(spec, hardware)
