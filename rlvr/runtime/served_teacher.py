"""A teacher on vLLM replicas of its own.

From its second step on, it starts on a group as soon as that has been rolled out. So it works beside the
rollout, and the loop waits only for the last groups. A conversation is scored once, however many its calls.
"""

import asyncio
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rlvr.engines.base import Route
from rlvr.engines.config import TeacherConfig
from rlvr.engines.pool import Pool
from rlvr.engines.scoring import ScoreRequest, TokenScores
from rlvr.errors import TransientError
from rlvr.models.image_keys import keyed
from rlvr.training.packing import group_by_leaf
from rlvr.types import Call, Group, Progress, arrays_of

REQUESTS_PER_REPLICA = 64
"""The other requests wait here and not at a server, so that a replica which joins late gets its share."""
CHECK_SECONDS = 1.0
"""How often a waiting loop looks whether any replica is still up."""


class _Scoring(NamedTuple):
    """Where a call's scores will be: in these rows of a request's result."""

    request: asyncio.Task[TokenScores]
    rows: slice
    top_k: int


class ServedTeacher:
    """Scores calls on a pool of servers, and keeps each result for as long as its call exists."""

    def __init__(self, folder: Path, config: TeacherConfig, pool: Pool) -> None:
        self.pool = pool
        self._folder = folder
        self._config = config
        self._in_flight_limit = asyncio.Semaphore(REQUESTS_PER_REPLICA * config.replicas)
        self._requests: set[asyncio.Task[TokenScores]] = set()
        self._scorings: dict[int, _Scoring] = {}
        """By the `id` of the call."""
        self._has_been_asked = False
        self._top_k = 0
        """The most that the loop has asked for, and so is likely to ask for again."""

    async def start(self) -> None:
        """Queue the replicas, without waiting for them."""
        await self.pool.load(self._folder, 0)

    def start_scoring(self, group: Group) -> None:
        """Start on a group in the background, once the loop has shown what it asks for."""
        if not self._has_been_asked:
            return
        self._request_missing([call for episode in group.episodes if episode.score for call in episode.calls])

    async def scores(
        self, groups: Sequence[Sequence[Call]], top_k: int, progress: Progress
    ) -> list[TokenScores]:
        """Return the scores of each call's sampled tokens, group after group.

        Raises:
            TransientError: No replica was up for `wait_minutes`.
        """
        self._has_been_asked = True
        self._top_k = max(self._top_k, top_k)
        for calls in groups:
            self._request_missing(calls)

        scorings = [self._scorings[id(call)] for calls in groups for call in calls]
        results = []
        for request, rows, _ in scorings:
            progress(len(results), len(scorings))
            logprobs, top_ids, top_logprobs = await self._wait_for(request)
            results.append(TokenScores(logprobs[rows], top_ids[rows, :top_k], top_logprobs[rows, :top_k]))
        return results

    async def close(self) -> None:
        """Abandon the requests, and end the replicas."""
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self.pool.close()

    def _request_missing(self, group: Sequence[Call]) -> None:
        """Start requests for those of a group's calls that have none, or one for too few tokens."""
        calls = [call for call in group if not self._is_requested(call)]
        arrays = [arrays_of(call) for call in calls]
        sequences = [
            keyed(each.prompt_ids, call.images) + each.sampled_ids
            for each, call in zip(arrays, calls, strict=True)
        ]
        route = Route()  # One server gets the whole group, so that it computes the prompt once.

        for conversation in group_by_leaf(sequences):
            first = min(len(arrays[index].prompt_ids) for index in conversation)
            longest = conversation[-1]
            ids = arrays[longest].prompt_ids + arrays[longest].sampled_ids
            wanted = ScoreRequest(ids, first, self._top_k, route, calls[longest].images)
            request = asyncio.create_task(self._score(wanted))
            self._requests.add(request)
            request.add_done_callback(self._forget)

            for index in conversation:
                call = calls[index]
                rows = slice(len(arrays[index].prompt_ids) - first, len(sequences[index]) - first)
                self._scorings[id(call)] = _Scoring(request, rows, self._top_k)
                weakref.finalize(call, self._scorings.pop, id(call), None)

    def _is_requested(self, call: Call) -> bool:
        """Tell whether a request, finished or not, covers a call."""
        scoring = self._scorings.get(id(call))
        return scoring is not None and scoring.top_k == self._top_k

    def _forget(self, request: asyncio.Task[TokenScores]) -> None:
        """Drop a finished request. Its error counts only if the loop asks for its scores."""
        self._requests.discard(request)
        if not request.cancelled():
            request.exception()

    async def _score(self, request: ScoreRequest) -> TokenScores:
        """Have the pool score one sequence, however long that takes."""
        async with self._in_flight_limit:
            return await self.pool.score(request)

    async def _wait_for(self, request: asyncio.Task[TokenScores]) -> TokenScores:
        """Wait for a request. Only the time in which the loop waits, with no replica up, is limited."""
        while not request.done():
            try:
                await self.pool.wait_until_up()
            except TimeoutError as error:
                raise TransientError(
                    f"No teacher was up within models.teacher.wait_minutes={self._config.wait_minutes:g} "
                    f"({error}). Raise that, or ask for other GPUs with models.teacher.replica, "
                    "and run the same command again."
                ) from None
            await asyncio.wait([request], timeout=CHECK_SECONDS)
        return request.result()
