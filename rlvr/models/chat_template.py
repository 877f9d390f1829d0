"""Run a model's chat template on any conversation that an agent may send.

Templates differ in what they take. One raises on a second system message and another drops it; one wants a
call's arguments as JSON text and another the reasoning under a key of its own. So each is tried on small
conversations of unique labels. Where it loses a label, and keeps it once the messages are rewritten, they are
rewritten from then on. A template that loses nothing gets the messages as they are.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from rlvr.models.image_template import ImageTemplate
from rlvr.models.markup import CALL_FORMS, THINK_TAGS, THINKING, CallForm, Thinking, thinking_between
from rlvr.types import Message, Tool, digest, tool_call

Rewrite = Callable[[list[Message]], list[Message]]

CALL_ID_CHARACTERS = 9
"""Some of Mistral's templates refuse a tool call's id of any other length."""


class ChatTemplate:
    """A tokenizer's chat template, and what it was found to write.

    Args:
        tokenizer: It has the template.
        variables: `model.template_args`.
        mark: A random text that no message contains.
        special_tokens: Those of the tokenizer.
        images: For a model that sees images. It is told here what the template does with them.
    """

    def __init__(
        self,
        tokenizer: Any,
        variables: dict[str, Any],
        mark: str,
        special_tokens: Collection[str],
        images: ImageTemplate | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self._mark = mark
        self._rewrites: list[Rewrite] = []
        self._lists_tools = True
        self._images = images
        self.calls: CallForm | None = None
        """The markup of its tool calls, unless it writes none or they are of no known form."""

        if images:
            self._try_parts(images)
        self._try_messages()
        self.thinking = self._try_thinking(special_tokens)
        """The markup of its thinking, if it knows any."""
        self._try_calls()
        if images:
            self._try_images(images)

    def text(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Apply the template. `options` go to it, over `model.template_args`."""
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        if self.calls and tools and not self._lists_tools:
            messages = _with_tool_list(messages, tools, self.calls.example)

        options = {"add_generation_prompt": True} | self._variables | options
        apply = partial(self._tokenizer.apply_chat_template, tools=tools or None, tokenize=False, **options)
        if self._images:
            apply = partial(self._images.text, apply)
        if self.calls and self.calls.text_before:
            return self._with_text_before_calls(apply, messages, self.calls)
        return apply(messages)

    def turns(self, messages: list[Message]) -> list[Message]:
        """Return a conversation with a message for each reply that the model would have had to sample."""
        return _one_call_each(messages) if _one_call_each in self._rewrites else messages

    def label(self, name: str) -> str:
        """Return a text that no message contains, and that is a valid name for a tool or an argument."""
        return f"{name}_{self._mark}"

    def probe(self, messages: list[Message], tools: Sequence[Tool] = (), *, prompt: bool = False) -> str:
        """Return what the template writes for a made-up conversation, which is nothing if it raises."""
        try:
            return self.text(messages, tools, add_generation_prompt=prompt)
        except Exception:
            return ""

    def made_up(self, role: str, name: str) -> Message:
        """Return a message whose content is a label."""
        return {"role": role, "content": self.label(name)}

    def made_up_calls(
        self, *names: str, id_length: int = CALL_ID_CHARACTERS
    ) -> tuple[list[Message], list[Tool]]:
        """Return a question, a reply that calls these tools, and their results; and a list of tools."""
        calls = []
        results = []
        for index, name in enumerate(names):
            call_id = str(index).zfill(id_length)
            calls.append(tool_call(call_id, self.label(name), {self.label("key"): self.label("value")}))
            result = self.made_up("tool", f"result_of_{index}")
            results.append(result | {"tool_call_id": call_id, "name": self.label(name)})

        parameters = {"type": "object", "properties": {}}
        schema = {"name": self.label("listed"), "description": "", "parameters": parameters}
        reply = {"role": "assistant", "content": "", "tool_calls": calls}
        return [self.made_up("user", "question"), reply, *results], [{"type": "function", "function": schema}]

    def _keeps(self, messages: list[Message], tools: Sequence[Tool] = ()) -> bool:
        """Tell whether the template writes every label of a conversation, and no object as Python would."""
        text = self.probe(messages, tools)
        labels = re.findall(rf"\w+_{self._mark}", json.dumps(messages))
        return all(label in text and f"{{'{label}'" not in text for label in labels)

    def _adopt_if_needed(self, rewrite: Rewrite, messages: list[Message], tools: Sequence[Tool] = ()) -> None:
        """Use a rewrite from now on, if the template keeps this conversation only with it."""
        if self._keeps(messages, tools):
            return
        self._rewrites.append(rewrite)
        if not self._keeps(messages, tools):
            self._rewrites.pop()

    def _try_parts(self, images: ImageTemplate) -> None:
        """Find out whether the template takes a plain text, and what it writes for an image."""
        images.needs_parts = not self._keeps([self.made_up("user", "question")])

        before, after = self.label("before"), self.label("after")
        parts = [{"type": "text", "text": before}, {"type": "image"}, {"type": "text", "text": after}]
        try:
            messages = [{"role": "user", "content": parts}]
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables)
        except Exception:  # The run goes on until it meets an image.
            return
        spelling = text.partition(before)[2].partition(after)[0]
        if images.placeholder in spelling:
            images.spelling = spelling

    def _try_images(self, images: ImageTemplate) -> None:
        """Find out in whose messages the template takes parts. `tools.jinja`, for one, joins only texts."""
        calls, tools = self.made_up_calls("called")
        for messages in (calls[:1], calls):
            *earlier, last = messages
            shown = last | {"content": f"{last['content']}{self._mark}<trial 1 1>"}
            images.roles_with_parts.add(last["role"])
            if not self._keeps([*earlier, shown], tools) and self._keeps(messages, tools):
                images.roles_with_parts.remove(last["role"])

    def _try_messages(self) -> None:
        """Find out whether the template takes a second system message, and an empty reply."""
        first = self.made_up("system", "first")
        second = self.made_up("system", "second")
        question = self.made_up("user", "question")
        self._adopt_if_needed(_join_leading_system, [first, second, question])

        conversation = [first, question, self.made_up("assistant", "answer")]
        self._adopt_if_needed(_later_system_as_user, [*conversation, second, self.made_up("user", "next")])

        empty = {"role": "assistant", "content": ""}
        self._adopt_if_needed(_space_for_empty_replies, [question, empty, self.made_up("user", "next")])

    def _try_thinking(self, special_tokens: Collection[str]) -> Thinking | None:
        """Find out under which key the template takes reasoning, and return the markup that it gets."""
        question = self.made_up("user", "question")
        reply = self.made_up("assistant", "answer") | {"reasoning_content": self.label("thought")}
        for key in ("thinking", "reasoning"):
            self._adopt_if_needed(partial(_reasoning_under, key), [question, reply])

        before, _, after = self.probe([question, reply]).partition(self.label("thought"))
        closing, has_answer, _ = after.partition(self.label("answer"))
        prompt = self.probe([question], prompt=True)
        source = str(self._tokenizer.chat_template)
        known = next((thinking for text, thinking in THINKING.items() if text in source), None)
        if known is THINK_TAGS and before.startswith(prompt) and closing.strip() == "</think>":
            return replace(THINK_TAGS, closing=closing)  # Templates differ in the blank lines around it.
        if known or not has_answer:
            return known

        shared = commonprefix([before, prompt])  # noqa: RUF071 - these are no paths
        opening = before[len(re.sub(r"<[^<>]*\Z", "", shared)) :]  # Two tags may start alike.
        if not opening.strip():  # The prompt opens the thinking, with its last tag.
            opening = before[before.rfind("<") :] if "<" in before else ""
        if opening.strip() and closing.strip():
            return thinking_between(opening, closing, special_tokens)
        return None

    def _try_calls(self) -> None:
        """Find out how the template takes tool calls, and which markup it gives them."""
        messages, tools = self.made_up_calls("called")
        self._adopt_if_needed(_arguments_as_text, messages, tools)
        self._adopt_if_needed(_short_call_ids, *self.made_up_calls("called", id_length=20))

        text = self.probe(messages, tools)
        reply = text.partition(self.label("question"))[2].partition(self.label("result_of_0"))[0]
        self.calls = next((form for marker, form in CALL_FORMS.items() if marker in reply), None)
        if self.calls and self.calls.is_single:
            self._adopt_if_needed(_one_call_each, *self.made_up_calls("called", "other"))
        if self.calls and self.calls.example:
            self._lists_tools = self.label("listed") in text
        if self.calls and self.calls.text_before:
            messages[1]["content"] = self.label("text")
            if not self._keeps(messages, tools):  # This template starts a call otherwise.
                self.calls = replace(self.calls, text_before="")

    def _with_text_before_calls(
        self, apply: Callable[[list[Message]], str], messages: list[Message], form: CallForm
    ) -> str:
        """Apply a template that misplaces the text of a reply with calls.

        Gemma 4's writes it after the tools' results and ends the turn, gpt-oss's takes it for thinking, and
        Mistral Nemo's refuses it. So the template is not given the text, and a label in the first tool's name
        shows where it goes.
        """
        without_text = list(messages)
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message["content"]:
                first, *others = message["tool_calls"]
                function = first["function"] | {"name": f"{self._mark}:{index}:{first['function']['name']}"}
                calls = [first | {"function": function}, *others]
                without_text[index] = message | {"content": "", "tool_calls": calls}

        def restored(label: re.Match[str]) -> str:
            if not label["start"]:  # The name is written with the tool's result too.
                return ""
            return messages[int(label["index"])]["content"].join(form.text_frame) + label["start"]

        pattern = rf"(?P<start>{form.text_before})?{self._mark}:(?P<index>\d+):"
        return re.sub(pattern, restored, apply(without_text))


