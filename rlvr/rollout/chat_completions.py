"""Write the policy's answers as a chat completion of OpenAI's, whole or as a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from rlvr.rollout.protocol import Answer, ChatRequest, PolicyRequest, to_openai


def chat_response(answers: list[Answer], request: ChatRequest) -> dict[str, Any]:
    """Return the answers to a request as the body of a chat completion."""
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(index, answer) for index, answer in enumerate(answers)],
        "usage": usage_of(answers, request),
    }


def _choice(index: int, answer: Answer) -> dict[str, Any]:
    """Return an answer as one choice of a chat completion."""
    message = to_openai(answer.message)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]  # Clients know it by either name.

    if "tool_calls" in message:
        finish_reason = "tool_calls"
    elif answer.call.truncated:
        finish_reason = "length"
    else:
        finish_reason = "stop"

    logprobs = {"content": token_logprobs(answer), "refusal": None} if answer.tokens else None
    return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason}


def token_logprobs(answer: Answer) -> list[dict[str, Any]]:
    """Return an entry for each sampled token, or none if the request did not ask for them."""
    if answer.tokens is None:
        return []
    entries = []
    for token, logprob in zip(answer.tokens, answer.call.logprobs, strict=True):
        is_whole = "\N{REPLACEMENT CHARACTER}" not in token  # A token may hold only a part of a character.
        token_bytes = list(token.encode()) if is_whole else None
        entries.append({"token": token, "logprob": logprob, "bytes": token_bytes, "top_logprobs": []})
    return entries


def usage_of(answers: list[Answer], request: PolicyRequest) -> dict[str, int]:
    """Count the tokens of the answers to a request. A prompt counts once, however many replies it has."""
    prompt_tokens = sum(answer.prompt_tokens for answer in answers[:: request.choices])
    completion_tokens = sum(answer.sampled_tokens for answer in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def chat_events(response: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """Yield a finished chat completion as the server-sent events of a stream, each reply in one delta."""
    parts = []
    for choice in response["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]

        empty = {"index": choice["index"], "delta": {}, "finish_reason": None}
        parts.append(empty | {"delta": delta})
        # OpenAI's client may count the log-probabilities of a choice's first part twice.
        parts.append(empty | {"logprobs": choice["logprobs"], "finish_reason": choice["finish_reason"]})
    return choice_events(response | {"object": "chat.completion.chunk"}, parts, request)


def choice_events(response: dict[str, Any], parts: list[Any], request: PolicyRequest) -> Iterator[str]:
    """Yield a server-sent event for each part of a choice, and then those that end the stream."""
    chunks = [{"choices": [part], "usage": None} for part in parts]
    if request.stream_options and request.stream_options.get("include_usage"):
        chunks.append({"choices": []})

    for chunk in chunks:
        yield f"data: {json.dumps(response | chunk)}\n\n"
    yield "data: [DONE]\n\n"
