"""What a run does, as far as its memory goes: its models, where they run, and how long its episodes are."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rlvr.config.schema import Config
from rlvr.launch.estimate.update import BF16, FP32, Training
from rlvr.launch.layouts import POLICY, Layouts
from rlvr.models.fetch import ModelFiles
from rlvr.models.shape import KNOWN_FAMILIES, Shape
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.reward_model import RewardModel
from rlvr.rollout.config import RolloutConfig
from rlvr.types import Role

EXPERT_IMBALANCE = 2.0
"""A guess: the busiest expert rank is taken to get so many times its even share of the tokens."""


@dataclass(frozen=True)
class Model:
    """What the estimate needs of a model's files."""

    shape: Shape
    context: int | None
    """The longest sequence that it takes, if its config says."""
    quantization: dict[str, Any]
    """Its `quantization_config`, which is empty if it is not quantized."""
    is_checkpoint: bool
    """Whether its weights are in a run's checkpoint, which engines cannot read as it is."""

    @classmethod
    def read(cls, files: ModelFiles) -> "Model":
        """Read a model's config.json."""
        quantization = files.settings("config.json").get("quantization_config") or {}
        return cls(Shape.read(files), files.context, quantization, files.checkpoint is not None)

    @property
    def understood(self) -> bool:
        """Whether its size is known well enough to refuse a launch for it."""
        family = self.shape.family or "llama"
        is_tested = family in KNOWN_FAMILIES or self.shape.tower is not None  # as every vision family is
        return is_tested and not self.quantization


