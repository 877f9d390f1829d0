"""Tokens are kept in arrays, and still act as lists in users' code."""

import copy
import dataclasses
import json
import pickle
import tracemalloc

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvr.tokens import RECENT_LISTS, TokenArray
from rlvr.types import Call, arrays_of

pieces = st.lists(st.lists(st.integers(0, 2), max_size=4), max_size=4)


def as_list_and_array(parts):
    """The same sequence as a list, and as arrays whose borders are those of `parts`."""
    values = []
    array = TokenArray()
    for part in parts:
        values += part
        array += part
    return values, array


@settings(deadline=None, derandomize=True)
@given(pieces, pieces, st.slices(12))
def test_an_array_agrees_with_the_list_wherever_its_borders_are(left_parts, right_parts, cut):
    left, left_array = as_list_and_array(left_parts)
    right, right_array = as_list_and_array(right_parts)
    assert list(left_array) == left_array.tolist() == left
    assert list(left_array[cut]) == left[cut]
    assert [left_array[i] for i in range(-len(left), len(left))] == left + left
    assert list(left_array + right_array) == list(left + right_array) == left + right
    assert (left_array == right_array) == (left_array == right) == (left == right)
    assert (left_array < right_array) == (left < right)
    assert left_array.starts_with(right_array) == (left[: len(right)] == right)
    assert (left_array + right).shared_length(left_array) == len(left)
    assert pickle.loads(pickle.dumps(left_array)) == left


def test_no_value_is_rounded():
    for values in ([0.1, -1e-300], [2**40, 1], [-0.5, float("-inf")]):
        assert TokenArray.of(values).tolist() == values


def make_call(prompt, sampled):
    return Call(
        messages=[],
        text="",
        prompt_ids=prompt,
        sampled_ids=sampled,
        logprobs=[-0.25] * len(sampled),
        versions=[3] * len(sampled),
        truncated=False,
    )


def test_a_calls_fields_are_lists_to_all_that_users_hand_them_to():
    call = make_call([1, 2, 3], [4, 5])
    assert type(call.prompt_ids) is list
    assert type(call.prompt_ids[0]) is int
    assert call.prompt_ids + call.sampled_ids == [1, 2, 3, 4, 5]
    assert json.loads(json.dumps(dataclasses.asdict(call)))["logprobs"] == [-0.25, -0.25]
    assert json.dumps(call, default=vars) == json.dumps(dataclasses.asdict(call))
    assert Call(**vars(call)) == call
    assert torch.tensor(call.sampled_ids).dtype == torch.int64
    assert dataclasses.replace(call, sampled_ids=[6, 7]).versions == [3, 3]
    assert copy.deepcopy(call) == call
    assert pickle.loads(pickle.dumps(call)) == call
    assert make_call([1, 2, 9], [4, 5]) != call


def test_a_call_made_by_hand_may_have_placeholders():
    call = Call([], "text", None, [4], None, 0, False)
    assert (call.prompt_ids, call.sampled_ids, call.versions) == (None, [4], 0)


def test_changing_such_a_list_changes_neither_what_is_trained_nor_another_call():
    prompt = TokenArray.of([1, 2, 3])
    call = make_call(prompt, [4])
    sibling = make_call(prompt, [5])
    call.prompt_ids.append(9)
    assert arrays_of(call).prompt_ids == sibling.prompt_ids == [1, 2, 3]


def conversation(turns, tokens):
    """Calls that each go on from the last, with so many tokens in each message and each reply."""
    calls = [make_call(np.arange(tokens), np.arange(tokens))]
    while len(calls) < turns:
        last = arrays_of(calls[-1])
        prompt = last.prompt_ids + last.sampled_ids + np.arange(tokens)
        calls.append(make_call(prompt, np.arange(tokens)))
    return calls


def test_a_conversations_pickle_holds_each_token_once():
    tokens = 50 * 2 * 300
    bytes_per_token = len(pickle.dumps(conversation(turns=50, tokens=300))) / tokens
    assert bytes_per_token < 6  # An id takes 4.


def test_the_lists_that_users_have_read_do_not_pile_up():
    calls = [make_call([1], np.arange(1000, 3000)) for _ in range(10 * RECENT_LISTS)]
    tracemalloc.start()
    assert sum(len(call.sampled_ids) for call in calls) == 2000 * len(calls)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    bytes_per_list = 2000 * 40  # A Python int and the pointer to it.
    assert held < 2 * RECENT_LISTS * bytes_per_list
