"""Ask a vLLM server for the log-probabilities of given tokens, as a teacher is asked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlvr.engines.base import Route
from rlvr.images import PlacedImage
from rlvr.tokens import TokenArray

ROUTE = "/inference/v1/generate"
"""Unlike /v1/completions, it can leave a prompt's start unscored, and take that from the prefix cache.

It also takes images.
"""


class TokenScores(NamedTuple):
    """What a model says at each of some positions, at a temperature of 1."""

    logprobs: np.ndarray
    """[tokens]: the log-probability of the token that is there."""
    top_ids: np.ndarray
    """[tokens, k]: the likeliest tokens, in falling order."""
    top_logprobs: np.ndarray
    """[tokens, k]: their log-probabilities."""


@dataclass(frozen=True)
class ScoreRequest:
    """A request to score the tokens of a sequence, from the one at index `first` to the last."""

    ids: TokenArray
    first: int
    top_k: int
    route: Route
    images: tuple[PlacedImage, ...] = ()

    def body(self, model_name: str) -> dict[str, Any]:
        """Return what to post to `ROUTE`."""
        sampling = {
            "max_tokens": 1,  # vLLM has to sample something.
            "temperature": 0,
            "detokenize": False,
            "prompt_logprobs": self.top_k,
            "prompt_logprob_start": self.first - 1,  # The output at one token predicts the next.
            "skip_reading_prefix_cache": False,
        }
        return {"model": model_name, "token_ids": np.ascontiguousarray(self.ids), "sampling_params": sampling}

    def read(self, reply: dict[str, Any]) -> TokenScores | None:
        """Return the scores in a reply, or None if the server gave up before it had them all."""
        positions = (reply.get("prompt_logprobs") or [])[self.first :]
        if len(positions) != len(self.ids) - self.first or not all(positions):
            return None

        # Each position maps the id of its own token, and those of the likeliest, to their details.
        tokens = self.ids[self.first :].tolist()
        logprobs = [entries[str(token)]["logprob"] for entries, token in zip(positions, tokens, strict=True)]

        top_ids = np.zeros((len(tokens), self.top_k), np.int32)
        top_logprobs = np.zeros((len(tokens), self.top_k), np.float32)
        if self.top_k:
            for row, entries in enumerate(positions):
                ranked = sorted([(entry["logprob"], token) for token, entry in entries.items()], reverse=True)
                top_logprobs[row], top_ids[row] = zip(*ranked[: self.top_k], strict=True)
        return TokenScores(np.array(logprobs, np.float32), top_ids, top_logprobs)
