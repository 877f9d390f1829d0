"""A long conversation's turns are each tokenized and kept once, in RL and in SFT."""

import pickle

import pytest

from rlvr import Task, Turn
from rlvr.engines.chat import ChatFormat
from rlvr.rollout.encoder import GrowingTextEncoder
from rlvr.rollout.imitation import imitate
from rlvr.types import arrays_of
from tests.rollout.playing import chat_of, extends, play
from tests.rollout.test_gateway import Scripted
from tests.tiny import EOS

TURNS = 30


@pytest.fixture
def tokenized(monkeypatch):
    """The number of tokens that each call of the tokenizer made."""
    counts, encode = [], ChatFormat.encode

    def counted(self, text, **options):
        counts.append(len(ids := encode(self, text, **options)))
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
    groups, _ = play(tiny(), Chatty, Scripted([70, EOS]), max_turns=TURNS, max_new_tokens=4)
    calls = groups[0].episodes[0].calls
    assert len(calls) == TURNS and all(map(extends, calls[1:], calls))
    assert sum(tokenized) < 1.5 * len(calls[-1].prompt_ids)
    assert calls[-1].messages[0] is calls[0].messages[0]
    assert arrays_of(calls[-1]).prompt_ids.parts[0] is arrays_of(calls[0]).prompt_ids.parts[0]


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
    encoder = GrowingTextEncoder(chat)
    for text in [
        "a",
        f"a{stop}b",
        f"a{stop}b{stop} c",
        f"a{stop}B{stop}",
        f"a{stop}Bc",
        "",
        f"{stop}{stop}x",
    ]:
        assert encoder.ids(text) == chat.ids(text)
