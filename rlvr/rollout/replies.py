"""Parse a sampled reply into a message, with its reasoning and its tool calls.

transformers' parser does most of it, by the response templates of `models.markup`. A model in training writes
anything. So no reply may raise, and the time taken is about linear in its length.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from rlvr.errors import first_line
from rlvr.models.chat import ChatFormat
from rlvr.models.chat_template import CALL_ID_CHARACTERS
from rlvr.models.markup import HERMES
from rlvr.types import Message, Tool, digest, tool_call

Parser = Callable[[str, Sequence[Tool]], Message]
"""A user's `model.reply_parser`: it is given a reply's text with its special tokens, and the tools."""

MARKUP_PER_PIECE = 64
"""At each token of markup, the parser searches all that it was fed. A reply with more is fed in pieces."""

_CALL_START = re.compile(r"<tool_call>\s*|(?=<function=)")
_CALL_END = re.compile(r"\s*(?:</tool_call>|\Z)")
_FUNCTION_START = re.compile(r"<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)</parameter>\s*", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None}
"""Python's spellings of JSON's constants, in lower case."""


def read_reply(
    chat: ChatFormat,
    parser: Parser | None,
    prompt_ids: Sequence[int],
    ids: list[int],
    tools: Sequence[Tool],
    seed: int,
    text: str | None = None,
) -> tuple[Message, str]:
    """Parse a reply with the user's parser, or else the tokenizer's response template, or else ours.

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
    parse = partial(_parse, chat, chat.opened(prompt_ids), ids, text)

    try:
        if parser:
            parsed = parser(chat.decode(ids, special=True), tools)
        else:
            parsed = _by_own_template(chat, prompt_ids, ids, tools) or parse(tools)
        if not tools and parsed.get("tool_calls"):
            parsed = parse([])
        return _as_message(parsed, seed), ""
    except Exception as error:  # A parser of the user's may raise anything on an odd reply.
        return _as_message(parse([]), seed), f"a tool call cannot be read ({first_line(error)})"


def _by_own_template(
    chat: ChatFormat, prompt_ids: Sequence[int], ids: list[int], tools: Sequence[Tool]
) -> Message | None:
    """Parse a reply by the tokenizer's response template, or return None to leave it to ours."""
    if not getattr(chat.tokenizer, "response_template", None):
        return None
    try:
        parsed = chat.tokenizer.parse_response(ids, prefix=list(prompt_ids), tools=list(tools) or None)
    except ValueError:
        if chat.template.calls is None:
            raise
        return None

    # With `model.chat_template=tools`, the calls are not of the form that the tokenizer knows.
    if tools and chat.template.calls is HERMES and not parsed.get("tool_calls"):
        return parsed | find_calls(parsed.get("content") or "", tools)
    return parsed


def _parse(chat: ChatFormat, opened: str, ids: list[int], text: str, tools: Sequence[Tool]) -> Message:
    """Parse a reply by our own response templates. Without tools, this never raises.

    Raises:
        ValueError: If a call is malformed.
    """
    form = chat.template.calls or HERMES
    if not tools or not form.field:
        parsed = _by_template(chat, chat.leaves_calls, opened, ids, text, [])
        return parsed | find_calls(parsed["content"], tools) if tools else parsed

    parsed = _by_template(chat, chat.reads_calls, opened, ids, text, tools if form.quotes_text else [])
    if "unread_call" in parsed:
        raise ValueError("it names no tool, or its markup is out of order")
    for call in parsed.get("tool_calls", []):
        function = call["function"]
        if form.parse_arguments:
            function["arguments"] = form.parse_arguments(function["arguments"])
        if "end" in call and (not call["end"] or "" in function["arguments"]):
            raise ValueError("it is not closed, or holds something else than arguments")
        if not form.quotes_text:
            for key, value in function["arguments"].items():
                function["arguments"][key] = _typed_value(
                    value, _parameter_types(tools, function["name"], key)
                )
    return parsed


def _by_template(
    chat: ChatFormat, template: dict[str, Any], opened: str, ids: list[int], text: str, tools: Sequence[Tool]
) -> Message:
    """Run transformers' parser on a reply. Thinking that never ends leaves no content."""
    # Text is much quicker to parse, but only the ids tell a special token from a quotation of it.
    quotes_markup = any(text.count(token) != ids.count(id_) for token, id_ in chat.special_markup.items())
    if quotes_markup:
        reply = chat.shown(ids)
        prefix = chat.encode(opened, literal=False)
        parser = ResponseParser(template, prefix, tools=list(tools), tokenizer=chat.tokenizer)
        markup_ids = set(chat.special_markup.values())
        markup_starts = [index for index, id_ in enumerate(reply) if id_ in markup_ids]
    else:
        reply = text
        parser = ResponseParser(template, opened, tools=list(tools))
        markup_starts = [match.start() for match in chat.markup_pattern.finditer(text)] if chat.markup else []

    events = list(parser.initial_events)
    for start, end in pairwise([0, *markup_starts[MARKUP_PER_PIECE::MARKUP_PER_PIECE], len(reply)]):
        events += parser.feed(reply[start:end])
    parsed, last_events = parser.finalize()

    content = parsed.get("content", "")
    has_other_parts = any(event["field"] != "content" for event in events + last_events)
    return parsed | {"content": content.strip() if has_other_parts else content}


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
        arguments[key] = _typed_value(value, _parameter_types(tools, name, key))
    return {"name": name, "arguments": arguments}, offset + len("</function>")


def _typed_value(text: str, types: set[str] | None) -> Any:
    """Read a parameter that has no quotes, so that only its types tell the number 3 from the text "3".

    Chat templates write past calls with Python's `str`, so models learn `True` and `['a']` as well as JSON.
    A text that is neither stays as it is, for the tool to refuse.
    """
    if types is None:
        return text
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text

    with suppress(ValueError):
        return json.loads(text)
    if text.lstrip().startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))  # This turns tuples into lists.
    return _WORDS.get(text.strip().lower(), text)


def _parameter_types(tools: Sequence[Tool], name: str, key: str) -> set[str] | None:
    """Return the types of one parameter of the tool `name`, or None if there is no such parameter."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return parameter_types(tool).get(key)
    return None


def parameter_types(tool: Tool) -> dict[str, set[str]]:
    """Return the names of the JSON types that each of a tool's parameters may have."""
    parameters = tool["function"].get("parameters") or {}
    definitions = parameters.get("$defs") or parameters.get("definitions") or {}
    properties = parameters.get("properties") or {}
    return {key: _types_of(schema, definitions) for key, schema in properties.items()}


def _types_of(schema: Any, definitions: dict[str, Any]) -> set[str]:
    """Return the names of the types that a JSON schema allows."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    if schema.get("nullable"):
        types.add("null")
    if any(isinstance(value, str) for value in schema.get("enum", [schema.get("const")])):
        types.add("string")

    for alternative in [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]:
        types |= _types_of(alternative, definitions)
    if "$ref" in schema:  # Only one is followed, since a definition may refer to itself.
        types |= _types_of(definitions.get(schema["$ref"].rpartition("/")[2]), {})
    return types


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
