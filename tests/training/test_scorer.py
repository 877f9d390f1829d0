"""Tokens reach the model as arrays."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from rlvr.tokens import TokenArray
from rlvr.training.update import Updater
from tests.tiny import make_policy, off_policy_samples


@pytest.mark.parametrize("family", ["llama", "mamba"], ids=["tree", "rows"])
def test_scoring_never_turns_token_arrays_into_python_numbers(tiny, family):
    updater = Updater(make_policy(tiny(family), micro_batch_tokens=60))
    lists = off_policy_samples()
    expected = np.concatenate(updater.scores(lists))
    arrays = []
    for sample in lists:
        prompt = TokenArray.of(sample.prompt_ids[:2]) + sample.prompt_ids[2:]
        arrays.append(replace(sample, prompt_ids=prompt, sampled_ids=TokenArray.of(sample.sampled_ids)))
    forbidden = mock.Mock(side_effect=AssertionError("a Python number for each token"))
    with mock.patch.multiple(TokenArray, __iter__=forbidden, tolist=forbidden):
        assert np.array_equal(np.concatenate(updater.scores(arrays)), expected)
