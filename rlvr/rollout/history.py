"""An episode's earlier calls, and the prompts that extend them.

Tokenizing a reply's text need not give the ids that were sampled. So where a request goes on from an earlier
reply, and the template keeps that reply and all before it, the prompt starts with the very ids that were
sampled. The turns then form one sequence, which the trainer computes once. Any other request starts a new
branch.

Every request brings the whole conversation again. Each message is hashed and stored only the first time,
and only the new text is rendered and tokenized.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rlvr.models.chat import ChatFormat
from rlvr.rollout.outline import Outline
from rlvr.rollout.renderer import Renderer
from rlvr.rollout.tokenized import Tokenized
from rlvr.tokens import TokenArray
from rlvr.types import Call, Message, Tool, arrays_of, digest


@dataclass(frozen=True)
class Prompt:
    """A rendered request. Its ids are `known_ids`, and then those of `new_text`."""

    messages: list[Message]
    """The request's messages, with the reasoning that the client left out put back."""
    tools: list[Tool]
    key: str
    """A hash of the conversation."""
    text: str
    """All that the template wrote."""
    known_ids: TokenArray
    new_text: str
    extends_call: bool = False
    """Whether `known_ids` has sampled ids, which tokenizing the text might not give."""
    repeats_stop: bool = False
    """Whether `new_text` starts with the stop token that `known_ids` ends with."""


@dataclass(frozen=True)
class _EarlierCall:
    """A call, and enough of its prompt's text to know it again. Keeping every text would be quadratic."""

    call: Call
    prompt_characters: int
    prompt_hash: int | None
    """None if the agent was not shown all that was sampled, so that no prompt may extend the call."""

    def prompt_is_prefix_of(self, text: str) -> bool:
        """Tell whether a text starts with the call's prompt."""
        return self.prompt_hash is not None and hash(text[: self.prompt_characters]) == self.prompt_hash


@dataclass
class _Node:
    """A message at its place in a conversation, with all that has been worked out about it."""

    given: Message
    """The message as the client sent it."""
    key: str
    """A hash of the conversation up to and including the message."""
    earlier: _EarlierCall | None = None
    """The call that sampled the message, if it is one of the policy's replies."""
    complete: Message = field(default_factory=dict)
    """The message with what the client left out of that reply."""
    marked: Message = field(default_factory=dict)
    """The complete message after `ChatFormat.marked`, ready for the template."""


class History:
    """Turns one episode's requests into prompts that reuse the ids of its earlier calls.

    Clients need not echo any id: a reply is known again by what it says, and by the conversation up to it.
    """

    def __init__(self) -> None:
        self._calls: dict[str, list[_EarlierCall]] = {}
        """By the key of the conversation that ends with their reply. With `n`, several may say the same."""
        self._nodes: dict[tuple[str, str, str], _Node] = {}
        """By the key of the conversation before the message, its role and its content."""
        self._renderer = Renderer()
        self._last_branch = Tokenized()
        """The last prompt that extended no call. A template that strips old thinking makes them all so."""
        self._tools: list[Tool] = []
        self._marked_tools: list[Tool] = []

    def add(self, prompt: Prompt, ids: TokenArray, call: Call, *, shown_whole: bool) -> None:
        """Remember a call, so that later prompts can extend it.

        Args:
            prompt: What `prompt` returned for the call's request.
            ids: The ids of the prompt's text.
            call: The call, with its reply.
            shown_whole: Whether the agent got all that was sampled. If not, the call is never extended.
        """
        if not prompt.extends_call:
            self._last_branch = Tokenized(prompt.text, ids)
        prompt_hash = hash(prompt.text) if shown_whole else None
        alike = self._calls.setdefault(_key_after(prompt.key, call.reply), [])
        alike.append(_EarlierCall(call, len(prompt.text), prompt_hash))

    def prompt(self, chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> Prompt:
        """Render a request, and find the ids that it is already known to start with."""
        if tools != self._tools:
            self._tools = tools
            self._marked_tools = chat.marked(tools)
        nodes = self._look_up(chat, messages)
        complete_messages = [node.complete for node in nodes]
        text = self._renderer.text(chat, [node.marked for node in nodes], self._marked_tools)
        key = nodes[-1].key

        for earlier in self._kept_calls(chat, nodes):
            if not earlier.prompt_is_prefix_of(text):
                continue
            # The sampled ids stand in for the template's text of the reply, up to its stop token.
            stop = chat.stop.search(text, earlier.prompt_characters)
            arrays = arrays_of(earlier.call)
            if not stop or not chat.may_follow(int(arrays.sampled_ids[-1]), stop[0]):
                break
            return Prompt(
                complete_messages,
                self._tools,
                key,
                text,
                known_ids=arrays.prompt_ids + arrays.sampled_ids,
                new_text=text[stop.start() :],
                extends_call=True,
                repeats_stop=not earlier.call.truncated,
            )

        known_ids, new_text = self._last_branch.reuse(chat, text)
        return Prompt(complete_messages, self._tools, key, text, known_ids, new_text)

    def _look_up(self, chat: ChatFormat, messages: list[Message]) -> list[_Node]:
        """Return the node of each message, and make those that are new."""
        nodes = []
        key = ""
        for message in messages:
            place = (key, message["role"], str(message["content"]))
            node = self._nodes.get(place)
            if node is None or node.given != message:
                node = _Node(message, _key_after(key, message))
                self._nodes[place] = node
            key = node.key

            alike = self._calls.get(key) if message["role"] == "assistant" else None
            earlier = _source_of(message, alike) if alike else None
            if not node.complete or earlier is not node.earlier:
                node.earlier = earlier
                # Many clients drop reasoning. It is put back, since it is for the template to keep or strip.
                node.complete = earlier.call.reply | node.given if earlier else node.given
                node.marked = chat.marked(node.complete)
            nodes.append(node)
        return nodes

    def _kept_calls(self, chat: ChatFormat, nodes: list[_Node]) -> Iterator[_EarlierCall]:
        """Yield the calls whose replies the template keeps whole in this conversation, the newest first."""
        replies = [(index, node.earlier) for index, node in enumerate(nodes) if node.earlier]
        if not replies:
            return
        messages = [node.complete for node in nodes]

        # Usually the newest reply is the one. Templates decide what to keep of it by what follows, so the
        # turns between the opening and it need not be rendered again.
        first_reply = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
        if first_reply > 0:
            index, newest = replies.pop()
            window = messages[:first_reply] + messages[index:]
            if Outline(chat, window, self._tools).keeps(first_reply):
                yield newest

        if replies:
            outline = Outline(chat, messages, self._tools)
            for index, earlier in reversed(replies):
                if outline.keeps(index):
                    yield earlier


def _source_of(message: Message, alike: list[_EarlierCall]) -> _EarlierCall:
    """Of the calls that gave the same reply, return the last with a message's reasoning and calls' ids."""
    if len(alike) > 1:
        keys = message.keys() & {"reasoning_content", "tool_calls"}
        for earlier in reversed(alike):
            if all(earlier.call.reply.get(key) == message[key] for key in keys):
                return earlier
    return alike[-1]


def _key_after(key: str, message: Message) -> str:
    """Hash a conversation with one more message. A handoff swaps the system message, so that is left out."""
    if message["role"] == "system":
        return key
    calls = [call["function"] for call in message.get("tool_calls", [])]
    content = message["content"]  # An image's part has its hash.
    return digest(key, message["role"], content.strip() if isinstance(content, str) else content, calls)
