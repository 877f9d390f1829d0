"""Name the user's code that blocks the event loop, and keep a blocking agent from hanging the run.

The gateway answers from the loop that async agents run on. So an agent that calls it there with a
synchronous client waits for ever, and no timer of the loop's can end that.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from rlvr.errors import RunError
from rlvr.rollout.clock import clock_of
from rlvr.rollout.session import EpisodeSession
from rlvr.utils import stalls
from rlvr.utils.stalls import AnyTask, LoopWatch, Stall

log = logging.getLogger(__name__)

PEEK_BYTES = 1024
"""Enough for the first line of a request, which has its URL."""


class Listener(socket.socket):
    """A socket that listens on a free loopback port, and can tell who is waiting while its server cannot."""

    def __init__(self) -> None:
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen()
        self.setblocking(False)
        self._taken: deque[tuple[socket.socket, Any]] = deque()
        """The connections that `has_request_for` has accepted, and the server has yet to get."""

    def accept(self) -> tuple[socket.socket, Any]:
        """Give the server its next connection."""
        return self._taken.popleft() if self._taken else super().accept()

    def has_request_for(self, token: str) -> bool:
        """Tell whether a request to an episode's URL has come on a connection that the server has not seen.

        Such a request is not from an async client, since the loop would have accepted while that connected.
        """
        taken_before = len(self._taken)
        with suppress(OSError):
            while True:
                self._taken.append(super().accept())
        if len(self._taken) > taken_before:
            # The server calls `accept` only while a connection is waiting, so an empty one is left for it.
            with suppress(OSError):
                socket.create_connection(self.getsockname(), timeout=1).close()

        for connection, _ in self._taken.copy():
            with suppress(OSError):
                if token.encode() in connection.recv(PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                    return True
        return False


class BlockedLoopWatch(LoopWatch):
    """Warns of each line that blocks, ends an episode that blocks past its limit, and stops at a deadlock.

    Args:
        listener: The gateway's socket.
        sessions: The gateway's open sessions, by the token in their URL.
        max_episode_seconds: The time limit of an episode.
    """

    def __init__(
        self, listener: Listener, sessions: Mapping[str, EpisodeSession], max_episode_seconds: float
    ) -> None:
        super().__init__(self._check)
        self._listener = listener
        self._sessions = sessions
        self._max_episode_seconds = max_episode_seconds
        self._named: set[str] = set()
        self._deadlocked = False

    def _check(self, stall: Stall) -> None:
        """Do what a stall calls for. This runs in the watch's thread."""
        if self._deadlocked and stall.place:  # The other episodes that are ready would each block in turn.
            self.interrupt(_cancel_agent)
        if self._deadlocked or not stall.place or not stall.task:
            return

        if stall.task_seconds >= stalls.PATIENCE_SECONDS and self._waits_for_gateway(stall.task):
            self._deadlocked = True
            self.loop.call_soon_threadsafe(self._stop_run, stall.place)
            return

        seconds_here = stall.seconds_at.get(stall.place, 0.0)
        if seconds_here >= stalls.PATIENCE_SECONDS and stall.place not in self._named:
            self._named.add(stall.place)
            log.warning(
                f"{stall.place} blocks the event loop, so every episode waits for it. Move that work into "
                "`await asyncio.to_thread(...)`, or into a plain function that the run calls in a thread."
            )

        clock = clock_of(stall.task)
        if clock and stall.task_seconds > self._max_episode_seconds:
            self.loop.call_soon_threadsafe(clock.expire)
            self.interrupt(partial(_cancel_only, stall.task))

    def _waits_for_gateway(self, task: AnyTask) -> bool:
        """Tell whether the gateway has a request from the very episode whose task holds the loop."""
        clock = clock_of(task)
        for token, session in dict(self._sessions).items():
            if session.clock is clock:
                return self._listener.has_request_for(token)
        return False

    def _stop_run(self, place: str) -> None:
        """End every episode with the error that explains the deadlock."""
        error = RunError(
            f"{place} waits for the policy while it blocks the event loop that must answer. "
            "Make the agent a plain `def solve(client, task)`, which runs in a thread, or await the call."
        )
        for session in self._sessions.values():
            session.end(error)


def _cancel_agent(task: AnyTask) -> None:
    """Interrupt a task if it works for an episode."""
    if clock_of(task):
        raise asyncio.CancelledError


def _cancel_only(culprit: AnyTask, task: AnyTask) -> None:
    """Interrupt a task if it is the culprit."""
    if task is culprit:
        raise asyncio.CancelledError
