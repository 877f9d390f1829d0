"""OpenAI's chat requests and messages, translated to and from the plain messages that chat templates take.

A plain message has its content as one string, unless it has images, and the arguments of its tool calls as
objects. On the wire, content may be null or a list of parts, and arguments are JSON text.
"""

import json
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PrivateAttr, ValidationError
from pydantic_core import from_json

from rlvr.content import content_of, url_of
from rlvr.images import ImageUrl
from rlvr.types import Call, Message, Tool, tool_call

MAX_CHOICES = 128
"""The highest `n`, as at OpenAI."""


class RequestError(Exception):
    """A refused request, with the status and the error body that OpenAI would give."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        }


@dataclass(frozen=True)
class Answer:
    """A call, and what the agent is told of it."""

    call: Call
    message: Message
    """The reply, without any start that the agent gave it."""
    prompt_tokens: int
    sampled_tokens: int
    stop: str | None = None
    """The stop string that ended the reply, if one did."""
    tokens: list[str] | None = None
    """The text of each sampled token, if the request asks for log-probabilities and the call has them."""


class Fields(BaseModel, extra="allow"):
    """A request, or a part of one. It keeps the fields that it does not declare, for `rollout.ignored`."""

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        return dict(self.model_extra or {})


def is_empty(value: Any) -> bool:
    """Tell whether a field's value asks for nothing. 0 and false do ask for something."""
    return value in (None, "", [], {})


def unread_in(name: str, parts: Sequence[Fields | None]) -> dict[str, Any]:
    """Return the unread fields of some parts of a request, each named as `NAME.FIELD`."""
    unread = {}
    for part in filter(None, parts):
        unread |= {f"{name}.{key}": value for key, value in part.unread().items() if not is_empty(value)}
    return unread


def _join_parts(content: Any) -> Any:
    """Join the texts of a content, and refuse any other part but an image that the gateway has loaded."""
    if not isinstance(content, list):
        if content and not isinstance(content, str):
            raise ValueError("give a text or a list of parts")
        return content or ""

    pieces = []
    for part in content:
        if isinstance(url_of(part), ImageUrl):
            pieces.append(url_of(part).image)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            pieces.append(part["text"])
        else:
            raise ValueError("the policy reads only text and images")
    return content_of(pieces)


Text = Annotated[str, BeforeValidator(_join_parts)]
_Content = Annotated[Any, BeforeValidator(_join_parts)]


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


class _Message(Fields):
    """One message of a request."""

    role: str
    content: _Content = ""
    reasoning_content: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_FunctionWrapper] | None = None
    tool_call_id: str | None = None

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        unread = super().unread()
        unread.pop("reasoning", None)  # A reply has it under both names.
        if self.role == "tool":
            unread.pop("name", None)  # It is known from the call.
        return unread


class _ResponseFormat(BaseModel):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda schema: not schema)


class RequestBody(Fields):
    """What the requests of all APIs share.

    Sampling settings such as `temperature` are left unread: the trainer's log-probabilities use the run's.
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


class Conversation(RequestBody):
    """A request that brings the whole conversation. A `RequestReader` reads it."""

    messages: list[Any]
    _repeated: int = PrivateAttr(default=0)
    """How many of the first messages the episode's last request had too."""

    def follows(self, last: Any, repeated: int) -> None:
        """Note that this request starts with so many of the last one's messages."""
        self._repeated = repeated


class PolicyRequest(RequestBody):
    """A request that a backend answers: what chat completions and completions share."""

    stop: str | list[str] | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    logprobs: Any = None
    # This is declared so as to refuse it. If it were ignored, the agent would not notice.
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    stream_options: dict[str, Any] | None = None

    @property
    def choices(self) -> int:
        """How many replies to sample for a prompt."""
        return self.n or 1

    @property
    def calls(self) -> int:
        """How many calls the request makes."""
        return self.choices

    @property
    def wants_logprobs(self) -> bool:
        """Whether the reply is to list its tokens."""
        return bool(self.logprobs)

    @property
    def wants_json(self) -> bool:
        """Whether the request asks for JSON."""
        return False

    @property
    def stops(self) -> list[str]:
        """The stop strings, without empty ones."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops or [] if stop]


class ChatRequest(Conversation, PolicyRequest):
    """A request to the Chat Completions API."""

    messages: list[_Message] = Field(min_length=1)
    tools: list[_FunctionWrapper] | None = None
    tool_choice: Literal["auto", "none", "required"] | _FunctionWrapper | None = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    continue_final_message: Any = None
    _plain: list[Message] = PrivateAttr(default_factory=list)
    """As many of `plain_messages` as have been made."""
    _original: RequestBody | None = PrivateAttr(default=None)
    """The request to another API that this one was translated from."""

    def follows(self, last: Any, repeated: int) -> None:
        """Take over the plain messages that the last request has made of the same messages."""
        super().follows(last, repeated)
        self._plain = last._plain[:repeated]

    def stands_for(self, original: RequestBody) -> None:
        """Note that this is the translation of another API's request."""
        self._original = original

    @property
    def is_translated(self) -> bool:
        """Whether the agent sent this to another API."""
        return self._original is not None

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        if self._original:
            return self._original.unread()

        unread = super().unread() | unread_in("messages", self.messages[self._repeated :])
        unread["tools.strict"] = any(tool.function.strict for tool in self.tools or [])
        if self.is_prefilled:
            unread.pop("add_generation_prompt", None)  # vLLM wants it turned off for a prefill.
        elif self.continue_final_message:
            unread["continue_final_message"] = self.continue_final_message
        return unread

    @property
    def is_prefilled(self) -> bool:
        """Whether the last message is the start of the reply."""
        return bool(self.continue_final_message) and self.messages[-1].role == "assistant"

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


C = TypeVar("C", bound=Conversation)


class RequestReader(Generic[C]):
    """Reads one episode's requests to an API, and validates only the messages that the last did not have.

    Every request brings the whole conversation, so validating all of it would be quadratic in the turns.
    """

    def __init__(self, kind: type[C] = ChatRequest) -> None:
        self._kind = kind
        self._last: C | None = None
        self._last_raw_messages: list[Any] = []
        """The last request's messages, as JSON gave them."""

    def read(self, body: bytes | dict[str, Any]) -> C:
        """Return what `parse` would."""
        try:
            fields = from_json(body) if isinstance(body, bytes) else body
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or not isinstance(fields.get("messages"), list):
            return self._kind.parse(body)  # This says what is wrong.
        return self.read_fields(fields)

    def read_fields(self, fields: dict[str, Any]) -> C:
        """Read a request that is no longer JSON text. Its messages are kept, so they must not change."""
        raw_messages = fields["messages"]
        is_repeated = map(operator.eq, raw_messages, self._last_raw_messages)
        repeated = sum(takewhile(bool, is_repeated))  # No Python runs for each message.
        new_messages = raw_messages[repeated:]

        if self._last is None:
            request = self._kind.parse(fields)
        else:
            # Pydantic takes a message that is already a model as it is.
            request = self._kind.parse(fields | {"messages": self._last.messages[:repeated] + new_messages})
            request.follows(self._last, repeated)

        self._last = request
        # The old copies are kept, because the plain messages share their strings.
        self._last_raw_messages = self._last_raw_messages[:repeated] + new_messages
        return request


def _to_plain(message: _Message, earlier: list[Message]) -> Message:
    """Write one message as chat templates expect it, given the plain messages before it."""
    role = "system" if message.role == "developer" else message.role
    if role in ("system", "assistant") and not isinstance(message.content, str):
        raise RequestError(f"Images go in user and tool messages, not {role}.", "invalid_image")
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
