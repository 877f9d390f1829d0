"""Send prompts to a judge: a bounded number at a time, and each distinct prompt only once."""

import asyncio
from collections import OrderedDict
from typing import Protocol
from weakref import WeakValueDictionary

from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.prompt import JudgePrompt, Verdict
from rlvr.types import digest

CACHED_VERDICTS = 100_000


class Judge(Protocol):
    """A model that gives verdicts: a `RemoteJudge` or a `ServedJudge`."""

    async def decide(self, prompt: JudgePrompt) -> Verdict:
        """Return the verdict on a prompt, or raise if there is none."""
        ...

    async def close(self) -> None:
        """Release the connection or the engine."""
        ...


class JudgeClient:
    """Stands between the rewards and a judge. It limits concurrency, and keeps an LRU cache of verdicts.

    With `judge.url` it connects by itself. Without, whoever serves the model must set `judge` first.
    """

    def __init__(self, config: JudgeConfig) -> None:
        self.judge: Judge | None = None
        self.model = config.model or ""
        self._config = config
        self._slots = asyncio.Semaphore(config.concurrency)
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()
        # Weak, so that a prompt's lock goes away with the last caller that uses it.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def decide(self, prompt: JudgePrompt) -> Verdict:
        """Return the verdict on a prompt. If the judge is already working on an equal one, wait for that."""
        if not self.judge:
            from rlvr.rewards.judge.remote import RemoteJudge

            self.judge = RemoteJudge(self._config)

        key = digest(prompt.messages)
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._verdicts:
                async with self._slots:
                    self._verdicts[key] = await self.judge.decide(prompt)
                if len(self._verdicts) > CACHED_VERDICTS:
                    self._verdicts.popitem(last=False)
            self._verdicts.move_to_end(key)
            return self._verdicts[key]

    async def close(self) -> None:
        """Close the judge."""
        if self.judge:
            await self.judge.close()
