"""The whole config, and short messages for one that is wrong. Nothing here imports torch."""

import difflib
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.cluster.config import ComputeConfig, RequeueConfig, SweepConfig, UserConfig
from rlvr.config.stages import Stage
from rlvr.data.config import DataConfig
from rlvr.errors import RunError
from rlvr.models.config import ModelConfig
from rlvr.rewards.config import JudgeConfig, RewardConfig
from rlvr.rollout.config import EvalConfig, RolloutConfig
from rlvr.runs.config import CheckpointConfig, RunConfig
from rlvr.tracking.config import TrackingConfig
from rlvr.training.config import TrainConfig
from rlvr.utils.settings import Section, Target

S = TypeVar("S", bound=Section)


class Config(RewardConfig):
    """All the settings of a run."""

    model: ModelConfig
    data: DataConfig
    agent: Target | None = None
    """A function, as in docs/agents.md; other keys are its arguments. Left out, one call with the prompt."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    stages: list[Stage] = Field(default_factory=list)
    """Parts of the run, each `{steps, rollout, algorithm, data, mine}`; see docs/algorithms.md."""
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    run: RunConfig = RunConfig()
    compute: ComputeConfig = ComputeConfig()
    requeue: RequeueConfig = RequeueConfig()
    user: UserConfig = UserConfig()
    sweep: SweepConfig = SweepConfig()
    dry_run: bool = False
    """Print the jobs' scripts and each role's memory and disk, say whether it fits, and start nothing."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of tasks, the sampling and LoRA's initial weights."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one, and insists on it in a job that was given GPUs."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The compute type; `auto` is bf16 where the hardware is fast at it. Master weights are always fp32."""

    def served(self, *, judge: bool) -> list[RolloutConfig | JudgeConfig]:
        """Return the sections whose models the run serves."""
        return [self.rollout, self.judge] if judge else [self.rollout]

    @property
    def supervised(self) -> bool:
        """Whether nothing is sampled."""
        return self.algorithm.source != "rollouts"

    def of_stage(self, number: int) -> "Config":
        """Return the settings that hold in a stage, counted from 0."""
        values: dict[str, Any] = self.model_dump(exclude_unset=True) | {"stages": []}
        stage = self.stages[number]
        for name in ("rollout", "algorithm", "data"):
            values[name] = values.get(name, {}) | getattr(stage, name)
        for name in stage.algorithm.keys() & {"critic", "multiplier"}:
            if isinstance(own := stage.algorithm[name], dict):
                values["algorithm"][name] = getattr(self.algorithm, name).model_dump() | own
        try:
            return validate(values)
        except RunError as error:
            raise RunError(f"stages.{number}: {error}") from error

    @property
    def by_stage(self) -> "list[Config]":
        """The settings of each stage, or else of the whole run."""
        return [self.of_stage(number) for number in range(len(self.stages))] or [self]

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        """Refuse a method that cannot work with the rest."""
        algorithm, rollout = self.algorithm, self.rollout
        if self.stages and any(stage.algorithm.source != algorithm.source for stage in self.by_stage):
            raise ValueError("a stage cannot change algorithm.source. Start one run from the other's final/")
        if self.supervised and (self.eval.only or self.stages):
            raise ValueError(
                "a supervised template has no rewards, so no `rlvr eval` or stages. Use an RL one"
            )
        if not self.supervised and not self.reward:
            raise ValueError("reward is missing. Set it in config.yaml or on the command line")
        if algorithm.form == "labels" and self.train.batch_size < 2 * self.train.mini_batches:
            raise ValueError("KTO's baseline needs two answers in each mini-batch. Raise train.batch_size")
        if self.supervised or self.eval.only or self.stages:
            return self
        if algorithm.cost_limit is not None and not self.cost:
            raise ValueError(
                "algorithm.cost_limit has nothing to limit. Set cost, which is written like reward"
            )
        if rollout.group_size < 2 and algorithm.compares:
            raise ValueError(
                f"{algorithm.compares} compares the episodes of a group, and rollout.group_size=1 has "
                "nothing to compare. Use 2 or more, or algorithm=remax or reinforce_pp"
            )
        if algorithm.overlong_tokens >= rollout.max_new_tokens:
            raise ValueError(
                "algorithm.overlong_tokens would punish every reply. Set it below rollout.max_new_tokens"
            )
        if self.train.mini_batches > rollout.prompts_per_step:
            raise ValueError(
                "train.mini_batches is more than rollout.prompts_per_step, and groups stay whole. Lower it"
            )
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuse settings that contradict each other."""
        if self.rollout.max_staleness and self.algorithm.mismatch == "none":
            raise ValueError(
                "rollout.max_staleness needs the loss to correct for the older policy. "
                "Set algorithm.mismatch to truncate or mask"
            )
        if self.rollout.colocate and self.compute.ranks_per_node % self.rollout.vllm.tensor_parallel:
            raise ValueError(
                "rollout.vllm.args.tensor_parallel_size does not divide compute.gpus_per_node. Change either"
            )
        if not self.judge.replicas and self.compute.ranks_per_node % self.judge.vllm.tensor_parallel:
            raise ValueError(
                "judge.vllm.args.tensor_parallel_size does not divide compute.gpus_per_node. Change either"
            )
        if self.compute.scheduler == "slurm" and not self.compute.gpus_per_node and self.device == "cuda":
            raise ValueError("device=cuda, but compute.gpus_per_node=0 asks for no GPU. Change either")
        return self


def validate(values: dict[str, Any], section: type[S] = Config) -> S:
    """Check a composed config, with one line for each mistake."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise RunError("\n".join(_explain(problem, section) for problem in error.errors())) from error


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Return the pydantic field of every dotted key."""
    keys = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys |= config_keys(field.annotation, f"{prefix}{name}.")
        else:
            keys[f"{prefix}{name}"] = field
    return keys


def _explain(problem: ErrorDetails, section: type[Section]) -> str:
    """Put one of pydantic's findings in the user's terms."""
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        known = list(config_keys(section))
        namesakes = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
        close = difflib.get_close_matches(key, namesakes or known, 1, cutoff=0 if namesakes else 0.7)
        return f"{key} is not a config key. " + (
            f"Did you mean {close[0]}?" if close else "--help lists them."
        )
    if problem["type"] == "missing":
        return f"{key} is missing. Set it in config.yaml or on the command line."
    if problem["type"] == "value_error":
        return f"{key}: " * bool(key) + problem["msg"].removeprefix("Value error, ") + "."
    if problem["type"] == "model_type":
        return f"{key} is a section, not a value. Set the keys under it; --help lists them."
    return f"{key}={value!r}: {problem['msg'].replace('Input', 'it')}."
