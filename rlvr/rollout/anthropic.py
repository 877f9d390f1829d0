"""Anthropic's Messages API, translated to and from chat completions. It covers images, thinking and tools."""

import json
import secrets
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field

from rlvr.content import Content, joined, pieces_of
from rlvr.rollout.protocol import (
    Answer,
    ChatRequest,
    Conversation,
    Fields,
    RequestError,
    RequestReader,
    unread_in,
)
from rlvr.types import Message, Tool, tool_call

BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts a system block with this. It has a hash of the request, so no prefix would be shared."""
SIGNATURE = "unsigned"
"""A thinking block must have a signature. The gateway needs none: it knows a reply by what it says."""
ERROR_TYPES = {404: "not_found_error", 413: "request_too_large"}

Block = dict[str, Any]
"""A piece of a reply's content: its thinking, its text, or a tool call."""


def _blocks_of(*kinds: str) -> BeforeValidator:
    """Take a plain text as one block, and refuse blocks of any other kind, such as documents."""

    def as_blocks(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            return content or []
        for block in content:
            if isinstance(block, dict) and block.get("type") not in kinds:
                raise ValueError(f"the policy reads no block of type {block.get('type')!r} here")
        return content

    return BeforeValidator(as_blocks)


class _Text(Fields):
    """A block of text."""

    type: Literal["text"]
    text: str

    @property
    def content(self) -> Content:
        """The block as the content of a chat message."""
        return self.text


class _Image(Fields):
    """An image, as `request_images` has rewritten it."""

    type: Literal["image_url"]
    image_url: Any

    @property
    def content(self) -> Content:
        """The block as the content of a chat message."""
        return [{"type": "image_url", "image_url": self.image_url}]


_Texts = Annotated[list[_Text], _blocks_of("text")]


class _Thinking(Fields):
    """The reasoning of an earlier reply. A redacted block is another model's, and has no text."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    """A tool call of an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Fields):
    """A tool's result, in the user's turn."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Text | _Image], _blocks_of("text", "image_url")] = Field(default_factory=list)
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def as_chat(self) -> Message:
        """Return the result as a message. Templates have no mark for an error, so it is said in words."""
        content = _paragraphs([block.content for block in self.content])
        if self.is_error or self.status == "failed":
            content = joined(["Error: ", content])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_AnyBlock = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Discriminator("type")]
_Blocks = Annotated[
    list[_AnyBlock],
    _blocks_of("text", "image_url", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class _Message(Fields):
    """One message of a request."""

    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        return super().unread() | unread_in("content", self.content)

    @cached_property
    def as_chat(self) -> list[Message]:
        """The same in chat completions, where each tool's result is a message. Later requests share it."""
        messages: list[Message] = []
        for block in self.content:
            _append(messages, self._block_as_chat(block))
        return messages or [self._block_as_chat(_Text(type="text", text=""))]

    def _block_as_chat(self, block: _AnyBlock) -> Message:
        """Return one block as a message."""
        if isinstance(block, _Text):
            return {
                "role": self.role,
                "content": _system_text([block]) if self.role == "system" else block.text,
            }
        if isinstance(block, _Image):
            return {"role": self.role, "content": block.content}
        if isinstance(block, _ToolResult):
            return block.as_chat()
        if isinstance(block, _Thinking):
            return {"role": "assistant", "content": "", "reasoning_content": block.thinking}
        call = tool_call(block.id, block.name, block.input)
        return {"role": "assistant", "content": "", "tool_calls": [call]}


def _system_text(blocks: list[_Text]) -> str:
    """Make one text of a system prompt's blocks."""
    return "\n\n".join(block.text for block in blocks if not block.text.startswith(BILLING_HEADER))


def _paragraphs(contents: list[Content]) -> Content:
    """Join blocks with a blank line between two texts. Beside an image, chat completions have none either."""
    whole = contents[0] if contents else ""
    for content in contents[1:]:
        between_texts = isinstance(pieces_of(whole)[-1], str) and isinstance(pieces_of(content)[0], str)
        whole = joined([whole, content], "\n\n" if between_texts else "")
    return whole


def _append(messages: list[Message], message: Message) -> None:
    """Add a message to a conversation. Those of one role in a row are one turn in this API."""
    role = message["role"]
    if not messages or messages[-1]["role"] != role or role == "tool":
        messages.append(message)
        return

    last = messages[-1]
    contents = [content for content in (last["content"], message["content"]) if content]
    merged = last | message
    # A reply may come back as its prefill and its rest.
    merged["content"] = joined(contents) if role == "assistant" else _paragraphs(contents)
    for key in ("reasoning_content", "tool_calls"):
        if key in last and key in message:
            merged[key] = last[key] + message[key]
    messages[-1] = merged


class _Tool(Fields):
    """A tool that the agent runs."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None

    def as_chat(self) -> Tool:
        """Return the tool as chat completions have it, with its keys in the same order."""
        if self.input_schema is None:
            raise RequestError(
                f"tools: {self.name or self.type} has no input_schema, and the policy does not know the "
                "tools that Anthropic defines. Describe it as a tool of your own."
            )
        function: dict[str, Any] = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        function["parameters"] = self.input_schema
        return {"type": "function", "function": function}


class _ToolChoice(Fields):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | Tool:
        """Return the `tool_choice` of chat completions."""
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _OutputConfig(Fields):
    """A request's `output_config`."""

    format: dict[str, Any] | None = None


