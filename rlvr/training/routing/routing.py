"""What a trained mixture of experts needs in each pass: the experts to replay, and the counting of their load."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvr.algorithms.tensors import on_device
from rlvr.experts import Span, read_spans
from rlvr.models.experts import ExpertLayer, expert_layers
from rlvr.training.packing import path_length
from rlvr.training.routing.load import ExpertLoad
from rlvr.training.routing.replay import RouterReplay
from rlvr.types import Metrics, Sample


class Routing:
    """The hooks on one model's routers and experts, on this rank. `of` makes it.

    A backward pass must follow its own forward pass: with gradient checkpointing, it computes the layers
    again through the experts of the last `lay_out`.
    """

    def __init__(self, layers: list[ExpertLayer], replay: RouterReplay | None, device: torch.device) -> None:
        self._device = device
        self._load = ExpertLoad(layers, device)
        self._replay = replay
        self._routes_freely = False
        self._is_counting = False
        self._replayed_choices = 0
        """How many experts have been replayed in the counted passes, over all tokens and layers."""
        self._other_choices = torch.zeros((), dtype=torch.int64, device=device)
        """How many of those the model's own routers would not have chosen."""

    @classmethod
    def of(cls, model: Any, device: torch.device, *, replay: bool) -> "Routing | None":
        """Hook into a model that can run the start-up probes. Return None if it is dense."""
        layers = expert_layers(model)
        if not layers:
            return None
        return cls(layers, RouterReplay(model, layers) if replay else None, device)

    def lay_out(self, samples: Sequence[Sample], paths: Sequence[np.ndarray], held: range) -> None:
        """Prepare the next forward pass.

        Args:
            samples: The micro-batch.
            paths: For each sample, the indices of its tokens in the flattened rows or the tree.
            held: The indices of the tokens that this rank's layers compute, padding included.
        """
        if self._is_counting:
            self._load.counted = on_device(_is_token(paths, held), self._device)
        if not self._replay:
            return

        found = None if self._routes_freely else _recorded_experts(samples, paths, held)
        if found is None:
            self._replay.release()
            return
        experts, recorded = found
        self._replay.follow(on_device(experts, self._device), on_device(recorded, self._device))
        if self._is_counting:
            self._replayed_choices += int(recorded.sum()) * len(self._load.counts) * experts.shape[-1]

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
        self._is_counting = True
        if self._replay:
            self._replay.comparisons = comparisons
        try:
            yield
        finally:
            self._is_counting = False
            self._load.counted = None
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
        self._replay.release()

        if replayed:
            metrics["router_disagreement"] = others / replayed
        metrics["unreplayed_share"] = _unreplayed_share(samples)
        return metrics


def _longest_first(paths: Sequence[np.ndarray]) -> list[int]:
    """Order paths so that a conversation's last call comes first, and leaves nothing for its earlier ones."""
    return sorted(range(len(paths)), key=lambda index: -len(paths[index]))


def _row_length(paths: Sequence[np.ndarray], held: range) -> int:
    """Return a length that holds every path's indices, which ascend, and all that this rank computes."""
    return max(held.stop, *(path[-1] + 1 for path in paths))


def _is_token(paths: Sequence[np.ndarray], held: range) -> np.ndarray:
    """Return [held tokens], which is false for padding."""
    is_token = np.zeros(_row_length(paths, held), bool)
    for index in _longest_first(paths):
        if not is_token[paths[index][-1]]:
            is_token[paths[index]] = True
    return is_token[held.start : held.stop]


def _recorded_experts(
    samples: Sequence[Sample], paths: Sequence[np.ndarray], held: range
) -> tuple[np.ndarray, np.ndarray] | None:
    """Read the records of the tokens that this rank computes, each token once.

    Returns:
        The experts, [held tokens, layers, top k], and whether each token has any, [held tokens]. None if
        no token has.
    """
    recorded = np.zeros(_row_length(paths, held), bool)
    spans: list[Span] = []
    destinations = []
    for index in _longest_first(paths):
        experts = samples[index].experts
        path = paths[index][: len(experts)]
        if len(path) == 0 or recorded[path[-1]]:
            continue
        # What earlier paths have covered of this one is a prefix of it.
        first_new = np.count_nonzero(recorded[path])
        recorded[path] = True

        first_held, stop = path.searchsorted([held.start, held.stop])
        start = max(first_new, first_held)
        if start < stop:
            spans.append((experts, int(start), int(stop)))
            destinations.append(path[start:stop] - held.start)
    if not spans:
        return None

    arrays = read_spans(spans)
    dtype = np.uint8 if arrays[0].itemsize == 1 else np.int16  # torch can do little with vLLM's uint16.
    laid_out = np.zeros((len(held), *arrays[0].shape[1:]), dtype)
    for destination, array in zip(destinations, arrays, strict=True):
        laid_out[destination] = array
    return laid_out, recorded[held.start : held.stop]


def _unreplayed_share(samples: Sequence[Sample]) -> float:
    """Return the share of the trained tokens that are predicted through the routers' own choice."""
    trained = 0
    unreplayed = 0
    for sample in samples:
        without_record = max(0, path_length(sample) - len(sample.experts))
        trained += len(sample.sampled_ids)
        unreplayed += min(without_record, len(sample.sampled_ids))
    return unreplayed / max(1, trained)
