"""Run samples through a model in micro-batches: within memory, and with every rank in every pass."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from rlvr.errors import BudgetError, RunError
from rlvr.models.hardware import is_library_out_of_memory, is_out_of_memory
from rlvr.training.learner import Learner
from rlvr.training.packing import Unit, path_length, share_out
from rlvr.training.scorer import Scorer
from rlvr.types import Progress, Sample

log = logging.getLogger(__name__)
T = TypeVar("T")

FILLER = Sample([0], [0], [0.0], [0.0], group=-1, episode=-1)
"""What a rank without work computes, with a weight of 0: FSDP2 needs every rank in every pass."""
SAVE_MEMORY = (
    "Lower train.micro_batch_tokens, rollout.max_new_tokens or rollout.max_prompt_tokens, "
    "or set train.gradient_checkpointing=true or train.lora.rank=16."
)


class Passes:
    """Every rank is given all the samples, and computes its share."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.budget = learner.spec.train.micro_batch_tokens
        self.packed_tokens = 0
        """What the last samples came to."""

    def score(self, scorer: Scorer, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Return log-probabilities without a gradient, for all the samples on every rank."""

        def score_share() -> dict[Sample, Tensor]:
            share = {}
            for batch in self.micro_batches(samples):
                with torch.no_grad(), self._learner.hardware.autocast():
                    logprobs = scorer(batch or [FILLER])
                share |= by_sample(batch, logprobs) if batch else {}
            return share

        return self.shared(self.within_memory(score_share, samples), samples)

    def shared(self, own: dict[Sample, Tensor], samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """Give every rank the values that any has for these samples."""
        if self._learner.ranks.size == 1:
            return own
        places = [place for place, sample in enumerate(samples) if sample in own]
        values = torch.cat([own[samples[place]] for place in places]).cpu() if places else torch.empty(0)
        device = self._learner.hardware.device
        everyones = {}
        for theirs, joined in self._learner.ranks.gather((places, values)):
            everyones |= by_sample([samples[place] for place in theirs], joined.to(device)) if theirs else {}
        return everyones

    def micro_batches(
        self, samples: Sequence[Sample], unit: Unit = None, progress: Progress = lambda *_: None
    ) -> Iterator[list[Sample]]:
        """Yield this rank's samples for each round; in the last round it may have none."""
        ranks = self._learner.ranks
        rounds = share_out(samples, self.budget, ranks.size, unit, tree=self._learner.scorer.tree)
        self.packed_tokens = sum(batch.tokens for batches in rounds for batch in batches)
        for done, batches in enumerate(rounds):
            progress(done, len(rounds))
            yield batches[ranks.rank].samples if ranks.rank < len(batches) else []

    def within_memory(self, work: Callable[[], T], samples: Sequence[Sample]) -> T:
        """Run `work`, with half the token budget each time that memory runs out.

        A sharded rank cannot do so in place, for the others are waiting in a collective: the driver must.
        Nor does a rank go on after CUDA's own libraries have failed.
        """
        learner = self._learner
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                must_restart = learner.ranks.sharded or is_library_out_of_memory(error)
                rounds = share_out(samples, self.budget, learner.ranks.size, tree=learner.scorer.tree)
                largest = min(self.budget, rounds[0][0].tokens) if rounds else 0
                if largest <= max(map(path_length, samples), default=0):
                    raise RunError(f"Out of memory in the update. {SAVE_MEMORY}") from None
            self.budget = largest // 2
            if must_restart:
                raise BudgetError(self.budget)
            log.warning(
                f"Out of memory in the update: trying again with train.micro_batch_tokens={self.budget}."
            )
            learner.optimizer.zero_grad()
            torch.cuda.empty_cache()


def by_sample(samples: Sequence[Sample], values: Tensor) -> dict[Sample, Tensor]:
    """Split the values of consecutive samples."""
    return dict(zip(samples, values.split([len(sample.sampled_ids) for sample in samples]), strict=True))
