"""Rewrite chat messages and tools, as data sets have them, into the form that the gateway records.

`row_images` has taken the images out by then. Any other media raise a `ValueError` that names them.
"""

import json
import re
from typing import Any

from rlvr.data.columns import column_name, parse_json_cell
from rlvr.types import Message, Tool, tool_call

ROLES = ("system", "user", "assistant", "tool")
CALL_ROLES = ("function_call", "tool_call")
"""The roles of a turn whose text is a tool call, in JSON."""
RESULT_ROLES = ("observation", "environment", "function", "function_response", "tool_response", "ipython")
ROLE_ALIASES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", *CALL_ROLES], "assistant"),
    **dict.fromkeys(RESULT_ROLES, "tool"),
}

OPTIONAL_KEYS = ("reasoning_content", "tool_call_id", "name", "weight")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
TRAINED_KEYS = ("weight", "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
"""A reply is not trained if one of these is 0 or false."""

_MEDIA_NAME = re.compile(r"(decoded_)?(image|img|picture|figure|video|audio)(_?(url|path|file|bytes|\d+))?s?")
_MEDIA_FILE = re.compile(
    r"^(data:|https?://|[A-Za-z0-9+/]{200})"  # The last is base64.
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|mp[34]|avi|mov|webm|wav|flac|ogg)$",
    re.IGNORECASE,
)


def messages_of(value: Any) -> list[Message]:
    """Normalize a list of messages, which may be given as JSON text."""
    messages: list[Message] = []
    for given in _as_list(value):
        message = normalized_message(given)
        follows_reply = messages and messages[-1]["role"] == "assistant"
        if _role_of(given) in CALL_ROLES and follows_reply:
            messages[-1] = _joined_replies(messages[-1], message)
        else:
            messages.append(message)
    return messages


def normalized_message(given: Any) -> Message:
    """Rewrite one message in OpenAI's or ShareGPT's format."""
    refuse_media(given)
    for key in ("tools", "functions"):
        if given.get(key):
            raise ValueError(f"a message has `{key}`, which belong in the row's column `tools`")

    given_role = _role_of(given)
    role = ROLE_ALIASES.get(given_role, given_role)
    if role not in ROLES:
        raise ValueError(f"the role {given_role!r} is none of system, user, assistant and tool")

    content = given.get("content", given.get("value"))
    calls = given.get("tool_calls") or given.get("function_call") or given.get("function_calls")
    if given_role in CALL_ROLES:
        content, calls = _text_and_calls(content)
    elif content is None and calls:
        content = ""
    text, reasoning = text_and_reasoning(content)

    message: Message = {"role": role, "content": text}
    for key in OPTIONAL_KEYS:
        if given.get(key) is not None:
            message[key] = given[key]
    if calls:
        message["tool_calls"] = _normalized_calls(calls)
    if role != "assistant":
        return message

    message = with_reasoning(message, [*(given.get(key) for key in REASONING_KEYS), reasoning])
    # A weight that is 0 already stays as it is written, since the data's hash covers it.
    if _is_masked(given) and message.get("weight") != 0:
        message["weight"] = 0
    return message


def text_and_reasoning(content: Any) -> tuple[str, str]:
    """Return the text and the thinking of a message's content, which is text or a list of typed parts."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise ValueError("a message needs text")

    text = ""
    reasoning = ""
    for part in content:
        kind = part.get("type") or "text"
        part_text = part.get("text", part.get("content"))
        if kind in ("thinking", "reasoning"):
            reasoning += part.get(kind) or part_text
        elif kind.endswith("text") and isinstance(part_text, str):
            text += part_text
        else:
            name = part.get("type") or ", ".join(part)
            raise ValueError(f"a message has a part of the type {name!r}, which cannot be used")
    return text, reasoning


def with_reasoning(reply: Message, candidates: list[Any]) -> Message:
    """Give a reply the first of these texts as its thinking, unless it has its thinking already."""
    if reply.get("reasoning_content") or "</think>" in reply["content"]:
        return reply

    for reasoning in candidates:
        if isinstance(reasoning, list) and all(isinstance(step, str) for step in reasoning):
            reasoning = "\n".join(reasoning)
        if not isinstance(reasoning, str):
            continue
        # Some data sets say under these names only whether, or how hard, the model thought.
        if reasoning.strip().lower() in ("", "on", "off", "true", "false", "none", "low", "medium", "high"):
            continue
        if reasoning.strip() in reply["content"]:
            return reply
        return reply | {"reasoning_content": reasoning}
    return reply


def tools_of(value: Any) -> list[Tool]:
    """Normalize a list of tools, which may be given as JSON text, and without OpenAI's wrapper."""
    tools = []
    for tool in _as_list(value or []):
        if "function" not in tool:
            function = {key: item for key, item in tool.items() if key != "type"}
            if "input_schema" in function:  # Anthropic's name.
                function["parameters"] = function.pop("input_schema")
            tool = {"type": "function", "function": function}
        if not isinstance(tool["function"].get("name"), str):
            raise ValueError("a tool has no name")
        tools.append(tool)
    return tools