def _is_system(message: Message) -> bool:
    """Tell whether a message is a system message."""
    return message["role"] == "system"


def _joined(role: str, messages: Sequence[Message]) -> Message:
    """Make one message of several."""
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def _join_leading_system(messages: list[Message]) -> list[Message]:
    """Make one message of the system messages that a conversation starts with."""
    leading = list(takewhile(_is_system, messages))
    if len(leading) < 2:
        return messages
    return [_joined("system", leading), *messages[len(leading) :]]


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    """Give the user each later system message. It joins the user's message beside it, as roles alternate."""
    rewritten = list(takewhile(_is_system, messages))
    follows_system = False
    for message in messages[len(rewritten) :]:
        joins = _is_system(message) or (follows_system and message["role"] == "user")
        if joins and rewritten[-1]["role"] == "user":
            rewritten[-1] = _joined("user", [rewritten[-1], message])
        else:
            rewritten.append(_joined("user", [message]) if joins else message)
        follows_system = _is_system(message)
    return rewritten


def _space_for_empty_replies(messages: list[Message]) -> list[Message]:
    """Put a space in each reply that has nothing. The policy may stop at once, and its episode must go on."""
    parts = ("content", "reasoning_content", "tool_calls")
    return [
        message | {"content": " "}
        if message["role"] == "assistant" and not any(map(message.get, parts))
        else message
        for message in messages
    ]


