"""What each of a trainer's models is built from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.models.vision_families import Vision
from rlvr.training.config import TrainConfig
from rlvr.types import Role


@dataclass(frozen=True)
class TrainerSpec:
    """The settings of one trained model. The driver sends the policy's, and `of` derives the others."""

    model: Path
    """The folder of the starting weights."""
    train: TrainConfig
    algorithm: AlgorithmConfig
    temperature: float = 1.0
    """The temperature of sampling, at which the trainer computes log-probabilities too."""
    seed: int = 0
    max_episode_tokens: int = 1
    """What the aggregation `constant` divides by."""
    template: str = ""
    """The template's package, in which a user's own loss is found."""
    starts: dict[Role, Path] = field(default_factory=dict)
    """The folders of the other models that do not start as the policy does."""
    teacher: Path | None = None
    """The folder of a teacher that the ranks hold."""
    role: Role = "policy"
    vision: Vision | None = None
    """How all of these models see images, if they do."""

    @property
    def scalar(self) -> bool:
        """Whether the model is a sequence classifier with one label."""
        return self.algorithm.is_scalar(self.role)

    def of(self, role: Role) -> "TrainerSpec":
        """Return the settings of a model beside the policy, which `algorithm.critic` configures."""
        critic = self.algorithm.critic
        lr = self.train.lr if critic.lr is None else critic.lr
        train = self.train.model_copy(update={"lr": lr, "max_grad_norm": critic.max_grad_norm})
        return replace(self, role=role, model=self.starts.get(role, self.model), train=train)
