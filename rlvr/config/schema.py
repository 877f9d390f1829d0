"""The root of the config, the checks that span its sections, and short messages for a config that is wrong.

Nothing here imports torch, so a mistake is reported at once, even on a login node.
"""

import difflib
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.cluster.config import ComputeConfig, RequeueConfig, SweepConfig, UserConfig
from rlvr.config.stages import Stage
from rlvr.data.config import DataConfig
from rlvr.engines.config import ModelsConfig, TeacherConfig, flag_against_routed_experts
from rlvr.errors import RunError
from rlvr.models.config import ModelConfig
from rlvr.rewards.config import JudgeConfig, RewardConfig
from rlvr.rollout.config import EvalConfig, RolloutConfig
from rlvr.runs.config import CheckpointConfig, RunConfig
from rlvr.tracking.config import TrackingConfig
from rlvr.training.config import TrainConfig
from rlvr.utils.settings import Section, Target

S = TypeVar("S", bound=Section)

MIN_KEY_SIMILARITY = 0.7
"""How close, by difflib's ratio, a known key must be to a mistyped one in order to be suggested."""


class Config(RewardConfig):
    """All the settings of a run."""

    model: ModelConfig
    models: ModelsConfig = ModelsConfig()
    data: DataConfig
    agent: Target | None = None
    """A function or `command`, with its arguments (docs/agents.md). Left out, one call with the prompt."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    loop: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `train` in the template's `loop.py`: the settings of your own method."""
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

    def served(self, *, judge: bool) -> list[RolloutConfig | JudgeConfig | TeacherConfig]:
        """Return the sections whose models the run serves: the policy's, and any judge's and teacher's."""
        sections: list[RolloutConfig | JudgeConfig | TeacherConfig] = [self.rollout]
        if judge:
            sections.append(self.judge)
        if self.models.teacher.replicas and not self.eval.only:
            sections.append(self.models.teacher)
        return sections

    def uses_sglang(self, *, judge: bool) -> bool:
        """Tell whether the run starts SGLang, given whether it serves a judge."""
        return any(section.server.engine == "sglang" for section in self.served(judge=judge))

    @property
    def keep_last(self) -> int:
        """How many of the newest checkpoints are kept. Without a person, a run needs one to fall back on."""
        return max(self.checkpoint.keep_last, 2 if self.requeue.enabled else 1)

    @property
    def supervised(self) -> bool:
        """Whether the run learns from stored answers, as SFT and DPO do, and rolls nothing out."""
        return self.algorithm.source != "rollouts"

    @property
    def replays_routers(self) -> bool:
        """Whether the run records and replays experts. An evaluation of such a run's config does not."""
        return self.train.router_replay and not self.eval.only

    def of_stage(self, number: int) -> "Config":
        """Return the config that holds in a stage, counted from 0. It has no stages of its own."""
        stage = self.stages[number]
        values: dict[str, Any] = self.model_dump(exclude_unset=True)
        values["stages"] = []
        for name in ("rollout", "algorithm", "data"):
            values[name] = values.get(name, {}) | getattr(stage, name)

        # These two are sections, so a stage changes single keys in them. Other mappings are replaced whole.
        for name in ("critic", "multiplier"):
            changes = stage.algorithm.get(name)
            if isinstance(changes, dict):
                values["algorithm"][name] = getattr(self.algorithm, name).model_dump() | changes

        try:
            return validate(values)
        except RunError as error:
            raise RunError(f"stages.{number}: {error}") from error

    @property
    def by_stage(self) -> "list[Config]":
        """The config of each stage. A run without stages counts as one stage."""
        if not self.stages:
            return [self]
        return [self.of_stage(number) for number in range(len(self.stages))]

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        """Refuse an algorithm that cannot work with the rest of the config."""
        algorithm = self.algorithm
        if self.stages and any(stage.algorithm.source != algorithm.source for stage in self.by_stage):
            raise ValueError("a stage cannot change algorithm.source. Start one run from the other's final/")
        if self.supervised and (self.eval.only or self.stages):
            raise ValueError(
                "a supervised template has no rewards, so no `rlvr eval` or stages. Use an RL one"
            )
        if not self.supervised and not self.reward and (algorithm.uses_rewards or self.eval.only):
            raise ValueError("reward is missing. Set it in config.yaml or on the command line")
        if self.supervised and self.models.teacher.replicas:
            raise ValueError("supervised training starts no servers. Set models.teacher.replicas=0")
        if algorithm.form == "labels" and self.train.batch_size < 2 * self.train.mini_batches:
            raise ValueError("KTO's baseline needs two answers in each mini-batch. Raise train.batch_size")

        # With stages, what counts is each stage's own config, which `by_stage` has validated above.
        if not self.supervised and not self.eval.only and not self.stages:
            self._check_rl_training()
        return self

    def _check_rl_training(self) -> None:
        """Refuse an RL algorithm that cannot learn from the rollouts that the config asks for."""
        algorithm = self.algorithm
        rollout = self.rollout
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

    @model_validator(mode="after")
    def _check_router_replay(self) -> Self:
        """Refuse router replay where no engine would say which experts it sampled with."""
        if not self.replays_routers:
            return self
        if self.supervised:
            raise ValueError("train.router_replay has nothing to replay in supervised training. Unset it")
        if self.rollout.engine == "sglang":
            raise ValueError(
                "train.router_replay gets no experts from SGLang. Set rollout.engine=vllm, or unset it"
            )
        for flags in (self.rollout.vllm.args, self.rollout.replica.args):
            flag = flag_against_routed_experts(flags)
            if flag:
                raise ValueError(
                    f"train.router_replay needs vLLM to return its experts, which it cannot with "
                    f"{flag}={flags[flag]}. Remove either"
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

        if self.rollout.vllm.fp8 and self.algorithm.mismatch == "none" and not self.supervised:
            raise ValueError(
                "rollout.vllm.fp8 samples from another distribution than the trainer's, which the loss must "
                "correct for. Set algorithm.mismatch to truncate or mask"
            )
        if self.rollout.vllm.fp8 and self.precision == "fp32":
            raise ValueError("vLLM's FP8 kernels take no fp32. Set precision=bf16, or rollout.vllm.fp8=false")

        # Colocated servers share a node's GPUs out among themselves, with none left over.
        gpus = self.compute.ranks_per_node
        if self.rollout.colocate and gpus % self.rollout.server.tensor_parallel != 0:
            raise ValueError(
                f"{self.rollout.server.tensor_parallel_key} does not divide compute.gpus_per_node. "
                "Change either"
            )
        if not self.judge.replicas and gpus % self.judge.server.tensor_parallel != 0:
            raise ValueError(
                f"{self.judge.server.tensor_parallel_key} does not divide compute.gpus_per_node. "
                "Change either"
            )

        if self.compute.scheduler == "slurm" and not self.compute.gpus_per_node and self.device == "cuda":
            raise ValueError("device=cuda, but compute.gpus_per_node=0 asks for no GPU. Change either")
        return self


def validate(values: dict[str, Any], section: type[S] = Config) -> S:
    """Turn composed values into a config, or raise a `RunError` with one line for each mistake."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        lines = [_explain(problem, section) for problem in error.errors()]
        raise RunError("\n".join(lines)) from error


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
    key = ".".join(map(str, problem["loc"]))
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(key, value, section)
    if problem["type"] == "missing":
        return f"{key} is missing. Set it in config.yaml or on the command line."
    if problem["type"] == "value_error":
        reason = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {reason}." if key else f"{reason}."  # A check of the whole config has no key.
    if problem["type"] == "model_type":
        return f"{key} is a section, not a value. Set the keys under it; --help lists them."
    reason = problem["msg"].replace("Input", "it")
    return f"{key}={value!r}: {reason}."


def _explain_unknown_key(key: str, value: Any, section: type[Section]) -> str:
    """Say that a key does not exist, and suggest the one that was probably meant."""
    # For `trian.lr=1`, pydantic names only the unknown section. The rest of the key is inside the value.
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key += f".{name}"

    # The right name in the wrong section is the best guess, however different the sections look.
    known = list(config_keys(section))
    same_name = [other for other in known if _last_part(other) == _last_part(key)]
    if same_name:
        suggestions = difflib.get_close_matches(key, same_name, n=1, cutoff=0)
    else:
        suggestions = difflib.get_close_matches(key, known, n=1, cutoff=MIN_KEY_SIMILARITY)

    if suggestions:
        return f"{key} is not a config key. Did you mean {suggestions[0]}?"
    return f"{key} is not a config key. --help lists them."


def _last_part(key: str) -> str:
    """Return a dotted key without its sections."""
    return key.rpartition(".")[2]
