"""Put cases to a judge: a few at a time, and each only once."""

import asyncio
from collections import OrderedDict
from typing import Protocol
from weakref import WeakValueDictionary

from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.cases import Case, Verdict
from rlvr.types import digest

CACHED_VERDICTS = 100_000


class Judge(Protocol):
    """A model that gives verdicts."""

    async def decide(self, case: Case) -> Verdict:
        """Return a verdict, or raise."""
        ...

    async def close(self) -> None:
        """Hang up."""
        ...


class JudgeClient:
    """Without `judge.url`, whoever serves the model sets `judge` before the first case."""

    def __init__(self, config: JudgeConfig) -> None:
        self.judge: Judge | None = None
        self.model = config.model or ""
        self._config, self._places = config, asyncio.Semaphore(config.concurrency)
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()
        self._pending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def decide(self, case: Case) -> Verdict:
        """Return a case's verdict. The same case, if it is being heard, is waited for."""
        if not self.judge:
            from rlvr.rewards.judge.remote import RemoteJudge

            self.judge = RemoteJudge(self._config)
        key = digest(case.messages)
        async with self._pending.setdefault(key, asyncio.Lock()):
            if key not in self._verdicts:
                async with self._places:
                    self._verdicts[key] = await self.judge.decide(case)
                if len(self._verdicts) > CACHED_VERDICTS:
                    self._verdicts.popitem(last=False)
            self._verdicts.move_to_end(key)
            return self._verdicts[key]

    async def close(self) -> None:
        """Close the judge."""
        if self.judge:
            await self.judge.close()
