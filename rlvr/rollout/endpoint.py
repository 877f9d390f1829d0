"""Answer requests from someone else's OpenAI-compatible server, `eval.url`.

Such a server gives no token ids, so its episodes can be evaluated but not trained on.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import openai

from rlvr.content import images_in, with_urls
from rlvr.errors import RunError, first_line
from rlvr.images import Image
from rlvr.rollout.completions import CompletionRequest
from rlvr.rollout.config import EvalConfig
from rlvr.rollout.protocol import Answer, ChatRequest, PolicyRequest, RequestError, to_openai
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, calling_agent, tightest_limit
from rlvr.types import Call, Message, Task
from rlvr.utils.concurrency import all_of
from rlvr.utils.hosted import HostedModel, complaint

log = logging.getLogger(__name__)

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
        self._max_new_tokens = max_new_tokens
        self._warn_once = cache(log.warning)

        assert config.url
        longest_reply = max(max_new_tokens, config.longest_reply)
        seconds = BASE_TIMEOUT_SECONDS + longest_reply / SLOWEST_TOKENS_PER_SECOND
        self._server = HostedModel(
            config.url,
            config.key_variable,
            url_key="eval.url",
            model_key="model.name",
            retries=RETRIES,
            timeout=openai.Timeout(seconds, connect=CONNECT_SECONDS),
        )

    def expect(self, *, first: bool) -> Callable[[], None]:
        """Ignore the notice of a coming request, since the server makes its own batches."""
        return lambda: None

    async def close(self) -> None:
        """Close the connections."""
        await self._server.close()

    async def answer(
        self, session: EpisodeSession, request: ChatRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Forward a request, once for each of its `n` replies, since many servers give only one."""
        if request.is_prefilled:  # A server that does not know prefills would start a new reply in silence.
            raise RequestError("A prefilled reply cannot go to eval.url. Evaluate the model's own files.")
        messages = request.plain_messages()
        wire_messages: Any = [to_openai(message) for message in messages]
        if images_in(messages):
            wire_messages = await asyncio.to_thread(with_urls, wire_messages, Image.data_url)

        async def ask() -> Answer:
            start = time.time()
            with self._explained():
                response = await self._server.chat(
                    messages=wire_messages,
                    max_tokens=self._limit(session, max_tokens),
                    **self._settings(session, request),
                )
                wire_reply = response.choices[0].message.model_dump()
                (reply,) = ChatRequest.parse({"messages": [wire_reply]}).plain_messages()
            if request.is_translated and request.stops and not _stop_fields(response.choices[0]):
                self._warn_once(
                    "eval.url does not name the stop sequence that it met, so stop_reason is end_turn."
                )
            return self._as_answer(request, messages, response, reply, start)

        return await all_of(ask() for _ in range(request.choices))

    async def complete(
        self, session: EpisodeSession, request: CompletionRequest, max_tokens: int | None
    ) -> list[Answer]:
        """Forward a request to the server's own Completions API."""

        async def ask(prompt: str | list[int]) -> Answer:
            start = time.time()
            with self._explained():
                response = await self._server.complete(
                    prompt=prompt,
                    max_tokens=self._limit(session, max_tokens),
                    **self._settings(session, request),
                )
                reply = {"role": "assistant", "content": response.choices[0].text or ""}
            return self._as_answer(request, Task(str(prompt)).messages, response, reply, start)

        return await all_of(ask(prompt) for prompt in request.prompt for _ in range(request.choices))

    async def count_tokens(self, session: EpisodeSession, request: ChatRequest) -> int:
        """Refuse, since only the server has the tokenizer."""
        raise RequestError("Tokens cannot be counted for eval.url. Evaluate the model's own files.")

    def _limit(self, session: EpisodeSession, max_tokens: int | None) -> int:
        """Return the most tokens that a reply may have."""
        return tightest_limit(session.sampling.max_new_tokens or self._max_new_tokens, max_tokens)

    def _settings(self, session: EpisodeSession, request: PolicyRequest) -> dict[str, Any]:
        """Return the evaluation's model and sampling, with the `FORWARDED_FIELDS` that a request has set."""
        sampling = session.sampling
        settings = {"model": self._model, "temperature": sampling.temperature, "top_p": sampling.top_p}
        fields = request.model_dump(include=FORWARDED_FIELDS & type(request).model_fields.keys())
        return settings | {name: value for name, value in fields.items() if value not in (None, [])}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn a failed request into the end of its episode. A `RunError` ends the whole evaluation."""
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            too_long = isinstance(error, openai.BadRequestError) and "context" in complaint(error)
            outcome = "prompt_too_long" if too_long else "failed"
            raise EpisodeEnd(outcome, f"eval.url raised {first_line(error)}") from error

    def _as_answer(
        self, request: PolicyRequest, messages: list[Message], response: Any, reply: Message, start: float
    ) -> Answer:
        """Return the server's response as a call without tokens."""
        choice = response.choices[0]
        if request.wants_logprobs:
            self._warn_once("The gateway ignores `logprobs` with eval.url, whose calls have no tokens.")

        text = reply["content"]
        if "reasoning_content" in reply:
            text = f"<think>{reply['reasoning_content']}</think>{text}"
        call = Call(
            messages=messages,
            text=text,
            prompt_ids=[],
            sampled_ids=[],
            logprobs=[],
            versions=[],
            truncated=choice.finish_reason == "length",
            reply=reply,
            tools=request.schemas if isinstance(request, ChatRequest) else [],
            agent=calling_agent.get() or request.model,
            start=start,
            end=time.time(),
        )
        return Answer(
            call,
            reply,
            prompt_tokens=getattr(response.usage, "prompt_tokens", None) or 0,
            sampled_tokens=getattr(response.usage, "completion_tokens", None) or 0,
            stop=next((stop for stop in _stop_fields(choice) if stop in request.stops), None),
        )


def _stop_fields(choice: Any) -> list[Any]:
    """Return the fields in which vLLM and SGLang name the stop string that they met. OpenAI has none."""
    return [getattr(choice, name) for name in ("stop_reason", "matched_stop") if hasattr(choice, name)]
