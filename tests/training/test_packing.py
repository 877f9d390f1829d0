"""Packing long conversations costs what their tokens do, however many calls they have."""

import time

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvr.tokens import TokenArray
from rlvr.training.micro_batches import split_into_rounds
from rlvr.training.packing import Tree, path_of
from tests.tiny import sample


def episodes(count, turns, tokens=325):
    rng = np.random.default_rng(0)
    task = TokenArray.of(rng.integers(1000, size=100))
    samples = []
    for episode in range(count):
        prompt = task
        for _ in range(turns):
            reply = TokenArray.of(rng.integers(1000, size=tokens))
            samples.append(sample(prompt, reply, episode=episode))
            prompt = prompt + reply + rng.integers(1000, size=tokens)
    return samples


def cpu_seconds_to_pack(samples):
    start = time.thread_time()
    for batches in split_into_rounds(samples, 40960, 8, tree=True):
        for batch in batches:
            Tree.of([path_of(s) for s in batch.samples])
    return time.thread_time() - start


def test_many_long_episodes_are_packed_in_a_moment():
    assert cpu_seconds_to_pack(episodes(64, 50)) < 3  # Comparing every call's whole prompt takes a minute.


def test_a_conversation_stays_in_one_micro_batch_even_over_the_budget():
    samples = episodes(3, 10)
    batches = [batch for batches in split_into_rounds(samples, 1000, 2, tree=True) for batch in batches]
    assert [len({s.episode for s in batch.samples}) for batch in batches] == [1, 1, 1]
    assert [batch.tokens for batch in batches] == [len(path_of(samples[-1]))] * 3


@st.composite
def branching_calls(draw):
    """Each call goes on from any earlier one of its episode, or from a rewritten part of it."""
    few_tokens = st.lists(st.integers(0, 1), min_size=1, max_size=3)
    samples = []
    for episode in range(draw(st.integers(1, 3))):
        histories = [[0]]
        for _ in range(draw(st.integers(1, 8))):
            history = draw(st.sampled_from(histories))
            prompt = history[: draw(st.sampled_from([1, 2, len(history)]))] + draw(few_tokens)
            samples.append(sample(prompt, draw(few_tokens), episode=episode))
            histories.append(prompt + samples[-1].sampled_ids)
    return samples


@settings(deadline=None, derandomize=True)
@given(branching_calls(), st.sampled_from([1, 8, 20, 1000]), st.sampled_from([1, 3]))
def test_every_call_is_packed_once_and_the_count_of_tokens_is_the_trees(samples, budget, ranks):
    batches = [batch for batches in split_into_rounds(samples, budget, ranks, tree=True) for batch in batches]
    assert sorted(id(s) for batch in batches for s in batch.samples) == sorted(map(id, samples))
    for batch in batches:
        paths = [list(path_of(s)) for s in batch.samples]
        prefixes = {tuple(path[: end + 1]) for path in paths for end in range(len(path))}
        tree = Tree.of(paths)
        assert batch.tokens == len(tree.tokens) == len(prefixes)
        assert [tree.tokens[places].tolist() for places in tree.paths] == paths
        assert batch.tokens <= max(budget, *map(len, paths))
