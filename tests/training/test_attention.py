"""Sinks, capped scores and windows on the tree, against the formula."""

import random

import pytest
import torch

from rlvr.training.attention import blocks
from rlvr.training.attention.blocks import BlockAttention
from rlvr.training.attention.segments import SegmentAttention
from rlvr.training.packing import Tree
from tests.tiny import CPU, assert_same

SCALE = 0.4


@pytest.fixture
def tree():
    """Nested forks and a second root, over several blocks and segments."""
    tokens = random.Random(0).sample(range(1000), 500)
    return Tree.of(
        [tokens[:300], tokens[:280] + tokens[300:400], tokens[:20] + tokens[400:450], tokens[450:]]
    )


def by_formula(tree, query, key, value, window, sinks, cap):
    """Attend with the whole matrix of scores, whose mask is made from the paths."""
    sees = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for path in tree.paths:
        for position, token in enumerate(path):
            first = 0 if window is None else max(0, position + 1 - window)
            sees[token, path[first : position + 1]] = True

    scores = query @ key.repeat_interleave(2, 0).mT * SCALE
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    weights = scores.exp() * sees
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return weights / total @ value.repeat_interleave(2, 0)


@pytest.mark.parametrize(
    ("kernel", "window", "has_sinks", "cap"),
    [
        ("segments", None, True, None),
        ("blocks", None, True, None),
        ("blocks", None, False, 1.5),
        ("blocks", 40, False, None),
        ("blocks", 40, True, 1.5),
    ],
)
def test_a_kernel_gives_the_formulas_output_and_gradients(tree, kernel, window, has_sinks, cap):
    torch.manual_seed(0)
    query, key, value = (torch.randn(heads, len(tree.tokens), 8, requires_grad=True) for heads in (4, 2, 2))
    operands = [query, key, value]
    sinks = None
    if has_sinks:
        sinks = torch.tensor([-2.0, 1.0, 4.0, 7.0], requires_grad=True)
        operands.append(sinks)

    if kernel == "segments":
        output = SegmentAttention(tree)(query, key, value, SCALE, sinks=sinks)
    else:
        output = BlockAttention(tree, CPU.device)(query, key, value, SCALE, window, sinks=sinks, cap=cap)
    expected = by_formula(tree, query, key, value, window, sinks, cap)

    assert_same(output, expected)
    gradients = torch.autograd.grad(output.square().sum(), operands)
    expected_gradients = torch.autograd.grad(expected.square().sum(), operands)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_same(gradient, expected_gradient)


@pytest.mark.parametrize(("window", "most_keys"), [(None, 2000), (16, 15 + blocks.QUERIES_PER_CPU_BLOCK)])
def test_a_block_makes_a_bounded_number_of_scores_and_none_outside_its_window(window, most_keys, monkeypatch):
    shapes = []
    softmax_weights = blocks._softmax_weights

    def watched(*arguments):
        weights = softmax_weights(*arguments)
        shapes.append(weights.shape)
        return weights

    monkeypatch.setattr(blocks, "_softmax_weights", watched)
    monkeypatch.setattr(blocks, "MAX_SCORES", 100_000)
    operand = torch.randn(2, 2000, 8)
    BlockAttention(Tree.of([range(2000)]), CPU.device)(operand, operand, operand, SCALE, window, cap=5.0)
    assert max(shape.numel() for shape in shapes) <= 100_000
    assert max(shape[-1] for shape in shapes) == most_keys
