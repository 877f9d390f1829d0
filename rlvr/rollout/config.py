"""The `rollout` and `eval` sections of the config."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlvr.data.config import Source
from rlvr.engines.config import EmbeddedConfig, PolicyServerConfig, PolicyVllmConfig, ReplicaConfig
from rlvr.engines.sglang_config import PolicySglangConfig, check_engine_settings
from rlvr.utils.settings import Section, Target

ENGINE_CONCURRENCY = 512
ENDPOINT_CONCURRENCY = 32
"""The defaults of `eval.concurrency`: for the run's own engine, and for `eval.url`."""


def _check_range(bounds: list[float]) -> list[float]:
    """Refuse anything but two ordered pass rates."""
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= 1:
        raise ValueError("give the lowest and the highest pass rate, from 0 to 1, such as [0.1, 0.9]")
    return bounds


PassRates = Annotated[list[float], AfterValidator(_check_range)]


class RolloutConfig(Section):
    """How training episodes are sampled."""

    prompts_per_step: int = Field(default=8, ge=1)
    """Tasks in each step."""
    group_size: int = Field(default=8, ge=1)
    """Episodes for each task."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The longest reply to one call."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Longer prompts are counted and left out. Left out, it is what the model's context leaves."""
    max_turns: int | None = Field(default=20, ge=1)
    """The most calls of the policy in one episode, by all its agents."""
    max_episode_tokens: int | None = Field(default=None, ge=1)
    """The most tokens sampled in one episode."""
    max_episode_seconds: float = Field(default=600, gt=0)
    """The time for an episode's agent and tools. Waiting for the policy does not count."""
    image_sources: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """The folders, and the starts of URLs, from which the gateway may read an image that an agent names."""
    temperature: float = Field(default=1.0, ge=0.01)
    """Used by the sampler and by the trainer's log-probabilities alike."""
    max_staleness: int = Field(default=0, ge=0)
    """How many updates old a token may be when it is trained on. Above 0, rollouts overlap updates."""
    partial_rollouts: bool = False
    """Train on the groups that finish first. The others go on after the update, within `max_staleness`."""
    max_logprob_gap: float | None = Field(default=None, gt=0)
    """A larger `logprob_gap` stops the run. Left out, it is what rounding and staleness can explain."""
    engine: Literal["auto", "embedded", "vllm", "sglang"] = "auto"
    """`auto` is vLLM when it is installed and there is a GPU, or when there are replicas; never SGLang."""
    colocate: bool = True
    """Run servers on the trainer's GPUs, in turns. Without that, only replicas roll out."""
    replicas: int = Field(default=0, ge=0)
    """More servers on GPUs of their own: on SLURM, each in a job that is queued separately."""
    replica: ReplicaConfig = ReplicaConfig()
    embedded: EmbeddedConfig = EmbeddedConfig()
    vllm: PolicyVllmConfig = PolicyVllmConfig()
    sglang: PolicySglangConfig = PolicySglangConfig()

    @model_validator(mode="before")
    @classmethod
    def _refuse_truncated_sampling(cls, values: object) -> object:
        """Explain why the usual top-k and top-p keys do not exist."""
        if not isinstance(values, dict):
            return values
        for key in ("min_p", "top_k", "top_p"):
            if key in values:
                raise ValueError(
                    f"{key} would make the sampler and the trainer disagree about every probability. "
                    "Remove it, and lower rollout.temperature if need be"
                )
        return values

    @model_validator(mode="after")
    def _check_partial_rollouts(self) -> Self:
        """Refuse partial rollouts that no group may outlast an update in."""
        if self.partial_rollouts and not self.max_staleness:
            raise ValueError(
                "partial_rollouts lets replies go on after an update, which makes their first tokens stale. "
                "Set rollout.max_staleness, to 3 say"
            )
        return self

    @model_validator(mode="after")
    def _check_engines(self) -> Self:
        """Refuse a run with no engine, or with two kinds."""
        if self.replicas and self.engine == "embedded":
            raise ValueError(
                "replicas are servers. Set rollout.engine to vllm or sglang, or rollout.replicas=0"
            )
        if not self.colocate and not self.replicas:
            raise ValueError(
                "colocate=false leaves nothing to roll out on. Set rollout.replicas to 1 or more"
            )
        check_engine_settings(self.engine, self.vllm, self.sglang, self.replica)
        return self

    @property
    def needs_servers(self) -> bool:
        """Whether the settings rule out the embedded engine."""
        return self.engine in ("vllm", "sglang") or self.replicas > 0

    @property
    def server(self) -> PolicyServerConfig:
        """The settings of the servers, if there are any."""
        return self.sglang if self.engine == "sglang" else self.vllm

    @property
    def replica_server(self) -> PolicyServerConfig:
        """The settings of a replica's server."""
        return self.replica.server(self.server)