@dataclass(frozen=True)
class Workload:
    """A run, or one of its stages."""

    config: Config
    policy: Model | None
    """None in the evaluation of an endpoint."""
    judge: Model | None = None
    """The judge, if the run serves one."""
    critics: dict[Role, Model] = field(default_factory=dict)
    """The models that learn beside the policy, if they start from another model than it."""
    reward_models: list[RewardModel] = field(default_factory=list)
    on_gpus: bool = True
    teacher: Model | None = None

    def stages(self) -> Iterator[tuple["Workload", int]]:
        """Yield each stage that the run reaches, with its steps. An evaluation has the limits of the last."""
        config = self.config
        if config.eval.only:
            yield replace(self, config=config.by_stage[-1]), 0
            return

        left = config.train.steps
        for number, stage in enumerate(config.by_stage):
            is_last = number >= len(config.stages) - 1
            steps = left if is_last else min(left, config.stages[number].steps)
            left -= steps
            if steps:
                yield replace(self, config=stage), steps

    @property
    def understood(self) -> bool:
        """Whether the sizes of all its models are known well enough to refuse a launch for them."""
        models = [self.policy, self.judge, self.teacher, *self.critics.values()]
        return all(model.understood for model in models if model)

    @property
    def dtype_bytes(self) -> int:
        """The size of a number in the compute type. `auto` is bf16 on every GPU since the A100."""
        return FP32 if self.config.precision == "fp32" else BF16

    @property
    def training(self) -> Training | None:
        """The trainer, unless this is an evaluation."""
        config = self.config
        if config.eval.only or not self.policy:
            return None
        shapes: dict[Role, Shape] = {role: model.shape for role, model in self.critics.items()}
        shapes["policy"] = self.policy.shape
        on_ranks = self.teacher.shape if self.teacher and not config.models.teacher.replicas else None
        ranks = config.compute.ranks
        return Training(
            shapes, config.train, config.algorithm, ranks, self.dtype_bytes, on_ranks, EXPERT_IMBALANCE
        )

    @property
    def layouts(self) -> Layouts:
        """The layouts that its ranks and their models allow."""
        config = self.config
        held: dict[str, Model | None] = {POLICY: self.policy}
        held |= {str(role): model for role, model in self.critics.items()}
        if not config.models.teacher.replicas:
            held["teacher"] = self.teacher
        shapes = {name: model.shape for name, model in held.items() if model}
        return Layouts(config.train, config.compute.ranks, shapes)

    @property
    def samples(self) -> bool:
        """Whether the run has an engine for the policy."""
        return self.policy is not None and not self.config.supervised

    def on_servers(self, section: RolloutConfig | JudgeConfig) -> bool:
        """Tell whether a section's model has servers. A cluster's job is taken to have vLLM installed."""
        config = self.config
        if section.needs_servers:
            return True
        if section.engine == "embedded":
            return False

        # The engine is `auto`.
        if section is config.rollout and config.train.lora.rank and config.precision == "fp32":
            return False  # vLLM has no LoRA in fp32.
        compute = config.compute
        installed = compute.scheduler == "slurm" or compute.wrappers.vllm or importlib.util.find_spec("vllm")
        return self.on_gpus and bool(installed)

    @property
    def colocated_policy(self) -> bool:
        """Whether the policy has servers on the trainer's GPUs."""
        return self.samples and self.config.rollout.colocate and self.on_servers(self.config.rollout)

    @property
    def colocated_judge(self) -> bool:
        """Whether the judge has servers on the trainer's GPUs."""
        return (
            self.judge is not None and not self.config.judge.replicas and self.on_servers(self.config.judge)
        )

    @property
    def colocated(self) -> bool:
        """Whether any server is colocated, so that the trainer is offloaded to the host for a rollout."""
        return self.colocated_policy or self.colocated_judge

    @property
    def sends_differences(self) -> bool:
        """Whether replicas read the trained weights as differences between versions."""
        rollout = self.config.rollout
        if not rollout.replicas or not self.training or self.config.train.lora.rank:
            return False
        return not self.writes_full_versions

    @property
    def writes_full_versions(self) -> bool:
        """Whether the servers' flags send every version of the weights through the disk."""
        rollout = self.config.rollout
        servers = []
        if rollout.colocate:
            servers.append(rollout.server)
        if rollout.replicas:
            servers.append(rollout.replica_server)
        lora = bool(self.config.train.lora.rank)
        return any(server.why_full_versions(lora=lora) for server in servers)

    @property
    def trains_in_the_driver(self) -> bool:
        """Whether the trainer is a thread. Otherwise each rank is a process."""
        compute = self.config.compute
        if compute.scheduler == "slurm" or compute.wrappers.trainer:
            return False
        return compute.ranks == 1 and not self.config.train.always_sharded

    @property
    def trained_tokens(self) -> int:
        """The longest sequence that the trainer may get, as far as the config limits it."""
        config = self.config
        if config.supervised:
            return self._within_context(config.train.max_tokens or 0)
        return self._within_context((config.rollout.max_prompt_tokens or 0) + config.rollout.max_new_tokens)

    @property
    def sure_tokens(self) -> int:
        """The length that a trained sequence is sure to reach.

        Sooner or later a model samples as much as it may. Prompts and examples may all be short.
        """
        rollout = self.config.rollout
        if self.config.supervised:
            return 0
        sure = rollout.max_new_tokens
        if rollout.max_episode_tokens and rollout.max_episode_tokens > rollout.max_new_tokens:
            sure = 2 * rollout.max_episode_tokens  # A conversation, whose tools are taken to say as much.
        return min(sure, self.trained_tokens)

    @property
    def has_turns(self) -> bool:
        """Whether an episode has several calls, as far as the config tells."""
        sampled, _ = self.episode_tokens()
        return sampled > self.config.rollout.max_new_tokens

    @property
    def served_tokens(self) -> int:
        """The longest sequence of the policy's engine. vLLM does not start without room for one."""
        rollout = self.config.rollout
        context = self.policy.context if self.policy else None
        prompt = rollout.max_prompt_tokens or context or 0
        return self._within_context(prompt + max(rollout.max_new_tokens, self.config.eval.longest_reply))

    def episode_tokens(self, max_new_tokens: int | None = None) -> tuple[int, int]:
        """Return the sampled and the other tokens of an episode in which every reply reaches its limit.

        The config does not say how many calls an agent makes. It is taken to make one, unless a limit on
        turns or on an episode's tokens is set.
        """
        rollout = self.config.rollout
        reply = max_new_tokens or rollout.max_new_tokens
        length = self._within_context((rollout.max_prompt_tokens or 0) + reply)

        limits = []
        if rollout.max_episode_tokens:
            limits.append(rollout.max_episode_tokens)
        if rollout.max_turns and "max_turns" in rollout.model_fields_set:
            limits.append(rollout.max_turns * reply)

        sampled = self._within_context(min(limits, default=reply))
        if rollout.max_prompt_tokens:
            sampled = min(sampled, length)
        return sampled, max(0, length - sampled)

    @property
    def episodes_per_step(self) -> int:
        """The most episodes in one step. Dynamic sampling may take several rollouts."""
        config = self.config
        return config.rollout.prompts_per_step * config.rollout.group_size * config.algorithm.sampling_rounds

    def _within_context(self, tokens: int) -> int:
        """Cut a length to the policy's context."""
        context = self.policy.context if self.policy else None
        return min(tokens, context or tokens)
