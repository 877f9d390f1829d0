"""Tokenize prompts without holding the event loop up, and once for all the episodes of a group."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from rlvr.models.chat import ChatFormat
from rlvr.rollout.history import Prompt
from rlvr.tokens import TokenArray

LONG_CHARACTERS = 8000
"""A longer text takes several milliseconds, and goes to a thread, where the tokenizer releases the GIL."""
RECENT_TEXTS = 64
"""The size of the cache. It can be small, since a group's episodes ask at about the same time."""


class PromptEncoder:
    """Tokenizes the new text of prompts, with a cache of recent texts and a thread for long ones.

    Equal texts give the same array, so a group's prompt is also stored, and sent to the ranks, only once.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._thread = ThreadPoolExecutor(1, "tokenize")
        self._last_queued: Future[TokenArray] | None = None
        self._encode = lru_cache(RECENT_TEXTS)(self._encode_anew)

    async def new_ids(self, prompt: Prompt) -> TokenArray:
        """Return the ids that follow a prompt's `known_ids`."""
        ids = await self.ids(prompt.new_text)
        return ids[1:] if prompt.repeats_stop else ids

    async def ids(self, text: str) -> TokenArray:
        """Return what `ChatFormat.ids` would."""
        result = self._encode(text)
        if isinstance(result, Future):
            return await asyncio.shield(asyncio.wrap_future(result))  # Others may be waiting for it too.
        return result

    def close(self) -> None:
        """End the thread."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _encode_anew(self, text: str) -> TokenArray | Future[TokenArray]:
        """Tokenize a short text at once, or queue one that is long or has images for the thread."""
        # The tokenizer takes one text at a time, so beside the thread even a short one would block the loop.
        thread_is_idle = self._last_queued is None or self._last_queued.done()
        is_quick = len(text) <= LONG_CHARACTERS and not self._chat.has_images(text)
        if is_quick and thread_is_idle:
            return self._ids(text)
        self._last_queued = self._thread.submit(self._ids, text)
        return self._last_queued

    def _ids(self, text: str) -> TokenArray:
        """Tokenize a text in the calling thread."""
        return TokenArray.of(self._chat.ids(text))
