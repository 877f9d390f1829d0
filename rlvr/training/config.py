"""The `train` section."""

import math
from typing import Annotated, Literal

from pydantic import Field

from rlvr.models.config import LoraConfig
from rlvr.utils.settings import Section


class ParallelConfig(Section):
    """How the ranks split the model and its work. Whatever they do not split here, FSDP2 shards."""

    context: int = Field(default=1, ge=1)
    """So many ranks share each micro-batch's tokens, and exchange heads for attention, as in Ulysses."""
    tensor: int = Field(default=1, ge=1)
    """So many ranks split each layer's matrices, and compute the same micro-batch."""
    expert: int = Field(default=1, ge=1)
    """So many ranks split a mixture's experts, and send each token to the rank that holds its expert."""

    @property
    def fewest_ranks(self) -> int:
        """The smallest number of ranks that this layout works on."""
        return math.lcm(self.context * self.tensor, self.expert)

    def allows(self, ranks: int) -> bool:
        """Tell whether so many ranks make whole groups of each kind."""
        return ranks > 0 and ranks % self.fewest_ranks == 0

    @property
    def expert_ranks(self) -> int:
        """How many ranks split a mixture's experts. A tensor group does so even without `expert`."""
        return max(self.expert, self.tensor)


class TrainConfig(Section):
    """The update."""

    steps: int = Field(default=100, ge=1)
    """The length of the run. A step is one rollout and the update on it."""
    agents: list[str] | None = None
    """The names of the agents whose calls are trained. Left out, all are."""
    batch_size: int = Field(default=16, ge=1)
    """In supervised training, the examples in each step."""
    max_tokens: int | None = Field(default=None, ge=2)
    """In supervised training, longer examples are counted and left out. Left out, the model's context."""
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 after the warm-up."""
    warmup_steps: int = Field(default=0, ge=0)
    """The steps over which the learning rate rises to `lr`."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """AdamW's decay rates."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Longer gradients are scaled down to this norm."""
    mini_batches: int = Field(default=1, ge=1)
    """Optimizer steps per pass over a rollout. Groups stay whole."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each rollout."""
    micro_batch_tokens: int = Field(default=4096, ge=1)
    """Tokens per forward pass. It changes memory and speed, never the gradient."""
    gradient_checkpointing: bool = False
    """Compute each layer's activations again in the backward pass, to save memory."""
    compile: bool = False
    """Compile the layers and the head's softmax. That takes a minute or so, and needs a C++ compiler."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer on the host. DeepSpeed leaves its bf16 weights on the GPUs."""
    backend: Literal["fsdp2", "deepspeed"] = "fsdp2"
    """What shards the model among the ranks. `deepspeed` is ZeRO-3, and needs the extra of that name."""
    router_replay: bool = False
    """Train each token of a mixture of experts through the experts that sampled it (docs/parallelism.md)."""
    freeze_vision: bool = True
    """Train only the language model of a model that sees images, and not its vision tower or projector."""
    parallel: ParallelConfig = ParallelConfig()
    lora: LoraConfig = LoraConfig()

    @property
    def always_sharded(self) -> bool:
        """Whether even a single rank goes through the back end, and so needs a process of its own."""
        return self.cpu_offload or self.backend == "deepspeed"

    def lr_at(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. No step gets 0."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps

        decay_steps = max(1, self.steps - self.warmup_steps)
        done = (step - 1 - self.warmup_steps) / decay_steps
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * factors[self.schedule]
