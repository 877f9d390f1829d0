"""Check that the gateway can read what the chat template writes.

A made-up reply is turned into the ids that SFT would train on, and parsed as if the policy had sampled them.
Only what a run needs can stop it. Thinking and text are checked at launch. An agent shows its tools only in
its requests, so calls are checked then, and only with the types of argument that those tools take.
"""

import json
import logging
from collections.abc import Sequence
from functools import cached_property

from rlvr.errors import RunError
from rlvr.models.chat import ChatFormat
from rlvr.rollout.imitation import prompt_and_reply
from rlvr.rollout.replies import Parser, parameter_types, read_reply
from rlvr.rollout.tokenized import Tokenized
from rlvr.types import Message, Task, Tool, tool_call

log = logging.getLogger(__name__)

THOUGHT = "Maybe 41."
ANSWER = "It is 42."
ARGUMENTS = {
    "string": "a b",
    "integer": 3,
    "boolean": False,
    "null": None,
    "array": ["a", 1],
    "object": {"a": 1},
}
"""A value of each type in a JSON schema."""


class RoundTrip:
    """The checks of one policy. With a `model.reply_parser`, they only warn: it may expect another form."""

    def __init__(self, chat: ChatFormat, parser: Parser | None) -> None:
        self._chat = chat
        self._parser = parser

    def check_replies(self) -> None:
        """Stop the run if a reply's answer would be lost, or be graded together with its thinking."""
        chat = self._chat
        thoughts = [THOUGHT] if chat.template.thinking else []
        if not chat.thinking_closed(chat.text(Task("?").messages)):  # The prompt lets it answer at once.
            thoughts.append("")

        for thought in thoughts:
            try:
                text, read = self._read({"content": ANSWER, "reasoning_content": thought}, [])
            except Exception:  # A template that can write only prompts serves a run with one turn.
                return
            is_lost = ANSWER in text and ANSWER not in read["content"]
            if is_lost or THOUGHT in read["content"]:
                self._refuse(
                    f"The chat template of {chat.name} writes a reply as {text!r}, and the gateway would "
                    f"take {read['content']!r} for its answer.",
                    "Set model.reply_parser to a function that reads it.",
                )
                return

    def check_calls(self, tools: Sequence[Tool]) -> None:
        """Stop the run if calls of these tools would be lost or misread."""
        opening = self._chat.call_opening  # Reading it refuses a template that drops tools.
        if not self._misread:
            return

        needed = {"string"}.union(*(types for tool in tools for types in parameter_types(tool).values()))
        for type_name, text in self._misread.items():
            if type_name in needed:
                self._refuse(
                    f"{self._chat.name} starts a tool call with {opening!r}, and the gateway cannot read "
                    f"the argument {json.dumps(ARGUMENTS[type_name])} back from {text!r}.",
                    "Set model.reply_parser, or model.chat_template=tools to ask for another form.",
                )
                self._misread.clear()  # One warning is enough.
                return

    @cached_property
    def _misread(self) -> dict[str, str]:
        """The text of a call, for each type of argument that does not come back as it was."""
        misread = {}
        for type_name, value in ARGUMENTS.items():
            schema = {"type": type_name, "description": ""}
            parameters = {"type": "object", "properties": {"value": schema}}
            tool = {"name": "look_up", "description": "", "parameters": parameters}
            call = tool_call("123456789", "look_up", {"value": value})
            tools = [{"type": "function", "function": tool}]
            thought = THOUGHT if self._chat.template.thinking else ""

            for rest in ({"content": ANSWER, "reasoning_content": thought}, {"content": ""}):
                try:
                    text, read = self._read(rest | {"tool_calls": [call]}, tools)
                except Exception:  # If it raises in a request too, that is refused with the reason.
                    continue
                functions = [made["function"] for made in read.get("tool_calls", [])]
                if json.dumps(functions) != json.dumps([call["function"]]):  # In Python, 0 equals False.
                    misread[type_name] = text
                break
        return misread

    def _read(self, reply: Message, tools: list[Tool]) -> tuple[str, Message]:
        """Return the text that the policy would sample for a reply, and what the gateway makes of it."""
        message = {"role": "assistant", "content": ""} | {key: part for key, part in reply.items() if part}
        prompt, ids = prompt_and_reply(self._chat, [*Task("?").messages, message], tools, Tokenized())
        read, _ = read_reply(self._chat, self._parser, prompt.ids, ids, tools, seed=0)
        return self._chat.decode(ids, special=True), read

    def _refuse(self, cause: str, cure: str) -> None:
        """Stop the run, or only warn if it has a parser of its own."""
        if not self._parser:
            raise RunError(f"{cause} {cure}")
        log.warning(f"{cause} Check model.reply_parser, unless your prompts ask for another form.")