def refuse_media(values: dict[str, Any]) -> None:
    """Raise `ValueError` if a row or a message has images, video or sound."""
    for name, value in values.items():
        if _MEDIA_NAME.fullmatch(column_name(name)) and _holds_media(parse_json_cell(value)):
            raise ValueError(
                f"`{name}` holds media that cannot be used here; "
                "rename the column if the model does not need them"
            )


def parse_messages_cell(value: Any) -> Any:
    """Parse a list of messages that a cell holds as JSON text. Return any other value as it is."""
    parsed = parse_json_cell(value)
    if isinstance(parsed, list) and parsed and isinstance(parsed[0], dict):
        keys = parsed[0].keys()
        if keys >= {"role", "content"} or keys >= {"from", "value"}:
            return parsed
    return value


def is_turn(value: Any) -> bool:
    """Tell whether a value is a chat message and nothing more, and so cannot be a row."""
    return isinstance(value, dict) and value.keys() in ({"role", "content"}, {"from", "value"})


def _holds_media(value: Any) -> bool:
    """Tell whether a cell has media, or their files' names. Other text may be a container's `image`."""
    if isinstance(value, str):
        return bool(_MEDIA_FILE.search(value))
    if isinstance(value, list):
        return any(value)
    if isinstance(value, dict | bytes):
        return bool(value)
    return not isinstance(value, int | float | None)  # The hub's images come decoded, as objects.


def _role_of(given: Any) -> str:
    """Return the role that a message names, in lower case."""
    return (given.get("role") or given["from"]).strip().lower()


def _is_masked(given: Message) -> bool:
    """Tell whether a reply is marked as not to be trained on."""
    if given.get("masked") is True:  # torchtune
        return True
    return any(str(given.get(key)).lower() in ("0", "0.0", "false") for key in TRAINED_KEYS)


def _text_and_calls(content: Any) -> tuple[str, Any]:
    """Split a turn that is a tool call into any thinking that it starts with, and the calls."""
    if not content:
        raise ValueError("a function_call is empty")
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thinking, closing_tag, calls = content.partition("</think>")
        return thinking + closing_tag, calls.strip()
    return "", content


def _joined_replies(first: Message, second: Message) -> Message:
    """Add a turn of tool calls to the reply before it: a policy writes both before it stops."""
    calls = [*first.get("tool_calls", []), *second.get("tool_calls", [])]
    if len({str(call["id"]) for call in calls}) < len(calls):  # Each turn's calls were numbered from 0.
        calls = _normalized_calls([call["function"] for call in calls])
    return second | first | {"content": first["content"] + second["content"], "tool_calls": calls}


def _normalized_calls(calls: Any) -> list[dict[str, Any]]:
    """Rewrite one tool call or a list of them, with the arguments parsed.

    A call without an id gets its number as nine digits.
    """
    if isinstance(calls, str):
        calls = parse_json_cell(calls.strip())
    if isinstance(calls, dict):
        calls = [calls]
    if not isinstance(calls, list):
        raise ValueError("a tool call is not JSON with a `name` and `arguments`")

    normalized = []
    for number, call in enumerate(calls):
        function = call.get("function", call)
        arguments = function.get("arguments") or function.get("parameters") or function.get("args") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        normalized.append(tool_call(call.get("id") or f"{number:09d}", function["name"], arguments))
    return normalized


def _as_list(value: Any) -> list[Any]:
    """Return a list, which a table's cell may hold as JSON text."""
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, list):
        raise TypeError("messages and tools are lists")
    return value
