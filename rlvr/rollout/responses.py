"""OpenAI's Responses API, translated to and from chat completions. It covers text, images and tools."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from rlvr.rollout.chat_completions import token_logprobs
from rlvr.rollout.protocol import Answer, ChatRequest, RequestBody, RequestError, to_openai
from rlvr.types import Message, tool_call

Item = dict[str, Any]
"""A piece of a conversation in this API: a message, reasoning, a function call or its output."""


class ResponsesRequest(RequestBody):
    """A request to the Responses API."""

    input: str | list[Item]
    instructions: str | None = None
    tools: list[Item] | None = None
    tool_choice: str | Item | None = None
    parallel_tool_calls: bool | None = None
    text: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    include: Any = None
    conversation: None = Field(default=None)
    """Refused, since the gateway stores no conversations, and to ignore it would lose their messages."""

    def unread(self) -> dict[str, Any]:
        """Return the fields that the gateway does not act on."""
        unread = super().unread()
        unread |= {f"text.{key}": value for key, value in (self.text or {}).items() if key != "format"}
        unread["tools.strict"] = any(tool.get("strict") for tool in self.tools or [])
        return unread

    def items(self, earlier: dict[str, list[Item]]) -> list[Item]:
        """Return the whole conversation. `earlier` has that of each earlier response, by its id."""
        items: list[Item] = []
        previous = self.previous_response_id
        if previous:
            if previous not in earlier:
                raise RequestError(f"This episode has no response {previous}.", "previous_response_not_found")
            items += earlier[previous]
        if isinstance(self.input, str):
            items.append({"role": "user", "content": self.input})
        else:
            items += self.input

        # Most clients send the whole conversation each time. It is kept once, not once for each turn.
        latest = next(reversed(earlier.values()), [])
        for index, (item, known) in enumerate(zip(items, latest, strict=False)):
            if item == known:
                items[index] = known
        return items

    def as_chat(self, items: list[Item]) -> ChatRequest:
        """Return the equivalent request for a chat completion, given the whole conversation."""
        messages = _as_messages(items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})

        tool_choice = self.tool_choice
        if isinstance(tool_choice, dict):
            tool_choice = _as_chat_tool(tool_choice)

        response_format = (self.text or {}).get("format")
        if isinstance(response_format, dict):  # Chat completions have the schema one level deeper.
            response_format = response_format | {"json_schema": response_format}

        request = ChatRequest.parse(
            {
                "model": self.model,
                "messages": messages,
                "tools": [_as_chat_tool(tool) for tool in self.tools or []],
                "tool_choice": tool_choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "response_format": response_format,
                "max_tokens": self.max_output_tokens,
                "logprobs": isinstance(self.include, list) and "message.output_text.logprobs" in self.include,
            }
        )
        request.stands_for(self)
        return request


def _as_chat_tool(tool: Item) -> Item:
    """Write a tool as chat completions do. The order of its keys matters, since it shows in the prompt."""
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": tool.get("type"), "function": function}


def _as_messages(items: list[Item]) -> list[Message]:
    """Turn items into messages. A reply's reasoning, text and function calls become one message."""
    messages: list[Message] = []
    for item in items:
        message = _as_message(item)
        if messages and _continues_reply(messages[-1], message):
            reply = messages[-1]
            calls = reply.get("tool_calls", []) + message.get("tool_calls", [])
            reply.update(message)
            reply["tool_calls"] = calls
        else:
            messages.append(message)
    return messages


def _as_message(item: Item) -> Message:
    """Turn one item into a message, or refuse a type of item that the gateway does not support."""
    kind = item.get("type", "message")
    if kind == "message":
        return {"role": item.get("role"), "content": item.get("content")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning_content": item.get("content") or item.get("summary")}
    if kind == "function_call":
        call = tool_call(item.get("call_id", ""), item.get("name", ""), item.get("arguments", ""))
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    raise RequestError(f"The gateway does not take items of type {kind!r}.", "unsupported_parameter")


def _continues_reply(previous: Message, message: Message) -> bool:
    """Tell whether the message made of one item belongs to the same reply as the message before it."""
    if previous["role"] != "assistant" or message["role"] != "assistant":
        return False
    if "tool_calls" in message:
        return True
    return "content" in message and "content" not in previous  # A reply has only one text.


def make_response(answer: Answer, request: ResponsesRequest) -> dict[str, Any]:
    """Return an answer as the body of a response."""
    call = answer.call
    input_tokens = answer.prompt_tokens
    output_tokens = answer.sampled_tokens
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "incomplete" if call.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if call.truncated else None,
        "output": _output_items(answer),
        "tools": request.tools or [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input_tokens + output_tokens,
        },
    }


def _output_items(answer: Answer) -> list[Item]:
    """Split a reply into an item for its reasoning, one for its text, and one for each tool call."""
    reply = to_openai(answer.message)
    items: list[Item] = []
    if reply.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reply["reasoning_content"]}]
        items.append({"type": "reasoning", "summary": [], "content": content})
    if reply["content"] is not None:
        part = {"type": "output_text", "text": reply["content"], "annotations": []}
        if answer.tokens:
            part["logprobs"] = token_logprobs(answer)
        items.append({"type": "message", "role": "assistant", "content": [part]})
    for call in reply.get("tool_calls", []):
        items.append({"type": "function_call", "call_id": call["id"]} | call["function"])

    for item in items:
        item["id"] = f"item_{secrets.token_hex(12)}"
        item["status"] = "completed"
    return items


def response_events(response: dict[str, Any]) -> Iterator[str]:
    """Yield a finished response as the server-sent events of a stream."""
    started = response | {"status": "in_progress", "output": []}
    events: list[dict[str, Any]] = [{"type": "created", "response": started}]
    for index, item in enumerate(response["output"]):
        events += _item_events(index, item)
    events.append({"type": response["status"], "response": response})

    for number, event in enumerate(events):
        event["type"] = f"response.{event['type']}"
        event["sequence_number"] = number
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _item_events(index: int, item: Item) -> Iterator[dict[str, Any]]:
    """Yield the events that stream one item: it is added empty, filled by one delta, and done."""
    emptied = {"arguments": ""} if "arguments" in item else {"content": []}
    yield {"type": "output_item.added", "output_index": index, "item": item | emptied}

    location = {"output_index": index, "item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "function_call_arguments.delta", "delta": item["arguments"]} | location
    elif item["type"] == "message":
        part = item["content"][0]
        logprobs = part.get("logprobs", [])
        location["content_index"] = 0
        yield {"type": "content_part.added", "part": part | {"text": "", "logprobs": []}} | location
        yield {"type": "output_text.delta", "delta": part["text"], "logprobs": logprobs} | location
        yield {"type": "output_text.done", "text": part["text"], "logprobs": logprobs} | location
        yield {"type": "content_part.done", "part": part} | location

    yield {"type": "output_item.done", "output_index": index, "item": item}
