"""An engine, a model and an environment that take no time, so that only the library's own work is left."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from rlvr import Task, Turn
from rlvr.engines.base import Completion, Engine, Request, Route
from rlvr.training.rank_job import RankJob
from rlvr.training.scorer import Scorer
from rlvr.training.update import Updater
from rlvr.training.worker import Worker
from rlvr.types import Metrics, Sample

POOL_TOKENS = 2**20
"""Replies are cut from so many random tokens: too many for gzip to find a stretch again."""
TOOL_CALL = '\n<tool_call>\n{"name": "bash", "arguments": {"command": "pytest -x tests/"}}\n</tool_call>'
BASH = {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}


def restart_peak() -> float:
    """Forget the peak of this process's start-up, and return the GiB that it has resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_gib()


def peak_gib() -> float:
    """Return the most memory that this process has had resident."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 2**20


class InstantEngine(Engine):
    """Answers at once, with words of natural frequencies and log-probabilities that do not compress.

    Every other reply of a group has the right answer. `on_first_call` is told each version's first request.
    """

    def __init__(
        self, tokenizer: Any, lengths: tuple[int, int], tools: bool, on_first_call: Callable[[int], None]
    ) -> None:
        self._rng = np.random.default_rng(0)
        words = np.array([i for i in range(len(tokenizer)) if tokenizer.decode([i]).strip().isalpha()])
        frequencies = 1 / np.arange(1, len(words) + 1)  # Zipf's law
        self._ids = self._rng.choice(words, POOL_TOKENS, p=frequencies / frequencies.sum()).tolist()
        self._logprobs = (-self._rng.exponential(0.5, POOL_TOKENS)).astype(np.float32).tolist()
        endings = [TOOL_CALL] if tools else [r" \boxed{42}", r" \boxed{7}"]
        self._endings = [
            [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in endings
        ]
        self._lengths = lengths
        self._on_first_call = on_first_call
        self._answered = Counter[Route]()
        self.version = -1

    async def load(self, weights: Path, version: int) -> None:
        """Note the version."""
        self.version = version
        self._answered.clear()

    async def close(self) -> None:
        """Do nothing."""

    async def _sample(self, request: Request) -> Completion:
        """Return lists, as the client of a real server does."""
        if not self._answered:
            self._on_first_call(self.version)
        self._answered[request.route] += 1
        ending = self._endings[self._answered[request.route] % len(self._endings)]
        length = max(len(ending), int(self._rng.integers(*self._lengths, endpoint=True)))
        start = int(self._rng.integers(POOL_TOKENS - length))
        ids = self._ids[start : start + length - len(ending)] + ending
        return Completion(ids, self._logprobs[start : start + length], [self.version] * length)


def words(count: int, rng: np.random.Generator) -> str:
    """Return a text of about so many tokens."""
    common = ["the", "test", "file", "line", "error", "in", "value", "return", "of", "class", "is", "not"]
    return " ".join([common[i] for i in rng.integers(len(common), size=count).tolist()])


def tasks(count: int, tokens: int) -> list[Task]:
    """Return prompts of about so many tokens."""
    rng = np.random.default_rng(0)
    return [Task(f"Task {number}: {words(tokens, rng)}", "42") for number in range(count)]


class Shell:
    """An environment with one tool, which ends after so many turns and pays half of the time."""

    tools = ({"type": "function", "function": BASH},)
    _rng = np.random.default_rng(0)

    def __init__(self, task: Task, turns: int, tokens: int) -> None:
        self._task = task
        self._turns_left = turns
        self._tokens = tokens

    async def reset(self) -> Any:
        """Give the task."""
        return self._task.prompt

    async def step(self, reply: str, calls: list[Any]) -> Turn:
        """Answer the tool call."""
        assert calls, "the gateway must have read the call"
        self._turns_left -= 1
        if self._turns_left == 0:
            return Turn(reward=float(self._rng.integers(2)), done=True)
        return Turn(words(self._tokens, self._rng))


def _forward(scorer: Scorer, samples: Sequence[Sample], *, entropy: bool = False) -> Tensor:
    """Lay the tree out as for the model, and then agree with the sampler."""
    scorer._places(samples)
    logprobs = np.concatenate([np.asarray(sample.logprobs) for sample in samples], dtype=np.float32)
    weight = scorer.model.model.norm.weight[0]
    return torch.from_numpy(logprobs) + 0 * weight  # The loss needs something to take a gradient for.


class InstantRank(RankJob):
    """A real rank, with the real packing, loss and optimizer, around a model that computes nothing."""

    def __call__(self) -> None:
        """Serve, and add this process's peak memory to each update's metrics."""
        start = Worker.start
        update = Updater.update
        at_start = {}

        def measured_start(*arguments: Any) -> None:
            start(*arguments)
            at_start["rank_gib_at_start"] = restart_peak()

        def measured_update(*arguments: Any, **options: Any) -> Metrics:
            return update(*arguments, **options) | at_start | {"rank_gib": peak_gib()}

        with (
            mock.patch.object(Scorer, "forward", _forward),
            mock.patch.object(Worker, "start", measured_start),
            mock.patch.object(Updater, "update", measured_update),
        ):
            super().__call__()
