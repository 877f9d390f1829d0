"""Record the experts with which the embedded engine samples, for router replay."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from rlvr.engines.base import Request
from rlvr.engines.decoders import Decoder
from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.models.experts import ExpertRecorder


class RecordingDecoder:
    """Decodes through another decoder, and keeps the experts that each request asks for.

    Args:
        decoder: A new decoder for the requests, which takes no more from a cache than `Request.max_cached`.
        model: Its model, a mixture of experts.
        requests: The batch.
    """

    def __init__(self, decoder: Decoder, model: Any, requests: Sequence[Request]) -> None:
        self._decoder = decoder
        self._recorder = ExpertRecorder(model)
        self._requests = requests
        self._running = np.arange(len(requests))
        """The index of the request in each row of the last logits."""
        self._records: list[list[np.ndarray]] = [[] for _ in requests]
        """For each request, the [tokens, layers, top k] of its prompt and then of each step."""

    def start(self) -> Tensor:
        """Prefill the prompts, and return the logits that follow each."""
        logits, record = self._recorder.run(self._decoder.start)
        for index, request in enumerate(self._requests):
            wanted = len(request.prompt) - request.max_cached
            self._records[index].append(record[self._decoder.prefilled[index][-wanted:]])
        return logits

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence, and return the logits that follow."""
        logits, record = self._recorder.run(partial(self._decoder.step, keep, tokens))
        self._running = self._running[keep.tolist()]
        # A decoder without a cache has computed each whole sequence again. Only its last token is new.
        by_sequence = record.reshape(len(self._running), -1, *record.shape[1:])
        for index, rows in zip(self._running, by_sequence, strict=True):
            self._records[index].append(rows[-1:].copy())
        return logits

    def experts(self, index: int) -> RoutedExperts:
        """Return `Completion.experts` for a request that has just ended."""
        if self._requests[index].experts_from is None:
            return NO_EXPERTS
        return RoutedExperts(np.concatenate(self._records[index]))
