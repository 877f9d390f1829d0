"""OpenAI's Chat Completions API, translated to and from the plain messages that chat templates take.

A plain message has its content as one string, and the arguments of its tool calls as objects. On the wire,
content may be null or a list of parts, and arguments are JSON text.
"""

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
    """A refused request, with the status and the error body that OpenAI would give."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        }


def _join_parts(content: Any) -> Any:
    """Make one string of a message's content, and refuse parts that are not text, such as images."""
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the policy reads only text")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(_join_parts)]


class _Function(BaseModel, extra="allow"):
    """A function, in a tool's schema, in a call of it, or in `tool_choice`.

    The excluded fields stay out of `model_dump`, and so out of the schema that the policy is shown.
    """

    name: str
    arguments: str | dict[str, Any] = Field(default="", exclude=True)
    strict: bool | None = Field(default=None, exclude=True)


class _FunctionWrapper(BaseModel):
    """A tool, a tool call or a `tool_choice`. OpenAI wraps the function of each in the same way."""

    type: Literal["function"] = "function"
    id: str = Field(default="", exclude=True)
    function: _Function


class _Message(BaseModel):
    """One message of a request."""

    role: str
    content: Text = ""
    reasoning_content: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_FunctionWrapper] | None = None
    tool_call_id: str | None = None


class _ResponseFormat(BaseModel):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda schema: not schema)


class RequestBody(BaseModel):
    """What the requests of both APIs share.

    Sampling settings such as `temperature` are ignored: the trainer's log-probabilities use the run's own.
    """

    model: str = "policy"
    stream: bool | None = None

    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        """Read a request, or raise a `RequestError` that names its first wrong field."""
        try:
            if isinstance(body, bytes):
                return cls.model_validate_json(body)
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "body"
            raise RequestError(f"{field}: {problem['msg']}") from error


class ChatRequest(RequestBody):
    """A request to the Chat Completions API."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_FunctionWrapper] | None = None
    tool_choice: Literal["auto", "none", "required"] | _FunctionWrapper | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    # These two are declared so as to refuse them. If they were ignored, the agent would not notice.
    n: int | None = Field(default=None, ge=1, le=1)
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    stream_options: dict[str, Any] | None = None
    _plain: list[Message] = PrivateAttr(default_factory=list)
    """As many of `plain_messages` as have been made."""

    @property
    def stops(self) -> list[str]:
        """The stop strings, without empty ones."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops or [] if stop]

    @property
    def schemas(self) -> list[Tool]:
        """The tools, as chat templates take them."""
        return [tool.model_dump() for tool in self.tools or []]

    @property
    def wants_json(self) -> bool:
        """Whether the `response_format` asks for JSON."""
        return self.response_format is not None and self.response_format.type != "text"

    def plain_messages(self) -> list[Message]:
        """Return a new list of the plain messages. Later requests share the messages, so change none."""
        plain = self._plain
        for message in self.messages[len(plain) :]:
            plain.append(_to_plain(message, plain))
        return list(plain)


class RequestReader:
    """Reads one episode's chat requests, and validates only the messages that the last did not have.

    Every request brings the whole conversation, so validating all of it would be quadratic in the turns.
    """

    def __init__(self) -> None:
        self._last: ChatRequest | None = None
        self._last_raw_messages: list[Any] = []
        """The last request's messages, as JSON gave them."""

    def read(self, body: bytes) -> ChatRequest:
        """Return what `ChatRequest.parse` would."""
        try:
            fields = from_json(body)
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or not isinstance(fields.get("messages"), list):
            return ChatRequest.parse(body)  # This says what is wrong.

        raw_messages = fields["messages"]
        is_repeated = map(operator.eq, raw_messages, self._last_raw_messages)
        repeated = sum(takewhile(bool, is_repeated))  # No Python runs for each message.
        new_messages = raw_messages[repeated:]

        if self._last is None:
            request = ChatRequest.parse(fields)
        else:
            # Pydantic takes a message that is already a model as it is.
            fields["messages"] = self._last.messages[:repeated] + new_messages
            request = ChatRequest.parse(fields)
            request._plain = self._last._plain[:repeated]

        self._last = request
        # The old copies are kept, because the plain messages share their strings.
        self._last_raw_messages = self._last_raw_messages[:repeated] + new_messages
        return request


def _to_plain(message: _Message, earlier: list[Message]) -> Message:
    """Write one message as chat templates expect it, given the plain messages before it."""
    role = "system" if message.role == "developer" else message.role
    plain: Message = {"role": role, "content": message.content}
    if message.reasoning_content:
        plain["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        plain["tool_calls"] = [
            tool_call(call.id, call.function.name, _parse_arguments(call.function.arguments))
            for call in message.tool_calls
        ]
    if message.role == "tool":
        plain["tool_call_id"] = message.tool_call_id or ""
        plain["name"] = _tool_name(message.tool_call_id, earlier)  # Some templates show it with the result.
    return plain


def _tool_name(call_id: str | None, messages: list[Message]) -> str:
    """Return the tool of the latest call with this id, or an empty name if there is no such call."""
    for message in reversed(messages):
        for call in reversed(message.get("tool_calls", [])):
            if call["id"] == call_id:
                return call["function"]["name"]
    return ""


def _parse_arguments(arguments: Any) -> Any:
    """Parse a tool call's arguments if they are JSON text, and otherwise return them as they are."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}")
    return arguments


def to_openai(message: Message) -> Message:
    """Copy a plain message into the form that it has on the wire."""
    wire_message = dict(message)
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(tool_call(call["id"], call["function"]["name"], arguments))
    if calls:
        wire_message["content"] = message["content"] or None
        wire_message["tool_calls"] = calls
    return wire_message


def chat_response(call: Call, request: ChatRequest) -> dict[str, Any]:
    """Return a recorded call as the body of a chat completion."""
    message = to_openai(call.reply)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]  # Clients know it by either name.

    if "tool_calls" in message:
        finish_reason = "tool_calls"
    elif call.truncated:
        finish_reason = "length"
    else:
        finish_reason = "stop"

    arrays = arrays_of(call)
    prompt_tokens = len(arrays.prompt_ids)
    completion_tokens = len(arrays.sampled_ids)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def chat_events(response: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """Yield a finished chat completion as the server-sent events of a stream, its reply in one delta."""
    (choice,) = response["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]

    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if request.stream_options and request.stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": response["usage"]})

    shared_fields = response | {"object": "chat.completion.chunk", "usage": None}
    for chunk in chunks:
        yield f"data: {json.dumps(shared_fields | chunk)}\n\n"
    yield "data: [DONE]\n\n"
