"""The `model` reward. Making one checks the model's config; torch is imported when it first scores."""

from typing import TYPE_CHECKING

from rlvr.errors import RunError, renamed
from rlvr.models.fetch import ModelFiles, fetch_scorer
from rlvr.rewards.base import Attempt, Reward, UnusableError
from rlvr.rewards.footprint import Footprint
from rlvr.types import Score

if TYPE_CHECKING:
    from rlvr.rewards.classifier import Classifier


class RewardModel(Reward):
    """Grades a group's final answers."""

    def __init__(
        self,
        key: str,
        name: str,
        revision: str | None,
        label: str | None,
        device: str,
        precision: str,
        site: str | None,
    ) -> None:
        self.key, self._name, self._revision = key, name, revision
        self._precision, self._site = precision, site
        self.files = self.fetch(weights=False)
        config = self.files.settings("config.json")
        if not any(kind.endswith("ForSequenceClassification") for kind in config.get("architectures") or []):
            raise RunError(
                f"{key}.name: {name} is no sequence classifier. "
                "Give a reward model, or train one with the preference template."
            )
        labels = {text: int(n) for n, text in config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()}
        if len(labels) > 1 and label not in labels:
            raise RunError(
                f"{key}.label: {name} has several labels. Name the one to reward: {', '.join(labels)}."
            )
        self._label = labels[label] if label and len(labels) > 1 else None
        self._device = device
        self._classifier: Classifier | None = None

    def fetch(self, pinned: str | None = None, *, weights: bool = True) -> ModelFiles:
        """Find the model's files, at the `pinned` commit unless the config names a revision."""
        with renamed({"model.name": f"{self.key}.name"}):
            return fetch_scorer(self._name, self._revision or pinned, site=self._site, weights=weights)

    def keep_to(self, files: ModelFiles) -> None:
        """Score with the commit that the launch found, wherever its branch has gone since."""
        self._revision = files.revision
        self.files = files

    @property
    def gpu(self) -> int | None:
        """Which GPU of the driver's node it takes, on a machine that has any. None is the CPU."""
        if self._device == "cpu":
            return None
        return int(self._device.partition(":")[2] or 0)

    def footprint(self, longest: int) -> Footprint:
        """Return its memory on a GPU, for episodes of up to `longest` tokens."""
        return Footprint.of(self.files, 4 if self._precision == "fp32" else 2, longest)

    async def offload(self) -> None:
        """Move to host memory until the next score."""
        if self._classifier:
            await self._classifier.offload()

    async def __call__(self, attempt: Attempt) -> Score | None:
        """Wait for the group, and score each response to the task's prompt."""
        from rlvr.rewards.classifier import Classifier

        classifier = self._classifier or Classifier(self.fetch(), self._label, self._device, self._precision)
        self._classifier = classifier
        prompt = attempt.task.messages
        score = await attempt.peers.share(
            attempt.episode, self, lambda episodes: classifier.score(prompt, [e.response for e in episodes])
        )
        if not score:
            raise UnusableError(f"the episode is longer than the context of {self.files.name}")
        return score

    def close(self) -> None:
        """Free the model."""
        if self._classifier:
            self._classifier.close()
        self._classifier = None
