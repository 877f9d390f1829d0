"""The `rollout` and `eval` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlvr.data.config import Source
from rlvr.engines.config import EmbeddedConfig, ReplicaConfig, VllmConfig
from rlvr.settings import Section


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
    temperature: float = Field(default=1.0, ge=0.01)
    """Used by the sampler and by the trainer's log-probabilities alike."""
    max_staleness: int = Field(default=0, ge=0)
    """How many updates old a token may be when it is trained on. Above 0, rollouts overlap updates."""
    engine: Literal["auto", "embedded", "vllm"] = "auto"
    """`auto` is vLLM when it is installed and there is a GPU, or when there are replicas."""
    colocate: bool = True
    """Run vLLM on the trainer's GPUs, in turns. Without that, only replicas roll out."""
    replicas: int = Field(default=0, ge=0)
    """More vLLM servers on GPUs of their own: on SLURM, each in a job that is queued separately."""
    replica: ReplicaConfig = ReplicaConfig()
    embedded: EmbeddedConfig = EmbeddedConfig()
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="before")
    @classmethod
    def _refuse_cut_distributions(cls, values: object) -> object:
        """Explain why the usual top-k and top-p keys do not exist."""
        if isinstance(values, dict) and (cuts := sorted({"top_k", "top_p", "min_p"} & values.keys())):
            raise ValueError(
                f"{cuts[0]} would make the sampler and the trainer disagree about every probability. "
                "Remove it, and lower rollout.temperature if need be"
            )
        return values

    @model_validator(mode="after")
    def _check_engines(self) -> Self:
        """Refuse a run with no engine, or with two kinds."""
        if self.replicas and self.engine == "embedded":
            raise ValueError("replicas are vLLM servers. Set rollout.engine=vllm, or rollout.replicas=0")
        if not self.colocate and not self.replicas:
            raise ValueError(
                "colocate=false leaves nothing to roll out on. Set rollout.replicas to 1 or more"
            )
        return self

    @property
    def needs_vllm(self) -> bool:
        """Whether no other engine will do."""
        return self.engine == "vllm" or self.replicas > 0

    @property
    def replica_vllm(self) -> VllmConfig:
        """The settings of a replica's server."""
        return self.replica.server(self.vllm)


class EvalSet(Section):
    """A named evaluation set. What it leaves out is as for the main one."""

    data: Source
    limit: int | None = Field(default=None, ge=0)
    samples: int = Field(default=1, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    max_new_tokens: int | None = Field(default=None, ge=1)


class EvalConfig(Section):
    """Evaluation. It runs before the first step and after the last."""

    every: int = Field(default=0, ge=0)
    """Also evaluate after every so many steps."""
    limit: int | None = Field(default=None, ge=0)
    """Use only this many tasks of each set; 0 turns evaluation off."""
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy."""
    sets: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], EvalSet] = Field(default_factory=dict)
    """More sets by name, each `{data, limit, samples, temperature, top_p, max_new_tokens}`."""

    @property
    def sources(self) -> dict[str, Source]:
        """The data of each named set."""
        return {name: settings.data for name, settings in self.sets.items()}
