"""What an engine holds: its weights, and its cache of keys and values. All sizes are in bytes."""

import re
from dataclasses import dataclass

from rlvr.engines.config import ReplicaConfig, ServerConfig
from rlvr.launch.estimate.needs import GIB
from rlvr.launch.estimate.update import FP32
from rlvr.launch.estimate.workload import Model, Workload
from rlvr.models.shape import Shape

GPU_SHARE = 0.8
"""The share of a GPU that its colocated servers get together."""
SERVER_OVERHEAD = 2 * GIB
"""Within that share: the CUDA context, graphs, and the activations of one batch."""
SLEEPING_SERVER = GIB
"""What a server leaves on a GPU while it sleeps: the context and the graphs."""
DTYPE_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
UNREAD_FLAGS = re.compile(
    r"config$|.*quant|.*offload|hf_overrides|json_model_override|model_impl|kv_cache_dtype"
)
"""These can shrink a server by more than is worked out here."""


@dataclass(frozen=True)
class Server:
    """One server, with the user's flags applied."""

    model: Model
    config: ServerConfig
    default_dtype_bytes: int
    """The size of a number, unless the flags set `dtype`."""
    default_tokens: int
    """The longest sequence, unless the flags set it."""

    @classmethod
    def of_policy(cls, workload: Workload, config: ServerConfig) -> "Server":
        """Describe a server of the policy."""
        assert workload.policy
        return cls(workload.policy, config, workload.dtype_bytes, workload.served_tokens)

    @classmethod
    def of_judge(cls, workload: Workload, config: ServerConfig) -> "Server":
        """Describe a server of the judge."""
        assert workload.judge
        tokens = workload.config.judge.max_prompt_tokens + workload.config.judge.max_new_tokens
        if workload.judge.context:
            tokens = min(tokens, workload.judge.context)
        return cls(workload.judge, config, workload.dtype_bytes, tokens)

    @classmethod
    def of_teacher(cls, workload: Workload, config: ServerConfig) -> "Server":
        """Describe a server of the teacher."""
        assert workload.teacher
        return cls(workload.teacher, config, workload.dtype_bytes, workload.trained_tokens + 1)

    @property
    def gpus(self) -> int:
        """The number of GPUs that share its weights and its cache."""
        return self.config.tensor_parallel

    @property
    def tokens(self) -> int:
        """Its longest sequence."""
        return int(self.number_flag(self.config.length_flag) or self.default_tokens)

    @property
    def weights(self) -> int:
        """The size of its weights, on all its GPUs together."""
        return self.model.shape.parameters() * self._weight_bits // 8

    @property
    def _weight_bits(self) -> int:
        """The bits of one weight. If a quantization does not give them, they are guessed from its name."""
        quantization = self.model.quantization
        if not quantization and not self.config.flags.get("quantization"):
            return 8 * self._dtype_bytes
        if quantization.get("bits"):
            return quantization["bits"]
        return 4 if "4" in str(quantization.get("quant_method")) else 8

    @property
    def processes(self) -> int:
        """How many processes it has: the API server, the engine, and with several GPUs a worker for each."""
        if self.gpus == 1 and self.config.engine == "vllm":  # SGLang has a worker even then.
            return 2
        return 2 + self.gpus

    def gpu_parts(self) -> dict[str, int]:
        """Return the least that it needs on each of its GPUs."""
        offloaded = int((self.number_flag("cpu_offload_gb") or 0) * GIB)
        in_fp8 = str(self.config.args.get("kv_cache_dtype")).startswith("fp8")
        cache = cache_bytes(self.model.shape, self.tokens, 1 if in_fp8 else self._dtype_bytes)
        # A head's cache is never split, so beyond one GPU for each head it is copied.
        cache //= min(self.gpus, self.model.shape.key_heads)
        return {
            "weights": max(0, self.weights // self.gpus - offloaded),
            f"cache for {self.tokens:,} tokens": cache,
            self.config.title: SERVER_OVERHEAD,
        }

    @property
    def doubtful(self) -> int:
        """How much of `gpu_parts` it may do without."""
        flags = self.config.flags
        length_flag = self.config.length_flag
        length_in_words = length_flag in flags and not self.number_flag(length_flag)
        if length_in_words or any(UNREAD_FLAGS.match(flag) for flag in flags):
            return sum(self.gpu_parts().values())
        return SERVER_OVERHEAD // 2

    @property
    def own_share(self) -> float | None:
        """The share of a GPU that its flags set, if they do."""
        return self.number_flag(self.config.share_flag)

    def number_flag(self, name: str) -> float | None:
        """Return a flag's value if it is a positive number. vLLM also takes words such as `auto`."""
        value = self.config.args.get(name)
        if isinstance(value, int | float) and value > 0:
            return value
        return None

    @property
    def _dtype_bytes(self) -> int:
        """The size of a number in its compute type."""
        return DTYPE_BYTES.get(str(self.config.args.get("dtype")), self.default_dtype_bytes)


def colocated_servers(workload: Workload) -> dict[str, Server]:
    """Return the servers on the trainer's GPUs: the policy's as `server`, and the judge's as `judge`."""
    servers = {}
    if workload.colocated_policy:
        servers["server"] = Server.of_policy(workload, workload.config.rollout.server)
    if workload.colocated_judge:
        servers["judge"] = Server.of_judge(workload, workload.config.judge.server)
    return servers


def replica_servers(workload: Workload) -> list[tuple[str, Server, ReplicaConfig]]:
    """List the kinds of replica: the words for each, its server, and the settings of its job."""
    rollout = workload.config.rollout
    judge = workload.config.judge
    kinds = []
    if workload.samples and rollout.replicas:
        kinds.append(("for a replica", Server.of_policy(workload, rollout.replica_server), rollout.replica))
    if workload.judge and judge.replicas:
        kinds.append(
            ("for a judge's replica", Server.of_judge(workload, judge.replica_server), judge.replica)
        )
    teacher = workload.config.models.teacher
    if workload.teacher and teacher.replicas:
        server = Server.of_teacher(workload, teacher.replica_server)
        kinds.append(("for a teacher's replica", server, teacher.replica))
    return kinds


def cache_bytes(shape: Shape, tokens: int, dtype_bytes: int) -> int:
    """Return the size of one sequence's keys and values, and of its recurrent states, which are fp32."""
    cached = sum(layer.cached * min(tokens, layer.window or tokens) for layer in shape.layers)
    states = sum(layer.state for layer in shape.layers)
    return dtype_bytes * cached + FP32 * states


def embedded_engines(workload: Workload) -> tuple[dict[str, int], int]:
    """Return the weights of the engines inside the driver by name, and the most that their caches hold."""
    config = workload.config
    policy = workload.policy if workload.samples else None
    engines = [("embedded engine", config.rollout, policy), ("judge", config.judge, workload.judge)]

    weights = {}
    caches = 0
    for name, section, model in engines:
        if model and not workload.on_servers(section):
            weights[name] = workload.dtype_bytes * model.shape.parameters()
            # Beside its batch, the policy's engine keeps as much of the conversations that may go on.
            copies = 2 if section is config.rollout and workload.has_turns else 1
            caches += copies * cache_bytes(model.shape, section.embedded.cache_tokens, workload.dtype_bytes)
    return weights, caches
