"""The interface of the embedded engine's decoders, and the two fallbacks for unusual models.

A decoder turns a batch of sequences into next-token logits, step by step. All decoders give the model's own
logits, up to rounding. From the fastest to the slowest they are `SharedDecoder`, which has a module of its
own, `CachedDecoder` and `PlainDecoder`. `decoder_probes` chooses among them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlvr.engines.base import Request
from rlvr.engines.prefix_cache import Snapshots
from rlvr.models.image_keys import keyed
from rlvr.models.tower import Tower
from rlvr.tokens import TokenArray

SNAPSHOT_MARGIN = 8
"""A snapshot leaves out so many of a prompt's last tokens.

Chat templates rewrite those in the next turn, such as an opening `<think>`, and a snapshot cannot be cut.
"""

Prompts = Sequence[Sequence[int]]


def keys_of(request: Request) -> TokenArray:
    """Return a request's prompt as decoders and prefix caches take it, in which different images differ."""
    return keyed(request.prompt, request.images)


class Stepper(Protocol):
    """Turns a batch of sequences into next-token logits, step by step."""

    def start(self) -> Tensor:
        """Prefill the prompts, and return the logits that follow each: [sequence, vocabulary]."""
        ...

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Drop the sequences that have ended, and add a token to each of the others.

        Args:
            keep: The sequences that go on, as ascending indices into the last logits: [kept sequence].
            tokens: The token that each of them has just sampled: [kept sequence].

        Returns:
            The logits that follow: [kept sequence, vocabulary].
        """
        ...


class Decoder(Stepper, Protocol):
    """Decodes one batch: `start` once, then `step` for each further token, then perhaps `store`.

    Args:
        model: A transformers causal language model.
        prompts: The `keys_of` each sequence's prompt, with equal prompts side by side.
        max_tokens: The most tokens that any sequence will sample.
        prefix_cache: The cache that `choose_prefix_cache` made for this decoder, or None to use none.
        max_cached: For each sequence, the most tokens of its prompt to take from that cache. Left out, all
            but the last may be.
        tower: The model's vision tower, if any prompt has an image.
    """

    prefilled: list[np.ndarray]
    """For each sequence, where the tokens that `start` computed of its prompt were in the model's input.

    They are the prompt's last tokens. The indices run on from one forward pass to the next.
    """

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        max_tokens: int,
        prefix_cache: Any = None,
        max_cached: Sequence[int] | None = None,
        tower: Tower | None = None,
    ) -> None: ...

    def store(self, prefix_cache: Any, replies: Sequence[list[int]]) -> None:
        """Put what the next turns can use into a prefix cache, given each sequence's sampled tokens."""
        ...


class CachedDecoder:
    """A `Decoder` for copies of a single prompt, on the model's own cache.

    It serves models that `SharedDecoder` cannot, such as those with recurrent layers. With one prompt nothing
    is ever padded, so it does not matter how a model treats padding.
    """

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        max_tokens: int,
        prefix_cache: Snapshots | None = None,
        max_cached: Sequence[int] | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.model = model
        self.prompt = np.asarray(prompts[0])
        self.running = len(prompts)
        """The number of sequences that have not ended."""
        self.prefix_cache = prefix_cache
        self.max_cached = min(max_cached or [len(self.prompt) - 1])
        self.prefilled: list[np.ndarray] = []
        self.cache: Any = None
        """The transformers cache of this batch."""
        self.tower = tower
        self.next_position = tower.next_position(self.prompt) if tower else None
        """With images, a token's position need not be its index, so the model cannot tell it by itself."""

    def start(self) -> Tensor:
        """Prefill the prompt once, and copy its cache for each sequence."""
        known = 0
        if self.prefix_cache:
            self.cache, known = self.prefix_cache.find(self.prompt[: self.max_cached + 1])
        self.prefilled = [np.arange(len(self.prompt) - known)] * self.running

        if self.prefix_cache:
            # The cache cannot go back, so the prefill stops on its way for the next turn's snapshot.
            snapshot_length = len(self.prompt) - SNAPSHOT_MARGIN
            if snapshot_length > known:
                self._prefill(slice(known, snapshot_length))
                self.prefix_cache.add(self.prompt[:snapshot_length], self.cache)
                known = snapshot_length
        logits = self._prefill(slice(known, None))

        # Selecting sequence 0 again and again is a way to copy it that every kind of cache has.
        self.cache.reorder_cache(torch.zeros(self.running, dtype=torch.long, device=self.model.device))
        return logits.expand(self.running, -1)

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence, and return the logits that follow."""
        if len(keep) < self.running:
            self.cache.reorder_cache(keep)
            self.running = len(keep)
        inputs = {"input_ids": tokens[:, None]}
        if self.next_position is not None:
            inputs["position_ids"] = torch.full_like(tokens[:, None], self.next_position)
            self.next_position += 1
        output = self.model(**inputs, cache=self.cache, use_cache=True)
        return output.logits[:, -1]

    def store(self, prefix_cache: Snapshots, replies: Sequence[list[int]]) -> None:
        """Store no reply: a snapshot with one would be useless if the next prompt changed any of it."""

    def _prefill(self, part: slice) -> Tensor:
        """Add tokens of the prompt to the cache, and return the logits that follow: [1, vocabulary]."""
        inputs = {
            "input_ids": torch.tensor(self.prompt[part], dtype=torch.long, device=self.model.device)[None]
        }
        if self.tower:
            inputs = self.tower.inputs(self.prompt[part], self.tower.positions(self.prompt)[:, part])
        output = self.model(**inputs, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.cache
        return output.logits[:, -1]


class PlainDecoder:
    """A `Decoder` for copies of a single prompt, without any cache.

    It computes every sequence again at every step. That is the last resort, which any model supports.
    """

    def __init__(
        self,
        model: Any,
        prompts: Prompts,
        max_tokens: int,
        prefix_cache: None = None,
        max_cached: Sequence[int] | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.model = model
        self.tokens = torch.tensor([list(prompt) for prompt in prompts], device=model.device)
        """All tokens of the running sequences: [sequence, token]."""
        self.prefilled = [np.arange(len(prompts[0]))] * len(prompts)
        self.tower = tower

    def start(self) -> Tensor:
        """Compute the prompt once, and return its last logits for each sequence."""
        return self._last_logits(self.tokens[:1]).expand(len(self.tokens), -1)

    def step(self, keep: Tensor, tokens: Tensor) -> Tensor:
        """Add a token to each kept sequence, and return the logits that follow."""
        self.tokens = torch.cat([self.tokens[keep], tokens[:, None]], dim=1)
        return self._last_logits(self.tokens)

    def store(self, prefix_cache: None, replies: Sequence[list[int]]) -> None:
        """Do nothing: there is no cache to store."""

    def _last_logits(self, tokens: Tensor) -> Tensor:
        """Compute whole sequences, [sequence, token], and return the logits that follow each."""
        inputs = {"input_ids": tokens}
        if self.tower:
            keys = tokens.cpu().numpy()
            inputs = self.tower.inputs(keys, self.tower.positions(keys[0]))
        return self.model(**inputs, use_cache=False).logits[:, -1]
