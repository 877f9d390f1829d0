"""Tokenize prompts, without doing again what they share with the ones before."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from rlvr.engines.chat import ChatFormat
from rlvr.rollout.history import Prompt
from rlvr.tokens import TokenArray

LONG_CHARACTERS = 8000
"""A longer text takes several milliseconds, and goes to a thread, where the tokenizer releases the GIL."""
RECENT_TEXTS = 64
"""A group's episodes ask at about the same time."""


class PromptEncoder:
    """Tokenizes for the gateway, without holding the event loop up.

    Equal texts give the same array, so a group's prompt is also stored, and sent to the ranks, once.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._thread = ThreadPoolExecutor(1, "tokenize")
        self._encode = lru_cache(RECENT_TEXTS)(self._encode_anew)

    async def new_ids(self, prompt: Prompt) -> TokenArray:
        """Return the ids that follow a prompt's `known_ids`."""
        result = self._encode(prompt.new_text)
        if isinstance(result, Future):
            result = await asyncio.shield(asyncio.wrap_future(result))  # Others may be waiting for it too.
        return result[1:] if prompt.repeats_stop else result

    def close(self) -> None:
        """End the thread."""
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _encode_anew(self, text: str) -> TokenArray | Future[TokenArray]:
        """Tokenize a short text, or start on a long one."""
        if len(text) <= LONG_CHARACTERS:
            return self._ids(text)
        return self._thread.submit(self._ids, text)

    def _ids(self, text: str) -> TokenArray:
        """Tokenize."""
        return TokenArray.of(self._chat.ids(text))


class GrowingTextEncoder:
    """Tokenizes the prompts of one demonstration's turns, each of which usually starts with the last.

    No token reaches across a special one, so the ids before the last stop token hold for a longer text too.
    """

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._known_ids = TokenArray()
        self._known_text = ""
        self._stop = ""
        """The stop token that followed the known text."""

    def ids(self, text: str) -> TokenArray:
        """Return what `ChatFormat.ids` would."""
        if not text.startswith(self._known_text + self._stop):
            self._known_ids = TokenArray()
            self._known_text = ""
        rest = text[len(self._known_text) :]
        rest_ids = self._chat.ids(rest)
        whole = self._known_ids + rest_ids

        stops = [place for place, token in enumerate(rest_ids) if token in self._chat.special_stops]
        if stops:
            self._stop = self._chat.special_stops[rest_ids[stops[-1]]]
            self._known_text = text[: text.rindex(self._stop)]
            self._known_ids = whole[: len(self._known_ids) + stops[-1]]
        return whole
