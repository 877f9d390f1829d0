"""Answer requests from someone else's OpenAI-compatible server, `eval.url`.

Such a server gives no token ids, so its episodes can be evaluated but not trained on.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import openai

from rlvr.errors import RunError, first_line
from rlvr.rollout.config import EvalConfig
from rlvr.rollout.protocol import ChatRequest, to_openai
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, calling_agent, tightest_limit
from rlvr.types import Call

RETRIES = 5
CONNECT_SECONDS = 10
BASE_TIMEOUT_SECONDS = 600
SLOWEST_TOKENS_PER_SECOND = 5
"""The timeout grows with the longest reply. Otherwise it would take just the hard tasks out of the score."""
FORWARDED_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "response_format", "stop"}
"""What the agent decides. The model and the sampling settings are the evaluation's."""


class Endpoint:
    """A gateway backend that forwards requests. It backs off and retries after a timeout, a 429 or a 5xx."""

    def __init__(self, model: str, config: EvalConfig, max_new_tokens: int) -> None:
        self._model = model
        self._config = config
        self._max_new_tokens = max_new_tokens

        # Given no key, the client would send OPENAI_API_KEY to this other host.
        key = os.environ.get(config.key_variable) or "none"
        longest_reply = max(max_new_tokens, config.longest_reply)
        seconds = BASE_TIMEOUT_SECONDS + longest_reply / SLOWEST_TOKENS_PER_SECOND
        self._client = openai.AsyncOpenAI(
            base_url=config.url,
            api_key=key,
            max_retries=RETRIES,
            timeout=openai.Timeout(seconds, connect=CONNECT_SECONDS),
        )

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Ignore the notice of a coming request, since the server makes its own batches."""
        return lambda: None

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    async def answer(self, session: EpisodeSession, request: ChatRequest, max_tokens: int | None) -> Call:
        """Forward a request with the evaluation's sampling settings, and return a call without tokens."""
        start = time.time()
        messages = request.plain_messages()
        wire_messages: Any = [to_openai(message) for message in messages]
        sampling = session.sampling
        try:
            response = await self._client.chat.completions.create(
                model=self._model,
                messages=wire_messages,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                max_completion_tokens=tightest_limit(
                    sampling.max_new_tokens or self._max_new_tokens, max_tokens
                ),
                **_forwarded_fields(request),
            )
            choice = response.choices[0]
            (reply,) = ChatRequest.parse({"messages": [choice.message.model_dump()]}).plain_messages()
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            # Every other episode would get the same answer, so this stops the evaluation.
            raise RunError(
                f"eval.url answered {error.status_code}. Check model.name, that the URL ends in /v1, "
                f"and that its key is in the variable {self._config.key_variable}."
            ) from None
        except Exception as error:
            too_long = isinstance(error, openai.BadRequestError) and "context" in error.message
            outcome = "prompt_too_long" if too_long else "failed"
            raise EpisodeEnd(outcome, f"eval.url raised {first_line(error)}") from error

        text = reply["content"]
        if "reasoning_content" in reply:
            text = f"<think>{reply['reasoning_content']}</think>{text}"
        return Call(
            messages=messages,
            text=text,
            prompt_ids=[],
            sampled_ids=[],
            logprobs=[],
            versions=[],
            truncated=choice.finish_reason == "length",
            reply=reply,
            tools=request.schemas,
            agent=calling_agent.get() or request.model,
            start=start,
            end=time.time(),
        )


def _forwarded_fields(request: ChatRequest) -> dict[str, Any]:
    """Return those of the `FORWARDED_FIELDS` that a request has set."""
    fields = request.model_dump(include=FORWARDED_FIELDS)
    return {name: value for name, value in fields.items() if value not in (None, [])}
