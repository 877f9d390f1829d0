"""Choose and make the engine, judge, teacher and trainer that a plan asks for. None is started."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rlvr.cluster.children import Children, reaper_for
from rlvr.cluster.slurm import JobAttempt
from rlvr.engines.base import Engine
from rlvr.engines.config import TeacherConfig
from rlvr.engines.embedded import EmbeddedEngine
from rlvr.engines.kept_servers import KeptServers
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.servers import GPU_SHARE, Servers
from rlvr.engines.sglang import SglangServers
from rlvr.engines.vllm import VllmServers
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.served import ServedJudge
from rlvr.rollout.config import RolloutConfig
from rlvr.runtime.plan import Plan
from rlvr.runtime.served_teacher import ServedTeacher
from rlvr.tracking.terminal import Terminal
from rlvr.tracking.timeline import Timeline
from rlvr.training.rank_trainer import RankTrainer
from rlvr.training.spec import TrainerSpec
from rlvr.training.trainer import ThreadTrainer, Trainer
from rlvr.types import Role

SERVERS: dict[str, type[Servers]] = {"vllm": VllmServers, "sglang": SglangServers}


@dataclass(frozen=True)
class ServerJobs:
    """Where a stage finds the servers of the stage or the attempt before it, and leaves its own."""

    children: Children
    """Has the replicas that are SLURM jobs."""
    kept: KeptServers | None
    """Has the servers on the run's own nodes."""


def choose_hardware(plan: Plan) -> Hardware:
    """Choose the device and the compute type."""
    config = plan.config
    device = config.device

    # A job that was given GPUs must fail if it cannot use them, and not train on its CPUs in silence.
    if device == "auto" and config.compute.scheduler == "slurm" and config.compute.gpus_per_node:
        device = "cuda"
    return Hardware.choose(device, config.precision)


def make_children(plan: Plan) -> Children:
    """Make what submits the head job's replicas to SLURM. It does nothing until one is submitted."""
    config = plan.config
    head_job = JobAttempt.current().job
    reaper = reaper_for(config.compute, config.user.slurm, plan.directory.logs / "slurm", head_job)

    # A replica is as patient with the head as the head is with it, plus the time that a renewal travels.
    lease_seconds = config.rollout.server.hang_seconds + config.compute.disk_delay_seconds
    if config.requeue.enabled:
        lease_seconds = max(lease_seconds, config.requeue.keep_replicas_minutes * 60)
    return Children(reaper, plan.launch_folder or plan.directory.live, lease_seconds)


def make_engine(
    plan: Plan, hardware: Hardware, jobs: ServerJobs, max_length: int, reserved: float = 0.0
) -> Engine:
    """Make the policy's engine: the embedded one, or a pool of servers.

    Args:
        plan: The run.
        hardware: The device and the compute type.
        jobs: Has the servers that are there already, and submits the replicas that are SLURM jobs.
        max_length: The most tokens of a prompt and its reply together.
        reserved: The share of each GPU's memory that colocated servers leave to reward models.
    """
    config = plan.config
    rollout = config.rollout

    fp32_on_gpu = hardware.device.type == "cuda" and hardware.dtype == torch.float32
    vllm_cannot_run = fp32_on_gpu and config.train.lora.rank and rollout.engine != "sglang"
    if rollout.needs_servers and vllm_cannot_run:
        raise RunError(
            "vLLM's LoRA kernels cannot compute in fp32. Set precision=bf16 or rollout.engine=embedded."
        )
    if vllm_cannot_run or not _uses_servers(rollout, plan, hardware):
        return EmbeddedEngine(plan.model.folder, hardware, rollout.embedded, plan.model.vision)

    gpu_share = _policy_gpu_share(plan, hardware, reserved)
    servers = SERVERS[rollout.server.engine](
        plan.model.folder,
        hardware,
        plan.nodes(),
        max_length,
        gpu_share,
        returns_experts=config.replays_routers,
        kept=jobs.kept,
        vision=plan.model.vision,
    )
    colocated = servers.colocated(rollout.server) if rollout.colocate else []
    replicas = _replicas(servers, rollout, plan, jobs.children)
    return Pool(colocated + replicas)


def _policy_gpu_share(plan: Plan, hardware: Hardware, reserved: float) -> float:
    """Return the share of a GPU's memory that reward models and a colocated judge leave to the policy."""
    rollout = plan.config.rollout
    judge = plan.config.judge

    share = GPU_SHARE - reserved
    if plan.judge and not judge.replicas and _uses_servers(judge, plan, hardware):
        share -= judge.gpu_share

    set_by_user = rollout.server.share_flag in rollout.server.args
    if reserved and rollout.colocate and share <= 0 and not set_by_user:
        raise RunError(
            f"The reward model takes {reserved:.0%} of a GPU, which leaves nothing for "
            f"{rollout.server.title}. Give it another device, or "
            "set rollout.colocate=false with replicas."
        )
    return share


