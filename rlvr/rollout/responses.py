"""OpenAI's Responses API, as far as function tools and text go, in terms of chat completions."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from rlvr.rollout.protocol import Body, ChatRequest, RequestError, on_the_wire
from rlvr.types import Call, Message, arrays_of, tool_call

Item = dict[str, Any]


class ResponsesRequest(Body):
    """A request for a response."""

    input: str | list[Item]
    instructions: str | None = None
    tools: list[Item] | None = None
    tool_choice: str | Item | None = None
    parallel_tool_calls: bool | None = None
    text: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    conversation: None = Field(default=None)

    def items(self, earlier: dict[str, list[Item]]) -> list[Item]:
        """Return the whole conversation, given that of each earlier response."""
        if (previous := self.previous_response_id) and previous not in earlier:
            raise RequestError(f"This episode has no response {previous}.", "previous_response_not_found")
        own = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        items = [*(earlier[previous] if previous else []), *own]
        # Most clients send the whole conversation each time. It is kept once, not once for each turn.
        latest = next(reversed(earlier.values()), [])
        for place, (item, known) in enumerate(zip(items, latest, strict=False)):
            if item == known:
                items[place] = known
        return items

    def as_chat(self, items: list[Item]) -> ChatRequest:
        """Return the same request for a chat completion."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        shape, choice = (self.text or {}).get("format"), self.tool_choice
        return ChatRequest.parse(
            {
                "model": self.model,
                "messages": system + _messages(items),
                "tools": [_nested(tool) for tool in self.tools or []],
                "tool_choice": _nested(choice) if isinstance(choice, dict) else choice,
                "parallel_tool_calls": self.parallel_tool_calls,
                "response_format": shape | {"json_schema": shape} if isinstance(shape, dict) else shape,
                "max_tokens": self.max_output_tokens,
            }
        )


def _nested(tool: Item) -> Item:
    """Write a tool as chat completions do, with its keys in their order."""
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": tool.get("type"), "function": function}


def _messages(items: list[Item]) -> list[Message]:
    """Make messages of items. The items of one reply become one message."""
    messages: list[Message] = []
    for item in items:
        kind, part = item.get("type", "message"), {}
        if kind == "function_call_output":
            part = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        elif kind == "function_call":
            call = tool_call(item.get("call_id", ""), item.get("name", ""), item.get("arguments", ""))
            part = {"role": "assistant", "tool_calls": [call]}
        elif kind == "reasoning":
            part = {"role": "assistant", "reasoning_content": item.get("content") or item.get("summary")}
        elif kind == "message":
            part = {"role": item.get("role"), "content": item.get("content")}
        else:
            raise RequestError(f"The gateway does not take items of type {kind!r}.", "unsupported_parameter")
        last = messages[-1] if messages else {}
        goes_on = kind == "function_call" or (kind == "message" and "content" not in last)
        if goes_on and last.get("role") == part["role"] == "assistant":
            last |= part | {"tool_calls": [*last.get("tool_calls", []), *(part.get("tool_calls") or [])]}
        else:
            messages.append(part)
    return messages


def response(call: Call, request: ResponsesRequest) -> Item:
    """Return the reply to a recorded call."""
    reply, output = on_the_wire(call.reply), list[Item]()
    if reasoning := reply.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        output.append({"type": "reasoning", "summary": [], "content": content})
    if reply["content"] is not None:
        content = [{"type": "output_text", "text": reply["content"], "annotations": []}]
        output.append({"type": "message", "role": "assistant", "content": content})
    output += [
        {"type": "function_call", "call_id": c["id"]} | c["function"] for c in reply.get("tool_calls", [])
    ]
    prompt = len(arrays_of(call).prompt_ids)
    sampled = len(arrays_of(call).sampled_ids)
    return {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "incomplete" if call.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if call.truncated else None,
        "output": [item | {"id": f"item_{secrets.token_hex(12)}", "status": "completed"} for item in output],
        "tools": request.tools or [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + sampled,
        },
    }


def response_events(whole: Item) -> Iterator[str]:
    """Yield a whole response as a stream."""
    events: list[Item] = [{"type": "created", "response": whole | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {"arguments": ""} if "arguments" in item else {"content": []}
        events.append({"type": "output_item.added", "output_index": index, "item": item | empty})
        if item["type"] == "function_call":
            events.append({"type": "function_call_arguments.delta", "delta": item["arguments"]} | place)
        elif item["type"] == "message":
            part, place = item["content"][0], place | {"content_index": 0}
            events.append({"type": "content_part.added", "part": part | {"text": ""}} | place)
            events.append({"type": "output_text.delta", "delta": part["text"], "logprobs": []} | place)
            events.append({"type": "output_text.done", "text": part["text"], "logprobs": []} | place)
            events.append({"type": "content_part.done", "part": part} | place)
        events.append({"type": "output_item.done", "output_index": index, "item": item})
    events.append({"type": whole["status"], "response": whole})
    for number, event in enumerate(events):
        event |= {"type": f"response.{event['type']}", "sequence_number": number}
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