class EvalSet(Section):
    """A named evaluation set. What it leaves out is as for the main one."""

    data: Source
    limit: int | None = Field(default=None, ge=0)
    samples: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_new_tokens: int | None = Field(default=None, ge=1)


class EvalConfig(Section):
    """Evaluation. It runs before the first step and after the last."""

    every: int = Field(default=0, ge=0)
    """Also evaluate after every so many steps."""
    limit: int | None = Field(default=None, ge=0)
    """Use only this many tasks of each set; 0 turns evaluation off."""
    samples: int = Field(default=1, ge=1)
    """Episodes for each task. With several, pass@k and the majority vote are reported too."""
    temperature: float | None = Field(default=None, ge=0)
    """Left out, greedy for one sample, and `rollout.temperature` for several."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that hold this much probability."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """Left out, `rollout.max_new_tokens`."""
    best_by: Target | None = None
    """A reward that picks the best of a task's samples. A judge here does not see the reference."""
    sets: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], EvalSet] = Field(default_factory=dict)
    """More sets by name, each `{data, limit, samples, temperature, top_p, max_new_tokens}`."""
    only: bool = False
    """Evaluate `model.name`, and train nothing. `rlvr eval` sets it."""
    split: Literal["eval", "train"] = "eval"
    """With `only`: `train` evaluates the training tasks."""
    keep: PassRates | None = None
    """With `only`: write the tasks whose pass rate is in this closed range to `kept.jsonl`."""
    url: str | None = Field(default=None, pattern="^https?://")
    """With `only`: an OpenAI-compatible endpoint that serves `model.name`, up to and including `/v1`."""
    key_variable: str = "RLVR_EVAL_API_KEY"
    """The environment variable that holds the key for `url`."""
    concurrency: int | None = Field(default=None, ge=1)
    """Episodes under way at a time, with `only` and in mining. Left out, 512, or 32 with `url`."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuse a key that the other keys leave without effect."""
        standalone_keys = {"split": self.split == "train", "keep": self.keep, "url": self.url}
        for key, is_set in standalone_keys.items():
            if is_set and not self.only:
                raise ValueError(
                    f"{key} is for an evaluation without training. Use `rlvr eval`, or leave it out"
                )

        most_samples = max(settings.samples or 0 for settings in [self, *self.sets.values()])
        if self.best_by and most_samples < 2:
            raise ValueError("best_by needs samples to choose from. Set eval.samples to 2 or more")
        return self

    @property
    def window(self) -> int:
        """The number of episodes under way at a time: `concurrency`, or its default."""
        if self.concurrency:
            return self.concurrency
        return ENDPOINT_CONCURRENCY if self.url else ENGINE_CONCURRENCY

    @property
    def longest_reply(self) -> int:
        """The highest `max_new_tokens` of any evaluation set, or 0 if none sets it."""
        return max(settings.max_new_tokens or 0 for settings in [self, *self.sets.values()])

    @property
    def sources(self) -> dict[str, Source]:
        """The data of each named set."""
        return {name: settings.data for name, settings in self.sets.items()}
