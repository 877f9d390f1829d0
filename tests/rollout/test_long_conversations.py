"""A long conversation's turns are each tokenized and kept once, in RL and in SFT."""

import asyncio
import json
import pickle
import threading

import pytest

from rlvr import Task, Turn
from rlvr.data import stored_calls
from rlvr.models.chat import ChatFormat
from rlvr.rollout.encoder import LONG_CHARACTERS, PromptEncoder
from rlvr.rollout.history import History
from rlvr.rollout.imitation import imitate
from rlvr.rollout.tokenized import Tokenized
from rlvr.types import arrays_of
from tests.rollout.playing import ODD, chat_of, extends, roll_out
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

TURNS = 30


@pytest.fixture
def tokenized(monkeypatch):
    """The number of tokens that each call of the tokenizer made."""
    counts = []
    encode = ChatFormat.encode

    def counted(self, text, **options):
        ids = encode(self, text, **options)
        counts.append(len(ids))
        return ids

    monkeypatch.setattr(ChatFormat, "encode", counted)
    return counts


class Chatty:
    def __init__(self, task):
        self.turns = 0

    async def reset(self):
        return "Go"

    async def step(self, reply):
        self.turns += 1
        return Turn(str(self.turns), done=self.turns == TURNS)


def test_the_gateway_tokenizes_and_keeps_each_turn_once(tiny, tokenized):
    groups, _ = roll_out(tiny(), Chatty, Scripted([70, EOS]), max_turns=TURNS, max_new_tokens=4)
    calls = groups[0].episodes[0].calls
    assert len(calls) == TURNS and all(map(extends, calls[1:], calls))
    assert sum(tokenized) < 1.5 * len(calls[-1].prompt_ids)
    assert calls[-1].messages[0] is calls[0].messages[0]
    assert arrays_of(calls[-1]).prompt_ids.parts[0] is arrays_of(calls[0]).prompt_ids.parts[0]


STRIPS_THINKING = (
    "{# </think> #}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
)


def test_that_holds_too_where_old_thinking_is_stripped(tiny, tokenized, monkeypatch):
    renders = []
    render = ChatFormat.marked_text

    def counted_render(*arguments, **options):
        renders.append(arguments)
        return render(*arguments, **options)

    monkeypatch.setattr(ChatFormat, "marked_text", counted_render)
    options = {"template": STRIPS_THINKING, "max_turns": TURNS, "max_new_tokens": 30}
    groups, _ = roll_out(tiny(), Chatty, lambda _: "<think>hm</think>Yes", **options)
    calls = groups[0].episodes[0].calls
    assert len(calls) == TURNS and not any(map(extends, calls[1:], calls))
    assert sum(tokenized) < 2 * len(calls[-1].prompt_ids)
    assert len(renders) < 4 * TURNS + 10  # The launch renders a few replies of its own.

    chat, _ = chat_of(tiny(), STRIPS_THINKING)
    assert [call.prompt_ids for call in calls] == [chat.render(call.messages) for call in calls]

    monkeypatch.setattr(stored_calls, "LEAST_SHARED_IDS", 20)
    stored = json.loads(json.dumps(stored_calls.shortened([vars(call) for call in calls])))
    assert sum(len(call["prompt_ids"]) for call in stored) < 2 * len(calls[-1].prompt_ids)
    assert sum(len(call["messages"]) for call in stored) < 3 * TURNS
    assert stored_calls.whole(stored) == [vars(call) | {"images": []} for call in calls]


def test_a_conversation_that_opens_with_a_greeting_extends_its_sampled_ids(tiny):
    class Greeting(Chatty):
        async def reset(self):
            return [{"role": "assistant", "content": "Welcome"}, {"role": "user", "content": "Go"}]

    groups, _ = roll_out(tiny(), Greeting, lambda _: f"a{ODD}", max_turns=4)
    calls = groups[0].episodes[0].calls
    assert len(calls) == 4 and all(map(extends, calls[1:], calls))


def test_the_loop_never_waits_for_the_tokenizers_thread(tiny, monkeypatch):
    chat, _ = chat_of(tiny())
    release = threading.Event()
    threads = []

    def slow_ids(text):
        threads.append(threading.current_thread())
        release.wait(10)
        return [len(text)]

    async def main():
        encoder = PromptEncoder(chat)
        prompts = [History().prompt(chat, Task("x" * size).messages, []) for size in (LONG_CHARACTERS, 1)]
        asyncio.get_running_loop().call_later(0.05, release.set)
        await asyncio.gather(*map(encoder.new_ids, prompts))
        encoder.close()

    monkeypatch.setattr(chat, "ids", slow_ids)
    asyncio.run(main())
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_a_demonstration_is_tokenized_and_kept_in_proportion_to_its_length(tiny, tokenized):
    chat, _ = chat_of(tiny())
    turn = [{"role": "user", "content": "question " * 20}, {"role": "assistant", "content": "answer"}]
    messages = turn * TURNS
    samples = list(imitate(chat, Task("", [{"messages": messages, "tools": []}])))
    length = len(samples[-1].prompt_ids)
    assert sum(tokenized) < 2 * length
    assert len(pickle.dumps([sample.prompt_ids for sample in samples])) < 12 * length
    assert [s.prompt_ids for s in samples] == [chat.render(messages[:end]) for end in range(1, 2 * TURNS, 2)]


def test_a_text_that_rewrites_the_last_one_is_tokenized_anew(tiny):
    chat, _ = chat_of(tiny())
    stop = chat.tokenizer.decode([EOS])
    last = Tokenized()
    for text in [
        "a",
        f"a{stop}b",
        f"a{stop}b{stop} c",
        f"a{stop}B{stop}",
        f"a{stop}Bc",
        "",
        f"{stop}{stop}x",
    ]:
        known_ids, rest = last.reuse(chat, text)
        last = Tokenized(text, known_ids + chat.ids(rest))
        assert last.ids == chat.ids(text)
