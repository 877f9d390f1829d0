"""How each family of models marks the thinking and the tool calls in a reply.

The two are separate tables, since they mix: `model.chat_template=tools` gives any model Hermes' calls. A pair
of them makes a response template, which is what transformers' parser reads a reply by. A family is known by
what its chat template writes, and never by its name.
"""

# ruff: noqa: RUF001 - DeepSeek's tokens have a full-width bar.

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""These stay in a reply's text even where they are special tokens, whatever the family."""
NEVER = "(?!)"
"""A pattern that matches nowhere, where an empty one would match everywhere."""


@dataclass(frozen=True)
class Thinking:
    """The markup around a reply's thinking."""

    opening: str
    closing: str
    open_pattern: str
    close_pattern: str
    tokens: tuple[str, ...] = ()
    """The special tokens that the patterns need to see."""
    framing: str = NEVER
    """A pattern for other markup, which is no part of the answer."""
    answer_opening: str = ""

    @property
    def is_tagged(self) -> bool:
        """Whether the thinking is in `<think>` tags."""
        return self.open_pattern == THINK_TAGS.open_pattern

    def edits(self, text: str) -> list[tuple[int, int, str]]:
        """Return the spans to replace, and with what, so that a reply has its thinking in `<think>` tags."""
        if self.is_tagged:
            return []

        edits = []
        thought = rf"(?P<open>{self.open_pattern}).*?(?:(?P<close>{self.close_pattern})|\Z)"
        for match in re.finditer(f"{thought}|{self.framing}", text, re.DOTALL):
            if not match["open"]:
                edits.append((*match.span(), ""))
                continue
            edits.append((*match.span("open"), "<think>"))
            if match["close"]:
                edits.append((*match.span("close"), "</think>"))
        return edits


# Only at the start: these tags are often plain text, which an answer may quote.
THINK_TAGS = Thinking("<think>\n", "\n</think>\n\n", r"\A\s*<think>", "</think>")

THINKING = {
    # gpt-oss
    "<|channel|>analysis": Thinking(
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant",
        open_pattern=r"<\|channel\|>analysis<\|message\|>",
        close_pattern=r"<\|end\|>",
        tokens=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        framing=(
            r"<\|start\|>assistant|<\|end\|>"
            r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>"
        ),
        answer_opening="<|channel|>final<|message|>",
    ),
    # Gemma 4
    "<channel|>": Thinking(
        opening="<|channel>thought\n",
        closing="\n<channel|>",
        open_pattern=r"<\|channel>(?:thought)?",
        close_pattern=r"<channel\|>",
        tokens=("<|channel>", "<channel|>"),
    ),
    # Mistral
    "[THINK]": Thinking("[THINK]", "[/THINK]", r"\[THINK\]", r"\[/THINK\]", ("[THINK]", "[/THINK]")),
    # Qwen, GLM, DeepSeek and most others
    "</think>": THINK_TAGS,
}
"""By a text that the source of the chat template has. The first that it has counts."""


def thinking_between(opening: str, closing: str, special_tokens: Collection[str]) -> Thinking:
    """Describe the thinking of a family that is not listed, from what its template writes around it."""
    return Thinking(
        opening,
        closing,
        open_pattern=rf"\A\s*{re.escape(opening.strip())}",
        close_pattern=r"\s*".join(map(re.escape, closing.split())),
        tokens=tuple(token for token in special_tokens if token in opening + closing),
    )


@dataclass(frozen=True)
class CallForm:
    """The markup of a reply's tool calls."""

    field: dict[str, Any] | None
    """The `tool_calls` field of a response template. Without one, `rollout.replies.find_calls` reads them."""
    start: str = NEVER
    """A pattern for what starts a call. Where `field` does not match as well, the call is malformed."""
    tokens: tuple[str, ...] = ()
    """The tokens of the markup, which may be special ones."""
    framing: str = NEVER
    """A pattern for the markup around the calls."""
    stop: str = ""
    """The token after the calls, if it is not the usual end of a turn. Some models' configs leave it out."""
    parse_arguments: Callable[[str], Any] | None = None
    """Reads the arguments, if `field` leaves them as text."""
    quotes_text: bool = True
    """Whether the markup tells the text "3" from the number 3. If not, only the tool's schema does."""
    is_single: bool = False
    """Whether a reply holds one call at most."""
    text_before: str = ""
    """A pattern for the markup up to the first tool's name, if templates misplace the text before that."""
    text_frame: tuple[str, str] = ("", "")
    """The markup around that text."""
    example: str = ""
    """A call to show the model, if the family's templates leave it to the caller to list the tools."""