class MessagesRequest(Conversation):
    """A request to the Messages API, or to count its tokens."""

    messages: list[_Message] = Field(min_length=1)
    system: _Texts = Field(default_factory=list)
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: dict[str, Any] | None = None
    stop_sequences: list[str] | None = None
    max_tokens: int | None = None
    output_config: _OutputConfig | None = None
    output_format: dict[str, Any] | None = None
    """The earlier place of `output_config.format`."""
    context_management: dict[str, list[dict[str, Any]] | None] | None = None

    @property
    def shows_thinking(self) -> bool:
        """Whether the agent asked for thinking. One that did not takes the first block for the text."""
        return self.thinking is not None and self.thinking.get("type") != "disabled"

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        unread = super().unread()
        unread |= unread_in("messages", self.messages[self._repeated :])
        unread |= unread_in("tools", self.tools or [])
        unread |= unread_in("tool_choice", [self.tool_choice])
        unread |= unread_in("output_config", [self.output_config])
        for key, value in (self.thinking or {}).items():
            if key != "display":  # The thinking is always shown whole.
                unread[f"thinking.{key}"] = value
        edits = (self.context_management or {}).get("edits") or []
        unread["context_management"] = [edit for edit in edits if edit.get("keep") != "all"]
        return unread

    def as_chat(self, reader: RequestReader[ChatRequest]) -> ChatRequest:
        """Return the equivalent request for a chat completion. `reader` is the episode's."""
        messages = self._chat_messages()
        choice = self.tool_choice or _ToolChoice()
        schema = (self.output_config or _OutputConfig()).format or self.output_format
        request = reader.read_fields(
            {
                "model": self.model,
                "messages": messages,
                "continue_final_message": messages[-1]["role"] == "assistant",
                "tools": [tool.as_chat() for tool in self.tools or []],
                "tool_choice": choice.as_chat() if self.tools else None,
                "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
                "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
                "stop": self.stop_sequences,
                "max_tokens": self.max_tokens,
            }
        )
        request.stands_for(self)
        return request

    def _chat_messages(self) -> list[Message]:
        """Return the system prompt and the conversation as chat messages."""
        system = _system_text(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        for given in self.messages:
            for message in given.as_chat:
                # Many templates refuse a system message after the start, and to move it would change the
                # start of every later prompt.
                if message["role"] == "system" and messages and messages[-1]["role"] != "system":
                    message = message | {"role": "user"}
                _append(messages, message)
        return messages


def make_message(answer: Answer, request: MessagesRequest) -> dict[str, Any]:
    """Return an answer as the body of a message."""
    if "tool_calls" in answer.message:
        stop_reason = "tool_use"
    elif answer.stop:
        stop_reason = "stop_sequence"
    elif answer.call.truncated:
        stop_reason = "max_tokens"
    else:
        stop_reason = "end_turn"

    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": _blocks(answer.message, shows_thinking=request.shows_thinking),
        "stop_reason": stop_reason,
        "stop_sequence": answer.stop if stop_reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.sampled_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def _blocks(reply: Message, *, shows_thinking: bool) -> list[Block]:
    """Split a reply into a block for its reasoning, one for its text, and one for each tool call."""
    blocks: list[Block] = []
    if shows_thinking and "reasoning_content" in reply:
        blocks.append({"type": "thinking", "thinking": reply["reasoning_content"], "signature": SIGNATURE})
    # An empty reply is the policy's mistake, and must not make the agent fail for want of a text block.
    if reply["content"] or "tool_calls" not in reply:
        blocks.append({"type": "text", "text": reply["content"]})
    for call in reply.get("tool_calls", []):
        name = call["function"]["name"]
        blocks.append(
            {"type": "tool_use", "id": call["id"], "name": name, "input": call["function"]["arguments"]}
        )
    return blocks


def message_events(message: dict[str, Any]) -> Iterator[str]:
    """Yield a finished message as the server-sent events of a stream."""
    end = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    started = message | dict.fromkeys(end) | {"content": [], "usage": message["usage"] | {"output_tokens": 0}}

    events: list[dict[str, Any]] = [{"type": "message_start", "message": started}]
    for index, block in enumerate(message["content"]):
        events += _block_events(index, block)
    events.append({"type": "message_delta", "delta": end, "usage": message["usage"]})
    events.append({"type": "message_stop"})

    for event in events:
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _block_events(index: int, block: Block) -> Iterator[dict[str, Any]]:
    """Yield the events that stream one block: it starts empty, gets a delta for each field, and stops."""
    if block["type"] == "tool_use":
        emptied: Block = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        emptied = {key: "" for key in block if key != "type"}
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in emptied]

    yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def error_body(error: RequestError) -> dict[str, Any]:
    """Return a refusal in Anthropic's format."""
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}
