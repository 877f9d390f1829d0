"""A judge on one of our engines. It always reaches a verdict: if its reply has none, one is forced."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import replace

from rlvr.content import images_in
from rlvr.engines.base import Completion, Engine, Request
from rlvr.errors import RunError, TransientError, renamed
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.rewards.config import JUDGE_KEYS, JudgeConfig
from rlvr.rewards.judge.prompt import WITHOUT_IMAGES, JudgePrompt, PromptTooLongError, Verdict

PREFILL = '{"explanation": "'
"""The start of the judge's reply, which we write for it."""
VERDICT_TOKENS = 32
"""Room after the explanation for the rest of the JSON."""


class ServedJudge:
    """A judge that the run serves. It decodes greedily, with thinking off where its template has a switch."""

    def __init__(self, model: ModelFiles, config: JudgeConfig, make_engine: Callable[[int], Engine]) -> None:
        """Make the engine, without loading it. `make_engine` takes the most tokens that a sequence has."""
        with renamed(JUDGE_KEYS):
            self._chat = ChatFormat(model, config)
        self._folder = model.folder
        self._config = config
        self._loaded = False
        self.engine = make_engine(self._chat.max_prompt_tokens + self._chat.max_new_tokens)

    async def wake(self) -> None:
        """Load the model the first time. Later, have a colocated engine take the GPUs back."""
        if not self._loaded or self.engine.colocated:
            with renamed(JUDGE_KEYS):
                await self.engine.load(self._folder, 0)
        self._loaded = True

    async def decide(self, prompt: JudgePrompt) -> Verdict:
        """Return the model's verdict, forcing one if its reply has none."""
        chat = self._chat
        has_images = bool(images_in(prompt.messages))
        if has_images and not chat.images:
            raise RunError(f"judge.model: {chat.name} is given no images. {WITHOUT_IMAGES}")
        text = chat.text(prompt.messages, enable_thinking=False)
        # An image of a new size takes the processor some time.
        prompt_ids = await asyncio.to_thread(chat.ids, text) if has_images else chat.ids(text)
        prompt_ids += chat.encode(PREFILL)
        room = chat.max_prompt_tokens - VERDICT_TOKENS
        if len(prompt_ids) > room:
            raise PromptTooLongError(
                f"the judge's prompt has {len(prompt_ids)} tokens, and judge.max_prompt_tokens leaves {room}"
            )

        images = chat.placed_images(text, prompt_ids)
        request = Request(
            prompt_ids, chat.max_new_tokens, temperature=0.0, seed=0, stop_ids=chat.stop_ids, images=images
        )
        completion = await self._generate(request)
        reply_ids = [token for token in completion.ids if token not in chat.stop_ids]

        verdict = prompt.read_verdict(PREFILL + chat.decode(reply_ids))
        if verdict:
            return verdict
        return await self._force_verdict(prompt, request, prompt_ids, reply_ids)

    async def close(self) -> None:
        """Close the engine."""
        await self.engine.close()

    async def _force_verdict(
        self, prompt: JudgePrompt, request: Request, prompt_ids: list[int], reply_ids: list[int]
    ) -> Verdict:
        """Keep a reply's explanation, write the JSON up to the verdict, and let the model pick one token."""
        chat = self._chat
        # The explanation ends at a quote that is followed by `, "FIELD` or by `}`.
        explanation_end = rf'"\s*(?:,\s*"{prompt.field}|\}})'
        explanation = re.split(explanation_end, chat.decode(reply_ids))[0]
        explanation_ids = list(reply_ids)
        while len(chat.decode(explanation_ids)) > len(explanation):
            explanation_ids.pop()

        # The endings, such as `", "correct": true`, share their first tokens. The next one decides.
        endings = [chat.encode(f'", "{prompt.field}": {json.dumps(option)}') for option in prompt.options]
        shared = _first_difference(endings)
        option_by_token = {}
        for ending, option in zip(endings, prompt.options, strict=True):
            option_by_token[ending[shared]] = option

        forced = replace(
            request,
            prompt_ids=prompt_ids + explanation_ids + endings[0][:shared],
            max_tokens=1,
            allowed_ids=frozenset(option_by_token),
        )
        choice = await self._generate(forced)
        return Verdict(option_by_token[choice.ids[0]], explanation.strip())

    async def _generate(self, request: Request) -> Completion:
        """Sample a completion. A server that is still queued is waited for, up to `judge.wait_minutes`."""
        try:
            with renamed(JUDGE_KEYS):
                return await self.engine.generate(request)
        except TimeoutError as error:
            raise TransientError(
                f"No judge was up within judge.wait_minutes={self._config.wait_minutes:g} ({error}). "
                "Raise that, or ask for other GPUs with judge.replica, and run the same command again."
            ) from None


def _first_difference(sequences: list[list[int]]) -> int:
    """Return the first position at which the sequences do not all have the same token."""
    columns = zip(*sequences, strict=False)
    return next(position for position, tokens in enumerate(columns) if len(set(tokens)) > 1)
