"""The fast paths give the results of the plain ones, and never wait for the device in a micro-batch."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

from rlvr.models.hardware import Hardware
from rlvr.training.attention.blocks import BlockAttention
from rlvr.training.attention.flex import AttentionShape, FlexAttention, flex_works
from rlvr.training.attention.segments import SegmentAttention
from rlvr.training.micro_batches import split_into_rounds
from rlvr.training.packing import Tree
from rlvr.training.update import Updater
from tests.tiny import (
    CPU,
    PREFERENCES,
    assert_same,
    gradient_of,
    make_policy,
    random_pairs,
    random_samples,
    sample,
)

SHAPE = ((4, 16), (2, 16), (2, 16))


def forest():
    rng = random.Random(0)
    rows = [rng.choices(range(1000), k=600)]
    for _ in range(8):
        rows.append(rng.choice(rows)[: rng.choice([0, 1, 128, 300, 599])] + rng.choices(range(1000), k=90))
    tree = Tree.of(rows)
    torch.manual_seed(0)
    return tree, [torch.randn(heads, len(tree.tokens), width, requires_grad=True) for heads, width in SHAPE]


def test_segments_equal_blocks_in_both_passes():
    tree, operands = forest()
    by_segments = SegmentAttention(tree)(*operands, 0.7)
    by_blocks = BlockAttention(tree, CPU.device)(*operands, 0.7, None)
    results = []
    for output in (by_segments, by_blocks):
        results.append([output, *torch.autograd.grad(output.square().sum(), operands)])
    for ours, expected in zip(*results, strict=True):
        assert_same(ours, expected)


def test_the_gpus_mask_is_the_one_that_torch_would_make():
    mask = FlexAttention(forest()[0], CPU.device).mask
    expected = create_block_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")
    assert torch.equal(mask.to_dense(), expected.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, expected.full_kv_num_blocks) and mask.full_kv_num_blocks.any()


def test_flex_attention_is_left_where_it_has_no_backward_pass(warnings_log):
    assert not flex_works([AttentionShape(SHAPE)], CPU)
    assert "Attention runs in blocks" in warnings_log()


@pytest.mark.gpu
def test_flex_attention_works_on_a_gpu():
    plain = AttentionShape(((16, 128), (8, 128), (8, 128)))
    shapes = [plain, plain._replace(has_sinks=True), plain._replace(cap=50.0)]
    assert flex_works(shapes, Hardware.choose("cuda"))


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = frozenset(["item", "tolist", "cpu", "numpy", "nonzero", "new_tensor", "__bool__", "__float__"])
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*arguments, **options or {})


def test_waits_for_the_device_do_not_grow_with_the_micro_batches(tiny):
    counts = []
    for budget in (4096, 1):
        updater = Updater(make_policy(tiny(), {"kl_coef": 0.1}, micro_batch_tokens=budget, epochs=2))
        with Waits() as waits:
            updater.update(random_samples(), 1)
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


def test_compiled_layers_give_the_same_gradient(tiny):
    compiled = Updater(make_policy(tiny(), compile=True, gradient_checkpointing=True, lr=0.0))
    plain = Updater(make_policy(tiny(), lr=0.0))
    assert_same(*(gradient_of(updater, random_samples())[0] for updater in (compiled, plain)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(*(gradient_of(updater, random_samples(6))[0] for updater in (compiled, plain)))


@pytest.mark.long
def test_a_compiled_policy_and_its_reference_round_alike(tiny):
    bf16 = replace(CPU, dtype=torch.bfloat16)
    policy = make_policy(tiny(), PREFERENCES["dpo"], hardware=bf16, compile=True)
    assert Updater(policy).update(random_pairs(), 1)["margin"] == 0


def test_micro_batches_are_evened_out_unless_that_repeats_a_long_prompt():
    def sizes(prompt, reply, groups):
        samples = [sample([g] * prompt, [e] * reply, group=g) for g in range(groups) for e in range(8)]
        return [batches[0].tokens for batches in split_into_rounds(samples, 2048, 1, tree=True)]

    with_short_prompts = sizes(80, 128, 4)
    assert len(with_short_prompts) == 3
    assert max(with_short_prompts) < 1600
    assert sizes(1000, 31, 2) + sizes(1000, 31, 3) == [1240] * 5
