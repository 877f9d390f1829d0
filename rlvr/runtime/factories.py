"""Choose and make the engine, the judge and the trainer that a plan asks for. None is started."""

import importlib.util
from collections.abc import Callable, Sequence

from rlvr.cluster.children import Children, reaper_for
from rlvr.cluster.slurm import JobAttempt
from rlvr.engines.base import Engine
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm import GPU_SHARE, VllmServers
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.served import ServedJudge
from rlvr.rollout.config import RolloutConfig
from rlvr.runtime.plan import Plan
from rlvr.tracking.terminal import Terminal
from rlvr.tracking.timeline import Timeline
from rlvr.training.rank_trainer import RankTrainer
from rlvr.training.spec import TrainerSpec
from rlvr.training.trainer import ThreadTrainer, Trainer


def choose_hardware(plan: Plan) -> Hardware:
    """Choose the device and the compute type. A job that was given GPUs must use them."""
    config, compute = plan.config, plan.config.compute
    given_gpus = compute.scheduler == "slurm" and compute.gpus_per_node and config.device == "auto"
    return Hardware.choose("cuda" if given_gpus else config.device, config.precision)


def make_children(plan: Plan) -> Children:
    """Make the means to queue jobs."""
    config = plan.config
    reaper = reaper_for(
        config.compute, config.user.slurm, plan.directory.logs / "slurm", JobAttempt.current().job
    )
    return Children(reaper, plan.lease, config.rollout.vllm.hang_seconds + config.compute.disk_delay_seconds)


def make_engine(
    plan: Plan, hardware: Hardware, children: Children, max_length: int, reserved: float = 0.0
) -> Engine:
    """Make the embedded engine, or a pool of vLLM servers that leave a `reserved` share of each GPU free."""
    config, rollout = plan.config, plan.config.rollout
    unfit = hardware.device.type == "cuda" and config.train.lora.rank and hardware.dtype.itemsize == 4
    if rollout.needs_vllm and unfit:
        raise RunError(
            "vLLM's LoRA kernels cannot compute in fp32. Set precision=bf16 or rollout.engine=embedded."
        )
    if unfit or not _on_vllm(rollout, plan, hardware):
        return EmbeddedEngine(plan.model.folder, hardware, rollout.embedded)
    shared = plan.judge and not config.judge.replicas and _on_vllm(config.judge, plan, hardware)
    share = GPU_SHARE - reserved - (config.judge.gpu_share if shared else 0)
    if reserved and rollout.colocate and share <= 0 and "gpu_memory_utilization" not in rollout.vllm.args:
        raise RunError(
            f"The reward model takes {reserved:.0%} of a GPU, which leaves nothing for vLLM. "
            "Give it another device, or set rollout.colocate=false with replicas."
        )
    servers = VllmServers(plan.model.folder, hardware, plan.nodes(), max_length, share)
    colocated = servers.colocated(rollout.vllm) if rollout.colocate else []
    return Pool(colocated + _replicas(servers, rollout, plan, children))


def make_judge(plan: Plan, hardware: Hardware, children: Children) -> ServedJudge | None:
    """Make the judge, if the run serves one."""
    config, rollout = plan.config.judge, plan.config.rollout
    if not (model := plan.judge):
        return None

    def make(max_length: int) -> Engine:
        if not _on_vllm(config, plan, hardware):
            return EmbeddedEngine(model.folder, hardware, config.embedded)
        servers = VllmServers(
            model.folder, hardware, plan.nodes(), max_length, config.gpu_share, "The judge's vLLM", "judge"
        )
        members = _replicas(
            servers, config, plan, children, rollout.replicas * rollout.replica_vllm.tensor_parallel
        )
        return Pool(members or servers.colocated(config.vllm), frozen=True, patience=config.wait_minutes * 60)

    return ServedJudge(model, config, make)


def _on_vllm(section: RolloutConfig | JudgeConfig, plan: Plan, hardware: Hardware) -> bool:
    """Tell whether a section asks for vLLM, or leaves the choice to a machine that suits it."""
    installed = plan.config.compute.wrappers.vllm or importlib.util.find_spec("vllm")
    return section.needs_vllm or bool(
        section.engine == "auto" and installed and hardware.device.type == "cuda"
    )


def _replicas(
    servers: VllmServers, section: RolloutConfig | JudgeConfig, plan: Plan, children: Children, skip: int = 0
) -> list[PoolServer]:
    """Return a section's replicas: as jobs, or on this machine's GPUs after the trainer's and `skip` more."""
    if job := plan.replica_jobs.get(section.vllm.section):
        return servers.queued(section.replica_vllm, section.replicas, children, job)
    return servers.local(section.replica_vllm, section.replicas, skip) if section.replicas else []


def make_terminal(
    plan: Plan, hardware: Hardware, engines: Sequence[Engine], step: Callable[[], int]
) -> Terminal:
    """Make the terminal, and the timeline that it tells of each phase."""
    config, on_gpus = plan.config, hardware.device.type == "cuda"
    timeline = Timeline(plan.directory.own, config.compute.ranks, engines, step, on_gpus=on_gpus)
    return Terminal(step(), 0 if config.eval.only else config.train.steps, timeline.add)


def make_trainer(plan: Plan, hardware: Hardware) -> Trainer:
    """Make the trainer: a thread for the simplest runs, and otherwise a process for each rank."""
    config, compute = plan.config, plan.config.compute
    spec = TrainerSpec(
        plan.model.folder,
        config.train,
        config.algorithm,
        1.0 if config.supervised else config.rollout.temperature,
        config.seed,
        config.rollout.max_episode_tokens or config.rollout.max_new_tokens,
        plan.template.package,
        {role: files.folder for role, files in plan.critics.items()},
    )
    if (
        compute.scheduler == "slurm"
        or compute.ranks > 1
        or compute.wrappers.trainer
        or config.train.cpu_offload
    ):
        return RankTrainer(spec, hardware, plan.nodes())
    return ThreadTrainer(spec, hardware)
