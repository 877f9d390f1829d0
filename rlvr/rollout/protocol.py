"""OpenAI's chat completions, to and from the messages that chat templates take."""

import json
import operator
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PrivateAttr, ValidationError
from pydantic_core import from_json

from rlvr.types import Call, Message, Tool, arrays_of, tool_call


class RequestError(Exception):
    """A refusal, with the status and the code that OpenAI would give."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        }


def _joined(content: Any) -> Any:
    """Make one text of a content's parts."""
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the policy reads only text")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(_joined)]


class _Function(BaseModel, extra="allow"):
    """A function, in a tool's schema, in a call of it, or in `tool_choice`."""

    name: str
    arguments: str | dict[str, Any] = Field(default="", exclude=True)
    strict: bool | None = Field(default=None, exclude=True)


class _Use(BaseModel):
    """What holds a function."""

    type: Literal["function"] = "function"
    id: str = Field(default="", exclude=True)
    function: _Function


class _Message(BaseModel):
    """One message of a request."""

    role: str
    content: Text = ""
    reasoning_content: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_Use] | None = None
    tool_call_id: str | None = None


class _Format(BaseModel):
    """A `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda schema: not schema)


class Body(BaseModel):
    """The body of a request. Its sampling settings are ignored: the trainer must match the run's."""

    model: str = "policy"
    stream: bool | None = None

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        """Read a request, or refuse it."""
        try:
            return cls.model_validate_json(body) if isinstance(body, bytes) else cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise RequestError(f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from error


class ChatRequest(Body):
    """A request for a chat completion."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Use] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Use | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int | None = Field(default=None, ge=1, le=1)
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    stream_options: dict[str, Any] | None = None
    _plain: list[Message] = PrivateAttr(default_factory=list)
    """As many of `plain_messages` as have been made."""

    @property
    def stops(self) -> list[str]:
        """The stop strings."""
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def schemas(self) -> list[Tool]:
        """The tools."""
        return [tool.model_dump() for tool in self.tools or []]

    def plain_messages(self) -> list[Message]:
        """Return the messages as chat templates expect them. Later requests share them, so change none."""
        plain = self._plain
        for message in self.messages[len(plain) :]:
            plain.append(_as_plain(message, plain))
        return list(plain)


class RequestReader:
    """Reads one episode's requests. The messages that a request repeats from the last are not read again."""

    def __init__(self) -> None:
        self._sent: list[Any] = []
        """The last request's messages, as JSON gave them."""
        self._last: ChatRequest | None = None

    def read(self, body: bytes) -> ChatRequest:
        """Read a request, or refuse it."""
        try:
            fields = from_json(body)
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or not isinstance(fields.get("messages"), list):
            return ChatRequest.parse(body)  # This says what is wrong.

        sent = fields["messages"]
        repeated = sum(takewhile(bool, map(operator.eq, sent, self._sent)))
        if self._last:
            fields["messages"] = self._last.messages[:repeated] + sent[repeated:]
        request = ChatRequest.parse(fields)
        if self._last:
            request._plain = self._last._plain[:repeated]
        self._sent = self._sent[:repeated] + sent[repeated:]
        self._last = request
        return request


def _as_plain(message: _Message, before: list[Message]) -> Message:
    """Write one message as chat templates expect it. A tool's result gets the name from its call."""
    role = "system" if message.role == "developer" else message.role
    plain: Message = {"role": role, "content": message.content}
    if message.reasoning_content:
        plain["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        plain["tool_calls"] = [
            tool_call(call.id, call.function.name, parsed(call.function.arguments))
            for call in message.tool_calls
        ]
    if message.role == "tool":
        calls = (call for earlier in reversed(before) for call in reversed(earlier.get("tool_calls", [])))
        names = (call["function"]["name"] for call in calls if call["id"] == message.tool_call_id)
        plain["tool_call_id"] = message.tool_call_id or ""
        plain["name"] = next(names, "")
    return plain


def parsed(arguments: Any) -> Any:
    """Return a tool call's arguments as an object, if they are one."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}")
    return arguments


def on_the_wire(message: Message) -> Message:
    """Write a message as OpenAI does, with its arguments as text."""
    calls = [
        (c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", [])
    ]
    calls = [tool_call(id_, name, json.dumps(given, ensure_ascii=False)) for id_, name, given in calls]
    return message | ({"content": message["content"] or None, "tool_calls": calls} if calls else {})


def chat_response(call: Call, request: ChatRequest) -> dict[str, Any]:
    """Return the reply to a recorded call. Clients know reasoning by one of two names."""
    prompt = len(arrays_of(call).prompt_ids)
    sampled = len(arrays_of(call).sampled_ids)
    message = on_the_wire(call.reply)
    message |= {"reasoning": message["reasoning_content"]} if "reasoning_content" in message else {}
    reason = "tool_calls" if "tool_calls" in message else "length" if call.truncated else "stop"
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def chat_events(response: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """Yield a whole reply as a stream."""
    (choice,) = response["choices"]
    delta, base = dict(choice["message"]), response | {"object": "chat.completion.chunk", "usage": None}
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": response["usage"]})
    yield from (f"data: {json.dumps(base | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
