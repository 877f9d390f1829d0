"""Prepare each pass of a trained mixture of experts: the experts to replay, and the counting of the load."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlvr.algorithms.tensors import on_device
from rlvr.models.experts import ExpertLayer, expert_layers
from rlvr.training.packing import path_length
from rlvr.training.routing.load import ExpertLoad
from rlvr.training.routing.placement import recorded_experts
from rlvr.training.routing.replay import Record, RouterReplay
from rlvr.types import Metrics, Sample


class Routing:
    """The hooks on one model's routers and experts, on this rank. `of` makes it."""

    def __init__(self, model: Any, layers: list[ExpertLayer], device: torch.device, *, replay: bool) -> None:
        self._device = device
        self._load = ExpertLoad(layers, device)
        self._replay = RouterReplay(model, layers) if replay else None
        self._routes_freely = False
        self._replayed_choices = 0
        """How many experts have been replayed in the counted passes, over all tokens and layers."""
        self._other_choices = torch.zeros((), dtype=torch.int64, device=device)
        """How many of those the model's own routers would not have chosen."""

        self._record: Record | None = None
        """That of the micro-batch's tokens which no call of the model has taken yet."""
        if replay:
            model.get_input_embeddings().register_forward_pre_hook(self._begin_call)

    @classmethod
    def of(cls, model: Any, device: torch.device, *, replay: bool) -> "Routing | None":
        """Hook into a model that can run the start-up probes. Return None if it is dense."""
        layers = expert_layers(model)
        return cls(model, layers, device, replay=replay) if layers else None

    def lay_out(self, samples: Sequence[Sample], paths: Sequence[np.ndarray], held: range) -> None:
        """Prepare the forward pass of a micro-batch. `paths` and `held` are those of its `Layout`."""
        self._record = None
        if not self._replay or self._routes_freely:
            return

        found = recorded_experts(samples, paths, held)
        if found:
            experts, recorded = found
            self._record = Record(on_device(experts, self._device), on_device(recorded, self._device))
            if self._load.is_counting:
                self._replayed_choices += int(recorded.sum()) * len(self._load.counts) * experts.shape[-1]

    def _begin_call(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        """Give the routers the record of the tokens that a call of the model is about to compute.

        Those are the whole micro-batch, unless each row has a call of its own. Later calls route freely.
        """
        assert self._replay
        self._replay.record = None
        if self._record and len(self._record.recorded):
            tokens = arguments[0].numel()
            experts, recorded = self._record
            self._replay.record = Record(experts[:tokens], recorded[:tokens])
            self._record = Record(experts[tokens:], recorded[tokens:])

    def checkpoint_contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Return the contexts of a layer's first computation and of its second, for torch's `checkpoint`."""
        if not self._replay:
            return nullcontext(), nullcontext()
        return nullcontext(), self._replay.following(self._replay.record)

    @contextmanager
    def free(self) -> Iterator[None]:
        """Replay nothing inside the block, in which a LoRA policy stands in for the reference."""
        self._routes_freely = True
        try:
            yield
        finally:
            self._routes_freely = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the forward pass in the block. Layers that are computed again later do not count twice."""
        comparisons: list[Tensor] = []
        self._load.is_counting = True
        if self._replay:
            self._replay.comparisons = comparisons
        try:
            yield
        finally:
            self._load.is_counting = False
            if self._replay:
                self._replay.comparisons = None
        if comparisons:
            self._other_choices += torch.stack(comparisons).sum()

    def finish_update(self, samples: Sequence[Sample], all_reduce: Callable[[Tensor], Tensor]) -> Metrics:
        """Return an update's metrics, and start counting anew. Every rank must call this.

        Args:
            samples: All the samples of the update.
            all_reduce: Sums a tensor over all ranks. Ranks that compute the same tokens count them several
                times, which cancels out: every metric is a ratio.
        """
        metrics = self._load.metrics(all_reduce(self._load.counts))
        self._load.counts.zero_()
        if not self._replay:
            return metrics

        totals = torch.stack([self._other_choices, self._other_choices.new_tensor(self._replayed_choices)])
        others, replayed = all_reduce(totals).tolist()
        self._other_choices.zero_()
        self._replayed_choices = 0
        self._record = None  # The engines may need the device's memory next.
        self._replay.record = None

        if replayed:
            metrics["router_disagreement"] = others / replayed
        metrics["unreplayed_share"] = _unreplayed_share(samples)
        return metrics


def _unreplayed_share(samples: Sequence[Sample]) -> float:
    """Return the share of the trained tokens that are predicted through the routers' own choice."""
    trained = 0
    unreplayed = 0
    for sample in samples:
        without_record = max(0, path_length(sample) - len(sample.experts))
        trained += len(sample.sampled_ids)
        unreplayed += min(without_record, len(sample.sampled_ids))
    return unreplayed / max(1, trained)
