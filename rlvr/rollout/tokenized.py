"""Reuse the ids of one prompt for the next, where their texts start alike."""

from dataclasses import dataclass, field

import numpy as np

from rlvr.models.chat import ChatFormat
from rlvr.tokens import TokenArray


@dataclass(frozen=True)
class Tokenized:
    """A template's text, and the ids that `ChatFormat.ids` gives for it."""

    text: str = ""
    ids: TokenArray = field(default_factory=TokenArray)

    def reuse(self, chat: ChatFormat, text: str) -> tuple[TokenArray, str]:
        """Return the ids that another text is known to start with, and the text that is left to tokenize.

        No token reaches across a special one, so the ids before the last stop token hold whatever follows it.
        """
        ids = np.asarray(self.ids)
        stops = np.flatnonzero(np.isin(ids, list(chat.special_stops)))
        if len(stops) == 0:
            return TokenArray(), text

        stop_index = int(stops[-1])
        stop_text = chat.special_stops[ids[stop_index]]
        stop_offset = self.text.rfind(stop_text)
        if stop_offset < 0 or not text.startswith(self.text[: stop_offset + len(stop_text)]):
            return TokenArray(), text
        return self.ids[:stop_index], text[stop_offset:]
