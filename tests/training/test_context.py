"""Context parallelism's memory and refusals. test_layouts.py compares its updates with one process's."""

from unittest import mock

import numpy as np
import pytest

from benchmarks.context_memory import measure
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.training.context import Context
from rlvr.training.scorer import Scorer
from tests.tiny import CPU, make_model


def group_of(size):
    """Stand in for a process group, where nothing is sent."""
    return mock.Mock(**{"size.return_value": size, "rank.return_value": 0})


def test_two_ranks_save_two_fifths_of_an_updates_memory():
    assert measure("qwen3", 2048, ranks=2, checkpointing=False)["saved"] >= 0.4


@pytest.mark.parametrize("count", [1, 3, 8, 9])
def test_the_heads_work_is_dealt_out_evenly(count):
    shares = Context(CPU.device, group_of(4)).shares(count)
    assert {len(share) for share in shares} == {-(-count // 4)}
    assert np.concatenate(shares)[:count].tolist() == list(range(count))


@pytest.mark.parametrize(
    ("family", "context", "tensor", "message"),
    [
        ("mamba", 2, 1, "this mamba model, which does not train on the token tree: its recurrent layers"),
        ("qwen3", 3, 1, "divides the heads of its layers: 4"),
        ("qwen3", 4, 2, "divides the heads of its layers: 2"),
        ("qwen3_5_text", 4, 1, "divides the heads of its layers: 2 and 4"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(family, context, tensor, message):
    with pytest.raises(RunError, match=f"train.parallel.context={context} cannot split .*{message}"):
        Scorer(make_model(family), 1.0).split_context(group_of(context), tensor)


@pytest.mark.parametrize(("context", "tensor", "heads"), [(4, 1, [1, 1, 1]), (1, 2, [2, 1, 1])])
def test_flex_attention_is_checked_with_a_ranks_own_heads(context, tensor, heads):
    scorer = Scorer(make_model("qwen3"), 1.0)
    scorer.split_context(group_of(context), tensor)
    (shape,) = scorer.attention_shapes
    assert [count for count, _ in shape.operands] == heads


@pytest.mark.parametrize(
    ("template", "experiment", "compute", "context"),
    [
        ("long_context", "loongrl", "compute=killarney/h100_8x", 2),
        ("long_context", "loongrl", "compute=local", 1),
        ("coding_agent", "deepswe", "compute=killarney/h100_8x", 4),
        ("coding_agent", "deepswe", "compute.gpus_per_node=6", 2),
        ("coding_agent", "deepswe", "compute.gpus_per_node=0", 1),
    ],
)
def test_long_recipes_split_their_context_where_there_are_gpus(template, experiment, compute, context):
    overrides = [f"experiment={experiment}", compute]
    values = Template.find(f"templates.rl.rlvr.{template}").compose(overrides)
    assert values["train"]["parallel"]["context"] == context
