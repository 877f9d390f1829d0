"""Parse a sampled reply into a message, with its reasoning and its tool calls.

A model in training writes anything. So no reply may raise, and the time taken is linear in its length.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rlvr.errors import first_line
from rlvr.models.chat import ChatFormat
from rlvr.types import Message, Tool, digest, tool_call

Parser = Callable[[str, Sequence[Tool]], Message]
"""A user's `model.reply_parser`: it is given a reply's text with its special tokens, and the tools."""

CALL_ID_CHARACTERS = 9
"""Some chat templates refuse a tool call's id of any other length."""

_CALL_START = re.compile(r"<tool_call>\s*|(?=<function=)")
_CALL_END = re.compile(r"\s*(?:</tool_call>|\Z)")
_FUNCTION_START = re.compile(r"<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)</parameter>\s*", re.DOTALL)
_WORDS = {"true": ("boolean", True), "false": ("boolean", False), "none": ("null", None)}
"""Python's spellings of JSON's constants, in lower case, each with its type in a schema and its value."""


def read_reply(
    chat: ChatFormat,
    parser: Parser | None,
    prompt_ids: Sequence[int],
    ids: list[int],
    tools: Sequence[Tool],
    seed: int,
    text: str | None = None,
) -> tuple[Message, str]:
    """Parse a reply with the user's parser, or else the tokenizer's response template, or else our own.

    Args:
        chat: The policy's chat template and tokenizer.
        parser: The user's parser, if there is one.
        prompt_ids: The end of the prompt, which may open the thinking. It need only reach the last reply.
        ids: The reply.
        tools: The tools that the reply may call. Without any, a call stays text.
        seed: The ids of the tool calls derive from it, so that a run can be repeated to the token.
        text: The text of `ids`, if the caller has already decoded them.

    Returns:
        The reply as an assistant message, and why it could not be parsed, which is empty if it could.
        A reply with a malformed tool call has no `tool_calls`: all their text stays in its content.
    """
    if text is None:
        text = chat.decode(ids)
    without_calls: Message = {"content": text}
    if chat.reasons:
        without_calls = _split_reasoning(chat.opened(prompt_ids) + text)

    try:
        if parser:
            parsed = parser(chat.decode(ids, special=True), tools)
        elif getattr(chat.tokenizer, "response_template", None):
            parsed = chat.tokenizer.parse_response(ids, prefix=list(prompt_ids), tools=list(tools) or None)
        elif tools:
            parsed = without_calls | find_calls(without_calls["content"], tools)
        else:
            parsed = without_calls

        if not tools and parsed.get("tool_calls"):
            parsed = without_calls
        return _as_message(parsed, seed), ""
    except Exception as error:  # A parser of the user's may raise anything on an odd reply.
        return _as_message(without_calls, seed), f"a tool call cannot be read ({first_line(error)})"


def find_calls(text: str, tools: Sequence[Tool]) -> Message:
    """Split a text into its `content` and its `tool_calls`, in Hermes' JSON style or as `<function=...>`.

    Raises:
        ValueError: If a call is malformed.
    """
    calls = []
    content = ""
    offset = 0
    # A call is read from its start, and not cut out by its tags: an argument may spell a closing tag.
    while True:
        start = _CALL_START.search(text, offset)
        if not start:
            break
        content += text[offset : start.start()]

        if text.startswith("<function=", start.end()):
            call, offset = _read_tagged_call(text, start.end(), tools)
        else:
            call, offset = json.JSONDecoder().raw_decode(text, start.end())
        calls.append(call)

        if start[0]:
            end = _CALL_END.match(text, offset)
            if not end:
                raise ValueError("<tool_call> holds more than one call")
            offset = end.end()

    content += text[offset:]
    return {"content": content.strip() if calls else text, "tool_calls": calls}


def _read_tagged_call(text: str, offset: int, tools: Sequence[Tool]) -> tuple[dict[str, Any], int]:
    """Read `<function=NAME><parameter=KEY>VALUE</parameter></function>`, and return it with its end."""
    function = _FUNCTION_START.match(text, offset)
    if not function:
        raise ValueError("<function=...> has no name")
    name = function[1].strip()
    offset = function.end()

    arguments = {}
    while not text.startswith("</function>", offset):
        parameter = _PARAMETER.match(text, offset)
        if not parameter:
            raise ValueError("<function=...> is not closed, or holds something else than <parameter=...>")
        offset = parameter.end()

        key = parameter[1].strip()
        value = parameter[2].removeprefix("\n").removesuffix("\n")
        if "<parameter=" in value.partition("</function>")[2]:
            raise ValueError("<parameter=...> is not closed before the next call")
        arguments[key] = _typed_value(value, _parameter_schema(tools, name, key))
    return {"name": name, "arguments": arguments}, offset + len("</function>")


def _typed_value(text: str, schema: Any) -> Any:
    """Read a parameter. This format has no quotes, so only the schema tells the number 3 from the text "3".

    Chat templates write past calls with Python's `str`, so models learn `True` and `['a']` as well as JSON.
    A text that is neither stays as it is, for the tool to refuse.
    """
    if not isinstance(schema, dict):
        return text
    types = _types_of(schema)
    if "string" in types:
        return text

    with suppress(ValueError):
        return json.loads(text)
    word_type, word_value = _WORDS.get(text.strip().lower(), ("", None))
    if word_type in types:
        return word_value
    if text.lstrip().startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))  # This turns tuples into lists.
    return text


def _parameter_schema(tools: Sequence[Tool], name: str, key: str) -> Any:
    """Return the JSON schema of one parameter of the tool `name`, or None if there is no such thing."""
    for tool in tools:
        if tool["function"]["name"] == name:
            parameters = tool["function"].get("parameters") or {}
            return parameters.get("properties", {}).get(key)
    return None


def _types_of(schema: dict[str, Any]) -> list[str]:
    """Return the names of the types that a JSON schema allows."""
    types = []
    for alternative in [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])]:
        named = alternative.get("type", [])
        types += [named] if isinstance(named, str) else named
    return types


def _split_reasoning(text: str) -> Message:
    """Set apart the thinking that a reply starts with. If that never ends, there is no content."""
    if not text.lstrip().startswith("<think>"):
        return {"content": text}
    reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
    return {"content": content.strip(), "reasoning_content": reasoning.strip()}


def _as_message(parsed: Message, seed: int) -> Message:
    """Put what any of the parsers found into the one form that the gateway records."""
    message: Message = {"role": "assistant", "content": parsed.get("content") or ""}
    reasoning = parsed.get("reasoning_content") or parsed.get("thinking")
    if reasoning:
        message["reasoning_content"] = reasoning

    calls = []
    for index, call in enumerate(parsed.get("tool_calls") or []):
        name, arguments = _name_and_arguments(call)
        calls.append(tool_call(digest(seed, index)[:CALL_ID_CHARACTERS], name, arguments))
    if calls:
        message["tool_calls"] = calls
    return message


def _name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    """Return the tool and the arguments of a parsed call, or raise ValueError if it cannot be passed on."""
    if isinstance(call, dict):
        call = call.get("function", call)
    name = call.get("name") if isinstance(call, dict) else None
    if not name or not isinstance(name, str):
        raise ValueError("it names no tool")

    arguments = call.get("arguments", call.get("parameters", {}))
    if type(arguments) is str:
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no object")

    # Python parses NaN and lone surrogates, but neither could be sent to the agent. This raises for them.
    json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return name, arguments
