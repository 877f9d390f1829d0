"""An episode's earlier calls, and the prompts that extend them.

Where a request goes on from an earlier reply, and the template keeps that reply and all before it, the
prompt starts with the very ids that were sampled. Any other request starts a new branch.

Every request brings the whole conversation again. Each message is hashed and stored only the first time,
and only the new text is rendered and tokenized.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlvr.models.chat import ChatFormat
from rlvr.rollout.renderer import Renderer
from rlvr.rollout.tokenized import Tokenized
from rlvr.tokens import TokenArray
from rlvr.types import Call, Message, Tool, arrays_of, digest


@dataclass(frozen=True)
class Prompt:
    """A rendered request. Its ids are `known_ids`, and then those of `new_text`."""

    messages: list[Message]
    """With the reasoning that the client left out put back."""
    tools: list[Tool]
    key: str
    """Names the conversation."""
    text: str
    known_ids: TokenArray
    new_text: str
    extends_call: bool = False
    """Whether `known_ids` has sampled ids, which tokenizing the text might not give."""
    repeats_stop: bool = False
    """Whether `new_text` starts with the stop token that `known_ids` ends with."""


@dataclass(frozen=True)
class _Earlier:
    """A call, and enough of its prompt's text to know it again. Keeping every text would be quadratic."""

    call: Call
    text_length: int
    text_hash: int | None
    """None if the agent was not shown all that was sampled."""

    def starts(self, text: str) -> bool:
        """Tell whether a text starts with the call's prompt."""
        return self.text_hash is not None and hash(text[: self.text_length]) == self.text_hash


@dataclass
class _Node:
    """A message at its place in a conversation, with all that has been worked out about it."""

    given: Message
    key: str
    """Names the conversation up to and including it."""
    earlier: _Earlier | None = None
    """The call whose reply it is."""
    complete: Message = field(default_factory=dict)
    """With what the client left out of that reply."""
    marked: Message = field(default_factory=dict)
    """Ready for the template."""


class History:
    """Replies are known again by what they say, and by the conversation up to them."""

    def __init__(self) -> None:
        self._earlier: dict[str, _Earlier] = {}
        self._nodes: dict[tuple[str, str, str], _Node] = {}
        self._renderer = Renderer()
        self._last_branch = Tokenized()
        """The last prompt that extended no call. A template that strips old thinking makes them all so."""
        self._tools: list[Tool] = []
        self._marked_tools: list[Tool] = []

    def add(self, prompt: Prompt, ids: TokenArray, call: Call, *, shown_whole: bool) -> None:
        """Remember a call and its text's ids. Only a reply that was shown whole can be extended."""
        if not prompt.extends_call:
            self._last_branch = Tokenized(prompt.text, ids)
        text_hash = hash(prompt.text) if shown_whole else None
        self._earlier[_key_after(prompt.key, call.reply)] = _Earlier(call, len(prompt.text), text_hash)

    def prompt(self, chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> Prompt:
        """Render a request. Many clients drop reasoning; whether it stays is for the template to say."""
        if tools != self._tools:
            self._tools = tools
            self._marked_tools = chat.marked(tools)
        nodes = self._look_up(chat, messages)
        complete = [node.complete for node in nodes]
        text = self._renderer.text(chat, [node.marked for node in nodes], self._marked_tools)
        key = nodes[-1].key

        for earlier in _kept_calls(chat, nodes, tools):
            if not earlier.starts(text):
                continue
            stop = chat.stop.search(text, earlier.text_length)
            if not stop:
                break
            arrays = arrays_of(earlier.call)
            return Prompt(
                complete,
                self._tools,
                key,
                text,
                known_ids=arrays.prompt_ids + arrays.sampled_ids,
                new_text=text[stop.start() :],
                extends_call=True,
                repeats_stop=not earlier.call.truncated,
            )
        known_ids, new_text = self._last_branch.reuse(chat, text)
        return Prompt(complete, self._tools, key, text, known_ids, new_text)

    def _look_up(self, chat: ChatFormat, messages: list[Message]) -> list[_Node]:
        """Return the node of each message, and make those that are new."""
        nodes = []
        key = ""
        for message in messages:
            place = (key, message["role"], message["content"])
            node = self._nodes.get(place)
            if node is None or node.given != message:
                node = self._nodes[place] = _Node(message, _key_after(key, message))
            key = node.key
            earlier = self._earlier.get(key) if message["role"] == "assistant" else None
            if not node.complete or earlier is not node.earlier:
                node.earlier = earlier
                node.complete = earlier.call.reply | node.given if earlier else node.given
                node.marked = chat.marked(node.complete)
            nodes.append(node)
        return nodes


def _key_after(key: str, message: Message) -> str:
    """Hash a conversation with one more message. A handoff swaps the system message, so that is left out."""
    if message["role"] == "system":
        return key
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return digest(key, message["role"], message["content"].strip(), calls)


def _kept_calls(chat: ChatFormat, nodes: list[_Node], tools: Sequence[Tool]) -> Iterator[_Earlier]:
    """Yield the calls whose replies the template keeps whole, the newest first."""
    replies = [(place, node.earlier) for place, node in enumerate(nodes) if node.earlier]
    if not replies:
        return
    messages = [node.complete for node in nodes]

    # Usually the newest reply is the one. Templates decide what to keep of it by what follows, so the
    # turns between the opening and it need not be rendered again.
    opening = next(place for place, message in enumerate(messages) if message["role"] == "assistant")
    if opening > 0:
        place, newest = replies.pop()
        window = messages[:opening] + messages[place:]
        if _is_kept(chat, chat.text(_outline(chat.mark, window), tools), window, opening):
            yield newest

    if replies:
        outline = chat.text(_outline(chat.mark, messages), tools)
        for place, earlier in reversed(replies):
            if _is_kept(chat, outline, messages, place):
                yield earlier


def _is_kept(chat: ChatFormat, outline: str, messages: list[Message], place: int) -> bool:
    """Tell whether a rendered outline has all of the reply at `place`, and ends it with a stop token."""
    before = outline.find(f"{chat.mark}-content-{place - 1}-")
    after = outline.find(f"{chat.mark}-content-{place + 1}-")
    texts = [key for key in ("content", "reasoning_content") if messages[place].get(key)]
    return (
        0 <= before < after
        and bool(chat.stop.search(outline, before, after))
        and all(f"{chat.mark}-{key}-{place}-" in outline for key in texts)
    )


def _outline(mark: str, messages: list[Message]) -> list[Message]:
    """Put a label in place of each text, so that the template shows which it keeps."""
    return [
        message
        | {key: f"{mark}-{key}-{place}-" for key in ("content", "reasoning_content") if message.get(key)}
        | ({} if message["role"] == "assistant" else {"content": f"{mark}-content-{place}-"})
        for place, message in enumerate(messages)
    ]
