"""Find the reasoning and the tool calls in a reply. The time taken is linear in its length."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rlvr.errors import first_line
from rlvr.models.chat import ChatFormat
from rlvr.types import Message, Tool, digest, tool_call

Parser = Callable[[str, Sequence[Tool]], Message]

_BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)|(<function=.*?(?:</function>|\Z))", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>\s*", re.DOTALL)


def read_reply(
    chat: ChatFormat,
    own: Parser | None,
    prompt: Sequence[int],
    ids: list[int],
    tools: Sequence[Tool],
    seed: int,
    text: str | None = None,
) -> tuple[Message, str]:
    """Return a reply as a message, and what is wrong with it. A malformed call leaves it all content.

    `prompt` need only reach back to the last reply. `text` is that of `ids`, if the caller has it.
    """
    if text is None:
        text = chat.decode(ids)
    plain = _split_reasoning(chat.opened(prompt) + text) if chat.reasons else {"content": text}
    try:
        if own:
            found = own(chat.decode(ids, special=True), tools)
        elif getattr(chat.tokenizer, "response_template", None):
            found = chat.tokenizer.parse_response(ids, prefix=list(prompt), tools=list(tools) or None)
        else:
            found = plain | (find_calls(plain["content"], tools) if tools else {})
        return _checked(found if tools or not found.get("tool_calls") else plain, seed), ""
    except Exception as error:  # A parser of the user's may raise anything on an odd reply.
        return _checked(plain, seed), f"a tool call cannot be read ({first_line(error)})"


def find_calls(text: str, tools: Sequence[Tool]) -> Message:
    """Read Hermes-style and `<function=...>` calls. Raise ValueError for a malformed one."""
    bodies = [(block[1] or block[2] or "").strip() for block in _BLOCK.finditer(text)]
    calls = [_tagged(body, tools) if body.startswith("<function=") else json.loads(body) for body in bodies]
    return {"content": _BLOCK.sub("", text).strip() if calls else text, "tool_calls": calls}


def _tagged(body: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Read `<function=NAME><parameter=KEY>VALUE</parameter></function>`. The schema says what is JSON."""
    if not (function := _FUNCTION.fullmatch(body)):
        raise ValueError("<function=...> is not closed")
    name, inside, place, arguments = function[1].strip(), function[2].strip(), 0, {}
    schemas = [tool["function"].get("parameters") or {} for tool in tools if tool["function"]["name"] == name]
    while place < len(inside):
        if not (parameter := _PARAMETER.match(inside, place)):
            raise ValueError("a function holds something else than <parameter=...>")
        key, place = parameter[1].strip(), parameter.end()
        arguments[key] = value = parameter[2].removeprefix("\n").removesuffix("\n")
        schema = schemas[0].get("properties", {}).get(key) if schemas else None
        if isinstance(schema, dict) and not any(
            "string" in kind.get("type", "") for kind in [schema, *schema.get("anyOf", [])]
        ):
            with suppress(ValueError):
                arguments[key] = json.loads(value)
    return {"name": name, "arguments": arguments}


def _split_reasoning(text: str) -> Message:
    """Set apart the thinking that a reply starts with. If that never ends, there is no content."""
    if not text.lstrip().startswith("<think>"):
        return {"content": text}
    reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
    return {"content": content.strip(), "reasoning_content": reasoning.strip()}


def _checked(found: Message, seed: int) -> Message:
    """Put what any parser found in one form. Ids are nine characters, which some templates insist on."""
    reply: Message = {"role": "assistant", "content": found.get("content") or ""}
    if reasoning := found.get("reasoning_content") or found.get("thinking"):
        reply["reasoning_content"] = reasoning
    for number, call in enumerate(found.get("tool_calls") or []):
        call = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(call, dict) or not call.get("name") or not isinstance(call["name"], str):
            raise ValueError("it names no tool")
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(arguments := json.loads(arguments) if type(arguments) is str else arguments, dict):
            raise ValueError("its arguments are no object")
        json.dumps([call["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
        reply.setdefault("tool_calls", []).append(
            tool_call(digest(seed, number)[:9], call["name"], arguments)
        )
    return reply
