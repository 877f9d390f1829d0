"""The reward `model`. Making one checks the model's config; torch is imported only when it first scores."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rlvr.errors import RunError, renamed
from rlvr.models.fetch import ModelFiles, fetch_scorer
from rlvr.rewards.base import Attempt, Reward, UnusableError
from rlvr.rewards.footprint import Footprint
from rlvr.types import Episode, Score, Task

if TYPE_CHECKING:
    from rlvr.rewards.classifier import Classifier

DEFAULT_LABELS = {0: "LABEL_0", 1: "LABEL_1"}
"""What transformers assumes for a config without `id2label`."""
OVERLONG_MARGIN = 1.0
"""How much worse than all others a reply scores that is too long for the model."""


class RewardModel(Reward):
    """A learned reward: a sequence classifier that scores the final responses of a group together."""

    def __init__(
        self,
        key: str,
        name: str,
        revision: str | None,
        label: str | None,
        device: str,
        precision: str,
        site: str | None,
        *,
        is_penalty: bool = False,
    ) -> None:
        """Read the model's config, and refuse a model that cannot give a reward.

        Args:
            key: The reward's place in the config, for error messages.
            name: A hub name or a folder.
            revision: A hub branch or commit.
            label: The label to reward, if the model has several.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            precision: The run's `precision`.
            site: The cluster's folder of models, `compute.model_folder`.
            is_penalty: Whether a higher score is worse, as it is for a cost or under a negative weight.
        """
        self.key = key
        self._name = name
        self._revision = revision
        self._device = device
        self._precision = precision
        self._site = site
        self._is_penalty = is_penalty
        self._classifier: Classifier | None = None
        self.files = self.fetch(weights=False)

        config = self.files.settings("config.json")
        architectures = config.get("architectures") or []
        if not any(architecture.endswith("ForSequenceClassification") for architecture in architectures):
            raise RunError(
                f"{key}.name: {name} is no sequence classifier. "
                "Give a reward model, or train one with the preference template."
            )

        labels = {text: int(index) for index, text in config.get("id2label", DEFAULT_LABELS).items()}
        if len(labels) > 1 and label not in labels:
            raise RunError(
                f"{key}.label: {name} has several labels. Name the one to reward: {', '.join(labels)}."
            )
        self._label = labels[label] if label and len(labels) > 1 else None

    def fetch(self, pinned: str | None = None, *, weights: bool = True) -> ModelFiles:
        """Find the model's files, at the `pinned` commit unless the config names a revision."""
        with renamed({"model.name": f"{self.key}.name"}):
            return fetch_scorer(self._name, self._revision or pinned, site=self._site, weights=weights)

    def pin(self, files: ModelFiles) -> None:
        """Pin the model to the commit that the launch found, wherever its branch has gone since."""
        self._revision = files.revision
        self.files = files

    @property
    def gpu(self) -> int | None:
        """The index of its GPU on the driver's node, if that has any. None means the CPU."""
        if self._device == "cpu":
            return None
        index = self._device.partition(":")[2]
        return int(index) if index else 0

    def footprint(self, longest: int) -> Footprint:
        """Return the model's memory on a GPU, for episodes of up to `longest` tokens."""
        bytes_per_value = 4 if self._precision == "fp32" else 2
        return Footprint.of(self.files, bytes_per_value, longest)

    async def offload(self) -> None:
        """Move the model to host memory until it next scores."""
        if self._classifier:
            await self._classifier.offload()

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse a task with an image. A score that did not look at it would reward a guess."""
        if any(task.images for task in tasks):
            raise RunError(
                f"{self.key}: a reward model reads only text, and some tasks have images. "
                "Use a judge that sees them, or route those tasks to another reward."
            )

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Wait for the group, and score this episode's response to the task's prompt."""
        from rlvr.rewards.classifier import Classifier

        if self._classifier is None:
            self._classifier = Classifier(self.fetch(), self._label, self._device, self._precision)
        classifier = self._classifier

        async def score_group(episodes: list[Episode]) -> list[Score | None]:
            responses = [episode.response for episode in episodes]
            scores = await classifier.score(attempt.task.messages, responses)
            if all(scores):
                return scores
            (empty,) = await classifier.score(attempt.task.messages, [""])
            if not empty:
                raise UnusableError(f"the prompt is longer than the context of {self.files.name}")
            # If the episode were left out, rambling would beat a short bad answer.
            overlong = self._worse_than([score.reward for score in [empty, *scores] if score])
            return [score or overlong for score in scores]

        return await attempt.peers.grade_together(attempt.episode, self, score_group)

    def _worse_than(self, rewards: list[float]) -> Score:
        """Score a reply that is too long. Logits have no floor, so it is set by the others' rewards."""
        worst = max(rewards) + OVERLONG_MARGIN if self._is_penalty else min(rewards) - OVERLONG_MARGIN
        return Score(worst, False, f"the reply is longer than the context of {self.files.name} allows")

    def close(self) -> None:
        """Free the model."""
        if self._classifier:
            self._classifier.close()
        self._classifier = None