def _calls(
    open_pattern: str, close_pattern: str | None, content: str = "json", **args: Any
) -> dict[str, Any]:
    """Return a field for calls whose opening has the group `name`, and whose body is the arguments."""
    transform = {"function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": open_pattern, "content": content, "content_args": args, "repeats": True}
    if close_pattern:
        field["close_pattern"] = close_pattern
    return field | {"transform": transform}


def _tagged_calls(open_pattern: str, close_pattern: str, argument: str, **args: Any) -> dict[str, Any]:
    """Return a field for calls with a tag for each argument.

    transformers skips what is no such tag, and accepts a call that is cut off. The tool would then run
    without some of its arguments. So other text becomes an argument without a name, and `end` stays empty.
    """
    field = _calls(
        f"{open_pattern}(?P<end>)",
        f"(?P<end>{close_pattern})",
        "xml-inline",
        tag_pattern=rf"{argument}|(?P<key>)(?P<value>\S.*)",
        value_parser={"name": "text", "args": {"strip": False}},
        **args,
    )
    field["transform"]["end"] = "{end}"
    return field


def _gemma_arguments(text: str) -> Any:
    """Read Gemma 4's dialect of JSON. transformers' reader fails on `None`, and on a key such as `a-b`."""
    pieces = text.split('<|"|>')
    for index, piece in enumerate(pieces):
        if index % 2:
            pieces[index] = json.dumps(piece)
        else:
            quoted = re.sub(r'(?<=[{,])\s*+([^{}\[\],:"]++):', lambda key: f'"{key[1].strip()}":', piece)
            pieces[index] = re.sub(r"\bNone(?=\s*[,\]}])", "null", quoted)
    return json.loads("".join(pieces))


def _deepseek(name: str, example: str) -> CallForm:
    """Return the form of DeepSeek V3 or V3.1, which differ in what they write around a tool's name."""
    tokens = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
    return CallForm(
        _calls(f"<｜tool▁call▁begin｜>{name}", "(?:```\n?)?<｜tool▁call▁end｜>"),
        start="<｜tool▁call▁begin｜>",
        tokens=tuple(f"<｜tool▁{token}｜>" for token in tokens),
        framing="<｜tool▁calls▁(?:begin|end)｜>",
        example=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{example}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    )


HERMES = CallForm(None)
"""`<tool_call>{...}</tool_call>`, and Qwen3.5's `<function=NAME>`.

A response template would end such a call at the first closing tag, though an argument may spell one.
"""

_RECIPIENT = r" ?to=(?:functions\.)?(?P<name>[^\s<]+)"

