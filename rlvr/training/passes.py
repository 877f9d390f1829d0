"""Run samples through a model in micro-batches, within memory, and with every rank in every pass.

Every rank is given all the samples and works out the same split, of which it computes its data rank's share.
Each layer is gathered from all the ranks, so they must make the same number of passes, or they deadlock.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlvr.errors import BudgetError, RunError
from rlvr.models.hardware import is_library_out_of_memory, is_out_of_memory
from rlvr.training.learner import Learner
from rlvr.training.micro_batches import MicroBatch, UnitKey, split_into_rounds
from rlvr.training.packing import path_length
from rlvr.training.scorer import Scorer
from rlvr.types import Progress, Sample

log = logging.getLogger(__name__)
T = TypeVar("T")

DUMMY_SAMPLE = Sample([0], [0], [0.0], [0.0], group=-1, episode=-1)
"""What a rank computes in a round that has no micro-batch for it. The result does not count."""
OUT_OF_MEMORY_ADVICE = (
    "Lower train.micro_batch_tokens, rollout.max_new_tokens or rollout.max_prompt_tokens, "
    "or set train.gradient_checkpointing=true or train.lora.rank=16."
)


def ignore_progress(done: int, total: int) -> None:
    """Stand in for a `Progress` callback where nobody is watching."""


class Passes:
    """The micro-batching of one model's forward and backward passes on this rank."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.budget = learner.spec.train.micro_batch_tokens
        """The most tokens in a micro-batch. Once memory has run out, it stays lower."""
        self.packed_tokens = 0
        """The tokens in the last call of `micro_batches`, over all ranks."""

    def micro_batches(
        self,
        samples: Sequence[Sample],
        unit: UnitKey = None,
        progress: Progress = ignore_progress,
        scorer: Scorer | None = None,
    ) -> Iterator[list[Sample]]:
        """Yield this rank's samples for each round, for a `scorer` that by default is the trained model.

        In the last round the list may be empty. The caller must then make its passes on `DUMMY_SAMPLE`.
        """
        rank = self._learner.ranks.data_rank
        rounds = self._rounds(samples, unit, scorer)
        self.packed_tokens = sum(batch.tokens for batches in rounds for batch in batches)
        for done, batches in enumerate(rounds):
            progress(done, len(rounds))
            if rank < len(batches):
                yield batches[rank].samples
            else:
                yield []

    def score(self, scorer: Scorer, samples: Sequence[Sample], **options: Any) -> dict[Sample, Tensor]:
        """Run a model without gradients, and return each sample's [..., sampled tokens] on every rank.

        `options` are those of `Scorer.forward`.
        """

        def score_own_share() -> dict[Sample, Tensor]:
            scores = {}
            for micro_batch in self.micro_batches(samples, scorer=scorer):
                with torch.no_grad(), self._learner.hardware.autocast():
                    output = scorer(micro_batch or [DUMMY_SAMPLE], **options)
                if micro_batch:
                    scores |= split_by_sample(micro_batch, output)
            return scores

        own_scores = self.retry_out_of_memory(score_own_share, samples)
        return self.shared(own_scores, samples)

    def shared(self, own: dict[Sample, Tensor], samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        """All-gather per-token values: given this rank's for some of the samples, return every rank's."""
        ranks = self._learner.ranks
        if ranks.data_size == 1:
            return own

        # Samples are compared by identity, so between processes they go by their indices.
        own_indices = [index for index, sample in enumerate(samples) if sample in own]
        own_values = torch.empty(0)
        if own_indices:
            own_values = torch.cat([own[samples[index]] for index in own_indices], -1).cpu()

        gathered = {}
        for indices, values in ranks.gather_over_data((own_indices, own_values)):
            if indices:
                rank_samples = [samples[index] for index in indices]
                gathered |= split_by_sample(rank_samples, values.to(self._learner.hardware.device))
        return gathered

    def retry_out_of_memory(self, work: Callable[[], T], samples: Sequence[Sample]) -> T:
        """Run `work`, which makes passes over `samples`, and halve the budget each time memory runs out.

        Raises:
            BudgetError: The driver must start the trainer again, with the budget that this carries. A sharded
                rank cannot retry in place, for the others are waiting in a collective. Nor can any rank after
                CUDA's own libraries have failed.
            RunError: A smaller budget would not help.
        """
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                must_restart = self._learner.ranks.sharded or is_library_out_of_memory(error)

            # This is outside the `except`, whose traceback keeps the failed pass's tensors alive.
            self.budget = self._halved_budget(samples)
            if must_restart:
                raise BudgetError(self.budget)
            log.warning(
                f"Out of memory in the update: trying again with train.micro_batch_tokens={self.budget}."
            )
            self._learner.backend.zero_grad()  # The failed attempt may have added a part of the gradient.
            torch.cuda.empty_cache()

    def _halved_budget(self, samples: Sequence[Sample]) -> int:
        """Return half of the largest micro-batch, which may have been far below the budget."""
        rounds = self._rounds(samples)
        largest = 0
        if rounds:
            largest = min(self.budget, rounds[0][0].tokens)

        longest_sample = max(map(path_length, samples), default=0)
        if largest <= longest_sample:  # No budget splits a sample.
            raise RunError(f"Out of memory in the update. {OUT_OF_MEMORY_ADVICE}")
        return largest // 2

    def _rounds(
        self, samples: Sequence[Sample], unit: UnitKey = None, scorer: Scorer | None = None
    ) -> list[list[MicroBatch]]:
        """Split samples into every rank's micro-batches, under the present budget."""
        learner = self._learner
        scorer = scorer or learner.scorer  # A teacher may need plain rows where the policy does not.
        ranks = learner.ranks.data_size
        return split_into_rounds(
            samples, self.budget, ranks, unit, tree=scorer.tree, branch_tokens=scorer.branch_tokens
        )


def split_by_sample(samples: Sequence[Sample], values: Tensor) -> dict[Sample, Tensor]:
    """Split [..., sampled tokens] values, which lie one sample after another, into a view for each."""
    lengths = [len(sample.sampled_ids) for sample in samples]
    return dict(zip(samples, values.split(lengths, -1), strict=True))
