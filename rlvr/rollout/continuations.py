"""Reuse the sampled ids where an agent has the policy go on from text that it has just written.

`History` does that for whole turns. This is for text that no template closes: a prompt of the Completions
API, or a reply that was cut short and comes back as a prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from rlvr.models.chat import ChatFormat
from rlvr.rollout.encoder import PromptEncoder
from rlvr.rollout.protocol import RequestError
from rlvr.tokens import TokenArray
from rlvr.types import Call, Message, Task

CONTEXT_TOKENS = 4
"""Enough to hold the last character of a text, even at one token for each byte."""


@dataclass(frozen=True)
class Written:
    """The text that ends with a call's reply. Keeping each text, and not its hash, would be quadratic."""

    call: Call
    ids: TokenArray
    """The text's ids, which end with the sampled ones, less any stop token."""
    characters: int
    text_hash: int


class Continuations:
    """The texts of one episode that a later request may go on from.

    A text's `context` is what the chat template wrote before it, which is empty for a plain prompt.
    """

    def __init__(self) -> None:
        self._by_context: dict[int, list[Written]] = {}

    def add(self, context: str, text: str, ids: TokenArray, call: Call) -> None:
        """Remember a text that ends with a call's reply."""
        if call.text:
            self._by_context.setdefault(hash(context), []).append(Written(call, ids, len(text), hash(text)))

    def find(self, context: str, text: str) -> Written | None:
        """Return the longest of the remembered texts that a new one starts with, if there is any."""
        candidates = self._by_context.get(hash(context), [])
        for written in sorted(candidates, key=lambda written: written.characters, reverse=True):
            if hash(text[: written.characters]) == written.text_hash:
                return written
        return None


class TextEncoder:
    """Tokenizes prefills and plain prompts."""

    def __init__(self, chat: ChatFormat, encoder: PromptEncoder) -> None:
        self._chat = chat
        self._encoder = encoder
        first_id = chat.tokenizer.encode("a")[0]
        self._bos = TokenArray.of([first_id] if first_id == chat.tokenizer.bos_token_id else [])
        """The BOS, if the tokenizer starts a plain text with one."""

    async def ids(self, text: str, written: Written | None) -> TokenArray:
        """Tokenize a text, but keep the ids of the start of it that the policy has `written`."""
        if not text:
            return TokenArray()
        if written:
            rest = text[written.characters :]
            rest_ids = await self._encoder.ids(rest)
            # Some tokenizers put a space before any text that they are given.
            if text_after(self._chat, written.ids, rest_ids.tolist(), special=True) == rest:
                return written.ids + rest_ids
        return await self._encoder.ids(text)

    async def plain_prompt(
        self, earlier: Continuations, prompt: str | list[int]
    ) -> tuple[TokenArray, list[Message]]:
        """Return the ids of a plain prompt, and the messages that stand for it in the records."""
        tokenizer = self._chat.tokenizer
        if not prompt:
            raise RequestError("prompt: it is empty.")
        if not isinstance(prompt, str):
            if min(prompt) < 0 or max(prompt) >= len(tokenizer):
                raise RequestError(f"prompt: {self._chat.name} has token ids from 0 to {len(tokenizer) - 1}.")
            self._refuse_placeholder(prompt)
            return TokenArray.of(prompt), Task(tokenizer.decode(prompt)).messages

        written = earlier.find("", prompt)
        ids = await self.ids(prompt, written)
        self._refuse_placeholder(ids[len(written.ids) :] if written else ids)
        if not ids.starts_with(self._bos):
            ids = self._bos + ids
        if not written:
            return ids, Task(prompt).messages

        # As a conversation, a prompt that grows is kept and stored once.
        reply = {"role": "assistant", "content": written.call.text}
        return ids, [*written.call.messages, reply, *Task(prompt[written.characters :]).messages]

    def _refuse_placeholder(self, ids: Sequence[int]) -> None:
        """Refuse a plain prompt with an image's token, since no image comes with it."""
        if self._chat.has_placeholder(ids):
            raise RequestError("prompt: it has the token of an image. Send images to chat/completions.")


def text_after(chat: ChatFormat, before: TokenArray, ids: list[int], *, special: bool = False) -> str:
    """Return the text that some ids add to others. SentencePiece drops a space at the start of a text."""
    tail = before[-CONTEXT_TOKENS:].tolist()
    decode = chat.tokenizer.decode if special else chat.decode
    whole = decode(tail + ids)
    start = decode(tail)
    return whole[len(start) :] if whole.startswith(start) else decode(ids)