CALL_FORMS = {
    # GLM
    "<arg_key>": CallForm(
        _tagged_calls(
            r"<tool_call>\s*(?P<name>[^\s<]+)",
            r"</tool_call>(?<=(?:</arg_value>|<tool_call>[^<]*)\s*</tool_call>)",  # Not inside a value.
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        start="<tool_call>",
        tokens=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        stop="<|observation|>",
        quotes_text=False,
    ),
    # Qwen, and `model.chat_template=tools`
    "<tool_call>": HERMES,
    "<function=": HERMES,
    # gpt-oss names the tool before the channel in its template, and after it when it samples.
    " to=functions.": CallForm(
        _calls(
            rf"(?:{_RECIPIENT} ?<\|channel\|>\w+|<\|channel\|>\w+{_RECIPIENT}(?:<\|channel\|>\w+)?)"
            r" ?(?:<\|constrain\|>)?\w*<\|message\|>",
            None,
        ),
        start=r" to=(?<=(?:\A|<\|start\|>assistant|<\|channel\|>\w+) to=)",
        stop="<|call|>",
        is_single=True,
        text_before=r" to=functions\.",
        text_frame=("<|channel|>commentary<|message|>", "<|end|><|start|>assistant"),
    ),
    # Gemma 4
    "<|tool_call>": CallForm(
        _calls(r"<\|tool_call>call:(?P<name>[^\s{<]+)", r"<tool_call\|>", "text"),
        start=r"<\|tool_call>",
        tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
        stop="<|tool_response>",
        parse_arguments=_gemma_arguments,
        text_before=r"<\|tool_call>call:",
    ),
    # Mistral, from Small 3.2 on
    "[ARGS]": CallForm(
        _calls(r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        start=r"\[TOOL_CALLS\]",
        tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    # Earlier Mistral models write one JSON list.
    "[TOOL_CALLS]": CallForm(
        {
            "open": "[TOOL_CALLS]",
            "content": "json",
            "transform_each": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        tokens=("[TOOL_CALLS]",),
        text_before=r'\[TOOL_CALLS\] ?\[\{"name": "',
    ),
    # DeepSeek, from V3.2 on
    "｜DSML｜": CallForm(
        _tagged_calls(
            '<｜DSML｜ ?invoke name="(?P<name>[^"<]+)">',
            "</｜DSML｜ ?invoke>",
            '<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
            "(?P<value>.*?)</｜DSML｜ ?parameter>",
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        start="<｜DSML｜ ?invoke",
        tokens=("｜DSML｜",),
        framing=r"</?｜DSML｜ ?\w*calls>",
    ),
    # DeepSeek V3 and R1
    "function<｜tool▁sep｜>": _deepseek(
        r"function<｜tool▁sep｜>(?P<name>[^\s<]+)\s*```json",
        "function<｜tool▁sep｜>NAME\n```json\n{...}\n```",
    ),
    # DeepSeek V3.1
    "<｜tool▁sep｜>": _deepseek(r"(?P<name>[^\s<]+)<｜tool▁sep｜>", "NAME<｜tool▁sep｜>{...}"),
    # Llama 3.1 to 3.3 write bare JSON. An answer may be JSON too, so both keys must be there.
    '", "parameters": {': CallForm(
        _calls(
            r'(?:\A\s*|\n|<\|python_tag\|>\s*)\{\s*(?:"type":\s*"function",\s*)?'
            r'"name":\s*"(?P<name>[^"]+)",\s*"(?:parameters|arguments)":',
            r"\}\s*\Z",
        ),
        tokens=("<|python_tag|>",),
        stop="<|eom_id|>",
        is_single=True,
    ),
}
"""By a text that the chat template writes for a call. The first that it writes counts."""


def response_template(
    thinking: Thinking | None, calls: CallForm | None, stray_tokens: Collection[str]
) -> dict[str, Any]:
    """Return a response template for a reply's text, which starts with any thinking that the prompt opened.

    Args:
        thinking: Its markup, if the model has any.
        calls: Their markup, or None to leave them in the content.
        stray_tokens: What to leave out of the content, where no pattern has a use for it.
    """
    fields: dict[str, Any] = {}
    framing = []
    if thinking:
        patterns = {"open_pattern": thinking.open_pattern, "close_pattern": thinking.close_pattern}
        fields["reasoning_content"] = patterns | {"repeats": True, "join": "\n\n"}
        framing.append(thinking.framing)
    if calls and calls.field:
        fields["tool_calls"] = calls.field
        fields["unread_call"] = {"open_pattern": calls.start, "transform": True}
        framing.append(calls.framing)

    # Without `join`, the text after a call would replace the text before it.
    fields["content"] = {"content_args": {"strip": False}, "repeats": True, "join": ""}
    framing += map(re.escape, stray_tokens)
    if set(framing) - {NEVER}:
        fields["content"]["close_pattern"] = "|".join(framing)
    return {"start_anchor_pattern": r"\A", "fields": fields}
