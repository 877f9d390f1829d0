"""OpenAI's Completions API: a prompt that no chat template touches, and the text that follows it."""

import secrets
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from rlvr.rollout.chat_completions import choice_events, usage_of
from rlvr.rollout.protocol import Answer, PolicyRequest, RequestError


def _as_batch(prompt: Any) -> Any:
    """Put a single prompt, which is a text or a list of token ids, in a list."""
    is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    return [prompt] if isinstance(prompt, str) or is_ids else prompt


class CompletionRequest(PolicyRequest):
    """A request to the Completions API."""

    prompt: Annotated[list[str | list[StrictInt]], BeforeValidator(_as_batch)] = Field(min_length=1)
    echo: bool | None = None
    logprobs: int | None = None
    """How many of the likeliest tokens to list at each place. With 0, only the sampled one is."""
    suffix: str | None = Field(default=None, max_length=0)
    """Refused, since the reply would not lead up to it."""

    def model_post_init(self, _: Any) -> None:
        """Refuse to echo what the gateway does not have."""
        has_ids = not all(isinstance(prompt, str) for prompt in self.prompt)
        if self.echo and (self.wants_logprobs or has_ids):
            raise RequestError("echo: only a prompt's text can be echoed, without logprobs.")

    @property
    def calls(self) -> int:
        """How many calls the request makes."""
        return len(self.prompt) * self.choices

    @property
    def wants_logprobs(self) -> bool:
        """Whether the reply is to list its tokens."""
        return self.logprobs is not None

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        unread = super().unread() | {"top_logprobs": self.logprobs}
        if unread.get("best_of") == self.choices:
            del unread["best_of"]
        return unread


def completion_response(answers: list[Answer], request: CompletionRequest) -> dict[str, Any]:
    """Return the answers as the body of a completion. Those of the first prompt come first."""
    choices = []
    for index, answer in enumerate(answers):
        prompt = request.prompt[index // request.choices]
        prompt_text = prompt if isinstance(prompt, str) else ""
        choices.append(
            {
                "index": index,
                "text": (prompt_text if request.echo else "") + answer.message["content"],
                "logprobs": _logprobs(answer, len(prompt_text)),
                "finish_reason": "length" if answer.call.truncated else "stop",
            }
        )
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": choices,
        "usage": usage_of(answers, request),
    }


def _logprobs(answer: Answer, offset: int) -> dict[str, Any] | None:
    """Return an answer's log-probabilities, if it has them. `offset` is where its text starts."""
    if answer.tokens is None:
        return None
    return {
        "tokens": answer.tokens,
        "token_logprobs": answer.call.logprobs,
        "text_offset": list(accumulate(map(len, answer.tokens[:-1]), initial=offset)),
        "top_logprobs": None,
    }


def completion_events(response: dict[str, Any], request: CompletionRequest) -> Iterator[str]:
    """Yield a finished completion as the server-sent events of a stream, one for each choice."""
    return choice_events(response, response["choices"], request)
