"""The config's `grading`, `judge` and `sandbox` sections, and its `reward` and `cost` keys."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlvr.engines.config import EmbeddedConfig, ReplicaConfig, ServerConfig, VllmConfig
from rlvr.engines.sglang_config import SglangConfig, check_engine_settings
from rlvr.utils.settings import Section, Target

JUDGE_KEYS = {"model.name": "judge.model", "rollout.": "judge."}
"""The judge runs on the policy's code. In its errors, these keys of the judge replace the policy's."""


class GradingConfig(Section):
    """How rewards are called."""

    retries: int = Field(default=2, ge=0)
    """How often a reward that raises is called again, before its episode is left out."""
    timeout_seconds: float = Field(default=300, gt=0)
    """The time for one call of a reward function of yours."""
    max_failure_share: float = Field(default=0.5, ge=0, le=1)
    """The run saves and stops if more than this share of a rollout's episodes fail."""
    isolate: bool | None = None
    """Run your plain functions in worker processes, not a thread. Left out: if they use math-verify."""
    workers: int | None = Field(default=None, ge=1)
    """Worker processes, and sandboxes, at a time. Left out, one for each core, up to 16."""


class JudgeVllmConfig(VllmConfig):
    """The judge's vLLM servers."""

    section: ClassVar[str] = "judge"
    without_servers: ClassVar[str] = "judge.engine=embedded"


class JudgeSglangConfig(SglangConfig):
    """The judge's SGLang servers."""

    section: ClassVar[str] = "judge"
    without_servers: ClassVar[str] = "judge.engine=embedded"


class JudgeConfig(Section):
    """The model behind the `judge` reward."""

    model: str | None = None
    """A hub name or a folder; with `judge.url`, the name that the server knows."""
    revision: str | None = None
    """A hub branch or commit. Left out, a run keeps the commit that it started with."""
    url: str | None = Field(default=None, pattern="^https?://[^@]+$")
    """An OpenAI-compatible base URL, such as `http://host:8000/v1`. Left out, the run serves the model."""
    key_variable: str = "JUDGE_API_KEY"
    """The environment variable that holds the key for `judge.url`. No other is read."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request to `judge.url`, such as `{reasoning_effort: none}`."""
    engine: Literal["auto", "embedded", "vllm", "sglang"] = "auto"
    """`auto` is vLLM when it is installed and there is a GPU, or when there are replicas; never SGLang."""
    replicas: int = Field(default=0, ge=0)
    """Servers on GPUs of their own. With 0, the judge shares the trainer's, and sleeps in updates."""
    gpu_share: float = Field(default=0.45, gt=0, lt=0.8)
    """The share of a GPU's memory for a judge on the trainer's GPUs. It comes out of the policy's 0.8."""
    wait_minutes: float = Field(default=240, gt=0)
    """How long grading waits while no server is up. Then the run saves and stops."""
    max_prompt_tokens: int = Field(default=8192, ge=256)
    """The longest prompt for a judge that the run serves. A reply that takes it over this earns 0."""
    max_new_tokens: int = Field(default=256, ge=1)
    """The longest explanation, with any reasoning."""
    concurrency: int = Field(default=64, ge=1)
    """How many prompts the judge is given at a time."""
    timeout_seconds: float = Field(default=120, gt=0)
    """The time for one request to `judge.url`."""
    retries: int = Field(default=5, ge=0)
    """How often a request to `judge.url` is repeated, with back-off, after a timeout, a 429 or a 5xx."""
    replica: ReplicaConfig = ReplicaConfig()
    embedded: EmbeddedConfig = EmbeddedConfig()
    vllm: JudgeVllmConfig = JudgeVllmConfig()
    sglang: JudgeSglangConfig = JudgeSglangConfig()

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        """Refuse replicas for a judge that is behind a URL or embedded, and another engine's settings."""
        if self.replicas and (self.url or self.engine == "embedded"):
            raise ValueError("replicas are servers. Set judge.replicas=0, or drop judge.url and engine")
        check_engine_settings(self.engine, self.vllm, self.sglang, self.replica)
        return self

    @model_validator(mode="after")
    def _check_extra_body(self) -> Self:
        """Refuse fields that no request would carry."""
        if self.extra_body and not self.url:
            raise ValueError("extra_body is sent only to a URL. Set judge.url, or drop judge.extra_body")
        return self

    @property
    def needs_servers(self) -> bool:
        """Whether the run must start servers for the judge."""
        return not self.url and (self.engine in ("vllm", "sglang") or self.replicas > 0)

    @property
    def server(self) -> ServerConfig:
        """The settings of the servers, if there are any."""
        return self.sglang if self.engine == "sglang" else self.vllm

    @property
    def replica_server(self) -> ServerConfig:
        """The settings of a replica's server."""
        return self.replica.server(self.server)


class SandboxConfig(Section):
    """Where the `code` reward and workspaces run programs."""

    kind: Literal["auto", "bubblewrap", "apptainer", "unsafe"] = "auto"
    """`auto` takes the first sandbox that works. `unsafe` is none: programs can do all that you can."""
    seconds: int = Field(default=6, ge=1)
    """CPU time for one test. A program that waits gets twice as long on the clock, and a second more."""
    memory_mb: int = Field(default=1024, ge=64)
    """Address space for each process."""
    processes: int = Field(default=16, ge=2)
    """Processes and threads for one test or command."""
    output_mb: int = Field(default=32, ge=1)
    """The most that one test or command may print, and write to /tmp."""
    workspace_mb: int = Field(default=256, ge=1)
    """How much a workspace may grow on the disk."""
    binds: list[str] = Field(default_factory=list)
    """More folders to show, read-only, if Python needs them: `[/cvmfs]` on some clusters."""


class RewardConfig(Section):
    """All the settings that grading needs."""

    reward: Target | None = None
    """A built-in reward's name, or a function of the task and the episode. Other keys are its arguments."""
    cost: Target | None = None
    """Like `reward`. It is logged as `reward/cost`, and `algorithm.cost_limit` limits its mean."""
    grading: GradingConfig = GradingConfig()
    judge: JudgeConfig = JudgeConfig()
    sandbox: SandboxConfig = SandboxConfig()