def make_judge(plan: Plan, hardware: Hardware, jobs: ServerJobs) -> ServedJudge | None:
    """Make the judge, if the run serves one."""
    model = plan.judge
    if not model:
        return None
    judge = plan.config.judge
    rollout = plan.config.rollout

    def make_judge_engine(max_length: int) -> Engine:
        if not _uses_servers(judge, plan, hardware):
            return EmbeddedEngine(model.folder, hardware, judge.embedded, model.vision)

        servers = SERVERS[judge.server.engine](
            model.folder,
            hardware,
            plan.nodes(),
            max_length,
            judge.gpu_share,
            name=f"The judge's {judge.server.title}",
            kind="judge",
            kept=jobs.kept,
            vision=model.vision,
        )
        policy_replica_gpus = rollout.replicas * rollout.replica_server.tensor_parallel
        replicas = _replicas(servers, judge, plan, jobs.children, skip_gpus=policy_replica_gpus)
        pool_servers = replicas or servers.colocated(judge.server)
        return Pool(pool_servers, frozen=True, patience=judge.wait_minutes * 60)

    return ServedJudge(model, judge, make_judge_engine)


def make_teacher(plan: Plan, hardware: Hardware, jobs: ServerJobs, max_length: int) -> ServedTeacher | None:
    """Make the teacher, if it has replicas. `max_length` is the most tokens that it has to score."""
    config = plan.config
    teacher = config.models.teacher
    if not plan.teacher or not teacher.replicas:
        return None

    others = [config.rollout, config.judge] if plan.judge else [config.rollout]
    gpus_of_others = sum(section.replicas * section.replica_server.tensor_parallel for section in others)
    length = max_length + 1  # vLLM samples a token after those that it scores.
    servers = VllmServers(
        plan.teacher.folder,
        hardware,
        plan.nodes(),
        length,
        name="The teacher's vLLM",
        kind="teacher",
        kept=jobs.kept,
        vision=plan.model.vision,  # It is given the policy's tokens for each image.
    )
    replicas = _replicas(servers, teacher, plan, jobs.children, skip_gpus=gpus_of_others)
    pool = Pool(replicas, frozen=True, patience=teacher.wait_minutes * 60)
    return ServedTeacher(plan.teacher.folder, teacher, pool)


def _uses_servers(section: RolloutConfig | JudgeConfig, plan: Plan, hardware: Hardware) -> bool:
    """Tell whether a section's model has servers. `engine=auto` takes vLLM on a GPU, if it is there."""
    if section.needs_servers:
        return True
    if section.engine != "auto" or hardware.device.type != "cuda":
        return False
    if plan.config.compute.wrappers.vllm:  # Its environment cannot be looked into, but is meant to have vLLM.
        return True
    return importlib.util.find_spec("vllm") is not None


def _replicas(
    servers: Servers,
    section: RolloutConfig | JudgeConfig | TeacherConfig,
    plan: Plan,
    children: Children,
    skip_gpus: int = 0,
) -> list[PoolServer]:
    """Make a section's replicas.

    Under SLURM they are jobs. Otherwise they are processes on this machine's GPUs, after those of the trainer
    and `skip_gpus` more.
    """
    job = plan.replica_jobs.get(section.server.section)
    if job:
        return servers.queued(section.replica_server, section.replicas, children, job)
    if section.replicas:
        return servers.local(section.replica_server, section.replicas, skip_gpus)
    return []


def make_terminal(
    plan: Plan, hardware: Hardware, engines: Sequence[Engine], step: Callable[[], int]
) -> Terminal:
    """Make the terminal, which shows a run's phases and adds each to the timeline.

    Args:
        plan: The run.
        hardware: Tells whether the timeline counts GPUs.
        engines: Those whose replicas the timeline counts.
        step: Returns the run's current step.
    """
    config = plan.config
    on_gpus = hardware.device.type == "cuda"
    timeline = Timeline(plan.directory.own, config.compute.ranks, engines, step, on_gpus=on_gpus)
    total_steps = 0 if config.eval.only else config.train.steps
    return Terminal(step(), total_steps, timeline.add)


def make_trainer(plan: Plan, hardware: Hardware) -> Trainer:
    """Make the trainer: a thread of the driver for the simplest runs, and else a process for each rank."""
    config = plan.config
    compute = config.compute

    # The trainer's log-probabilities must be of the distribution that the tokens were sampled from.
    temperature = 1.0 if config.supervised else config.rollout.temperature
    max_episode_tokens = config.rollout.max_episode_tokens or config.rollout.max_new_tokens
    critic_folders: dict[Role, Path] = {role: files.folder for role, files in plan.critics.items()}
    on_ranks = plan.teacher if not config.models.teacher.replicas else None
    spec = TrainerSpec(
        plan.model.folder,
        config.train,
        config.algorithm,
        temperature,
        config.seed,
        max_episode_tokens,
        plan.template.package,
        critic_folders,
        teacher=on_ranks.folder if on_ranks else None,
        vision=plan.model.vision,
    )

    needs_processes = (
        compute.scheduler == "slurm"
        or compute.ranks > 1
        or compute.wrappers.trainer
        or config.train.always_sharded
    )
    if needs_processes:
        return RankTrainer(spec, hardware, plan.nodes())
    return ThreadTrainer(spec, hardware)