def _reasoning_under(key: str, messages: list[Message]) -> list[Message]:
    """Give each reply's reasoning another key as well."""
    return [
        message | {key: message["reasoning_content"]} if message.get("reasoning_content") else message
        for message in messages
    ]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    """Write the arguments of each tool call as JSON text."""
    rewritten = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or []:
            arguments = call["function"]["arguments"]
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        rewritten.append(message | {"tool_calls": calls} if calls else message)
    return rewritten


def _short_call_ids(messages: list[Message]) -> list[Message]:
    """Give the ids of calls and results `CALL_ID_CHARACTERS`. Data and agents bring ids of their own."""

    def short(call_id: str) -> str:
        return call_id if len(call_id) == CALL_ID_CHARACTERS else digest(call_id)[:CALL_ID_CHARACTERS]

    rewritten = []
    for message in messages:
        if message.get("tool_calls"):
            message = message | {
                "tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]
            }
        elif "tool_call_id" in message:
            message = message | {"tool_call_id": short(message["tool_call_id"])}
        rewritten.append(message)
    return rewritten


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Split each reply with several calls into replies with one, each followed by its result."""
    rewritten = []
    waiting: list[Message] = []  # The replies that have been split off, and are not written yet.
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            rewritten += [message, *waiting[:1]]
            del waiting[:1]
            continue
        rewritten += waiting

        calls = message.get("tool_calls") or []
        if len(calls) < 2:
            rewritten.append(message)
            waiting = []
            continue

        # Results may come in another order than their calls.
        results = takewhile(lambda later: later["role"] == "tool", messages[index + 1 :])
        places = {result.get("tool_call_id"): place for place, result in enumerate(results)}
        first, *others = sorted(calls, key=lambda call: places.get(call.get("id"), len(calls)))
        rewritten.append(message | {"tool_calls": [first]})
        bare = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
        waiting = [bare | {"content": "", "tool_calls": [call]} for call in others]
    return rewritten + waiting


def _with_tool_list(messages: list[Message], tools: Sequence[Tool], example: str) -> list[Message]:
    """Add the tools to the system message, with an example of a call."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = {"role": "system", "content": f"Call a tool with {example}. Tools:\n{schemas}"}
    if _is_system(messages[0]):
        return [_joined("system", [messages[0], guide]), *messages[1:]]
    return [guide, *messages]
