"""Answer a request from someone else's OpenAI-compatible server. That gives no ids, so it only evaluates."""

import os
import time
from collections.abc import Callable
from typing import Any

import openai

from rlvr.errors import RunError, first_line
from rlvr.rollout.config import EvalConfig
from rlvr.rollout.protocol import ChatRequest, on_the_wire
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, speaker
from rlvr.types import Call

RETRIES = 5
SLOWEST = 5
"""Tokens a second. A timeout on long replies would take just the hard tasks out of the accuracy."""


class Endpoint:
    """The client backs off and repeats after a timeout, a 429 or a 5xx."""

    def __init__(self, model: str, config: EvalConfig, max_new_tokens: int) -> None:
        self._model, self._config, self._max_new_tokens = model, config, max_new_tokens
        key = os.environ.get(config.key_variable) or "none"  # never OpenAI's own, for another host
        timeout = openai.Timeout(600 + max(max_new_tokens, config.longest_reply) / SLOWEST, connect=10)
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=key, max_retries=RETRIES, timeout=timeout
        )

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Do nothing: the server makes its own batches."""
        return lambda: None

    async def close(self) -> None:
        """End the connections."""
        await self._client.close()

    async def answer(self, line: EpisodeSession, request: ChatRequest, most: int | None) -> Call:
        """Pass a request on, with the evaluation's sampling."""
        messages, start, sampling = request.plain_messages(), time.time(), line.sampling
        passed = {"tools", "tool_choice", "parallel_tool_calls", "response_format", "stop"}
        sent: Any = [on_the_wire(message) for message in messages]
        try:
            response = await self._client.chat.completions.create(
                model=self._model,
                messages=sent,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                max_completion_tokens=min(
                    filter(None, [sampling.max_new_tokens or self._max_new_tokens, most])
                ),
                **{k: v for k, v in request.model_dump(include=passed).items() if v not in (None, [])},
            )
            choice = response.choices[0]
            (reply,) = ChatRequest.parse({"messages": [choice.message.model_dump()]}).plain_messages()
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise RunError(
                f"eval.url answered {error.status_code}. Check model.name, that the URL ends in /v1, "
                f"and that its key is in the variable {self._config.key_variable}."
            ) from None
        except Exception as error:
            too_long = isinstance(error, openai.BadRequestError) and "context" in error.message
            raise EpisodeEnd(
                "prompt_too_long" if too_long else "failed", f"eval.url raised {first_line(error)}"
            ) from error
        cut, agent = choice.finish_reason == "length", speaker.get() or request.model
        thinking = f"<think>{reply['reasoning_content']}</think>" if "reasoning_content" in reply else ""
        return Call(
            messages,
            thinking + reply["content"],
            [],
            [],
            [],
            [],
            cut,
            reply,
            request.schemas,
            agent,
            start,
            time.time(),
        )
