"""A judge on one of our engines. It explains freely, and is then left no token but a verdict."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from rlvr.engines.base import Completion, Engine, Request
from rlvr.errors import RunError, renamed
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.rewards.base import UnusableError
from rlvr.rewards.config import JUDGE_KEYS, JudgeConfig
from rlvr.rewards.judge.cases import Case, Verdict

OPENING = '{"explanation": "'
VERDICT_TOKENS = 32
"""Room after the explanation for the rest of the JSON."""


class ServedJudge:
    """Decodes greedily, with the model's thinking off where its template has a switch."""

    def __init__(self, model: ModelFiles, config: JudgeConfig, make_engine: Callable[[int], Engine]) -> None:
        with renamed(JUDGE_KEYS):
            self._chat = ChatFormat(model, config)
        self._folder, self._config, self._loaded = model.folder, config, False
        self.engine = make_engine(self._chat.max_prompt_tokens + self._chat.max_new_tokens)

    async def wake(self) -> None:
        """Load the model the first time. Later, take the GPUs back from the trainer."""
        if not self._loaded or self.engine.colocated:
            with renamed(JUDGE_KEYS):
                await self.engine.load(self._folder, 0)
        self._loaded = True

    async def decide(self, case: Case) -> Verdict:
        """Return the model's verdict, forcing one if its reply has none."""
        chat = self._chat
        prompt = chat.render(case.messages, enable_thinking=False) + chat.encode(OPENING)
        if len(prompt) > (room := chat.max_prompt_tokens - VERDICT_TOKENS):
            raise UnusableError(
                f"the case has {len(prompt)} tokens, and judge.max_prompt_tokens leaves {room}"
            )
        request = Request(prompt, chat.max_new_tokens, 0.0, 0, chat.stop_ids)
        ids = [token for token in (await self._generate(request)).ids if token not in chat.stop_ids]
        if verdict := case.read(OPENING + chat.decode(ids)):
            return verdict
        explanation = re.split(rf'"\s*(?:,\s*"{case.field}|\}})', chat.decode(ids))[0]
        while len(chat.decode(ids)) > len(explanation):
            ids.pop()
        endings = [chat.encode(f'", "{case.field}": {json.dumps(option)}') for option in case.options]
        shared = next(i for i, column in enumerate(zip(*endings, strict=False)) if len(set(column)) > 1)
        options = {ending[shared]: option for ending, option in zip(endings, case.options, strict=True)}
        forced = replace(request, prompt_ids=prompt + ids + endings[0][:shared], max_tokens=1)
        choice = await self._generate(replace(forced, allowed_ids=frozenset(options)))
        return Verdict(options[choice.ids[0]], explanation.strip())

    async def close(self) -> None:
        """Close the engine."""
        await self.engine.close()

    async def _generate(self, request: Request) -> Completion:
        """Sample. A server that is still queued is waited for, up to a limit."""
        try:
            with renamed(JUDGE_KEYS):
                return await self.engine.generate(request)
        except TimeoutError as error:
            raise RunError(
                f"No judge was up within judge.wait_minutes={self._config.wait_minutes:g} ({error}). "
                "Raise that, or ask for other GPUs with judge.replica, and run the same command again."
            ) from None
