"""Recurrent layers on the token tree: each branch goes on from its parent's state."""

import random
from dataclasses import replace
from functools import partialmethod
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_5 import modeling_qwen3_5

from rlvr.training.learner import Learner
from rlvr.training.packing import Tree
from rlvr.training.recurrence import delta_rule
from rlvr.training.recurrence.delta_rule import TreeDeltaRule
from rlvr.training.scorer import Scorer
from rlvr.training.update import Updater
from tests.tiny import (
    CPU,
    assert_same,
    forking_samples,
    gradient_of,
    make_model,
    make_policy,
    make_tokenizer,
    own_logprobs,
    sample,
    slow_decay,
)

GROUPED_HEADS = {"linear_num_value_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
KERNEL = modeling_qwen3_5.torch_chunk_gated_delta_rule
PLAIN_ROWS = mock.patch.object(Scorer, "__init__", partialmethod(Scorer.__init__, fast=False))


def hybrid(model_type="qwen3_5_text"):
    """Return a gated delta net whose state lasts."""
    changes = GROUPED_HEADS if model_type == "qwen3_5_text" else GROUPED_HEADS | EXPERTS
    return slow_decay(make_model("qwen3_5_text", model_type=model_type, **changes))


def saved(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def varlen_kernel(query, key, value, *, g, beta, initial_state=None, cu_seqlens=None, **options):
    """Stand in for flash-linear-attention's kernel, which needs a GPU and takes sequences end to end."""
    borders = options.pop("cu_seqlens_cpu", None)
    if cu_seqlens is None:
        return KERNEL(query, key, value, g=g, beta=beta, initial_state=initial_state, **options)

    assert len(query) == 1 and torch.equal(cu_seqlens, borders)
    outputs = []
    states = []
    for (start, stop), state in zip(pairwise(borders.tolist()), initial_state, strict=True):
        operands = [operand[:, start:stop] for operand in (query, key, value, g, beta)]
        output, last_state = KERNEL(*operands, initial_state=state[None], **options)
        outputs.append(output)
        states.append(last_state)
    return torch.cat(outputs, 1), torch.cat(states) if options["output_final_state"] else None


@pytest.mark.parametrize(
    ("model_type", "train"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"gradient_checkpointing": True, "lora": {"rank": 4}}),
        ("qwen3_5_moe_text", {"gradient_checkpointing": True}),
        ("qwen3_next", {"micro_batch_tokens": 200}),
    ],
)
def test_the_tree_gives_the_gradient_of_plain_rows(tmp_path, model_type, train):
    folder = saved(hybrid(model_type), tmp_path)
    on_tree = Updater(make_policy(folder, **train))
    with PLAIN_ROWS:
        on_rows = Updater(make_policy(folder, **train))
    assert on_tree.learner.scorer.tree

    gradient, metrics = gradient_of(on_tree, forking_samples())
    expected, expected_metrics = gradient_of(on_rows, forking_samples())
    assert_same(gradient, expected)
    assert metrics["trained_tokens"] < expected_metrics["trained_tokens"]


def test_a_critic_on_the_tree_gives_the_gradient_of_plain_rows(tmp_path):
    spec = make_policy(saved(hybrid(), tmp_path), {"estimator": {"_target_": "gae"}}).spec.of("critic")
    on_tree = Learner(spec, CPU)
    with PLAIN_ROWS:
        on_rows = Learner(spec, CPU)
    assert on_tree.scorer.tree

    gradients = []
    for critic in (on_tree, on_rows):
        with torch.no_grad():
            critic.scorer.model.score.weight.fill_(0.1)  # A head of zeros gives the layers no gradient.
        samples = [replace(s, logprobs=[0.0] * len(s.sampled_ids)) for s in forking_samples()]
        gradients.append(gradient_of(Updater(critic), samples)[0])
    assert_same(*gradients)


def test_a_kernel_that_takes_sequences_end_to_end_gets_them_so(tmp_path, monkeypatch):
    folder = saved(hybrid(), tmp_path)
    expected, _ = gradient_of(Updater(make_policy(folder)), forking_samples())

    kernel = mock.Mock(side_effect=varlen_kernel)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    updater = Updater(make_policy(folder))
    kernel.reset_mock()
    assert_same(gradient_of(updater, forking_samples())[0], expected)
    assert [call.kwargs["cu_seqlens"][0] for call in kernel.call_args_list] == [0, 0, 0]


@pytest.mark.gpu
def test_a_hybrid_is_on_the_tree_on_a_gpu():
    model = hybrid().cuda()
    samples = forking_samples()
    expected = torch.cat([own_logprobs(model, s.prompt_ids, s.sampled_ids) for s in samples])
    scorer = Scorer(model, 1.0)
    assert scorer.tree
    assert_same(scorer(samples), expected, 1e-3)


@st.composite
def forests(draw):
    """Each sequence goes on from a part of an earlier one, or is a new root."""
    sequences = [[]]
    for number in range(draw(st.integers(1, 6))):
        earlier = draw(st.sampled_from(sequences))
        shared = draw(st.integers(0, len(earlier)))
        sequences.append(earlier[:shared] + [number + 4] * draw(st.sampled_from([1, 2, 3, 5, 9])))
    return sequences[1:]


@pytest.fixture(scope="module")
def scorer():
    return Scorer(hybrid(), 1.0)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(forests())
def test_any_tree_gives_each_sequence_its_own_logits(scorer, sequences):
    # With chunks this short, small trees have runs of every kind.
    with torch.no_grad(), mock.patch.multiple(delta_rule, CHUNK=3, MAX_PADDED_RUN=6):
        layout = scorer._lay_out(sequences)
        logits = scorer.model(**layout.calls[0]).logits[0]
        for sequence, path in zip(sequences, layout.paths, strict=True):
            # Without a `recurrence`, the recurrent layers are the model's own.
            alone = scorer._lay_out([sequence]).calls[0] | {"recurrence": None}
            assert_same(logits[path], scorer.model(**alone).logits[0])


@pytest.mark.parametrize(("varlen", "most_calls"), [(True, 2), (False, 5)])
def test_a_tree_of_a_thousand_branches_takes_a_few_calls(varlen, most_calls):
    rng = random.Random(0)
    sequences = []
    for group in range(16):
        prompt = [group] * 200
        # The replies part ways within their first tokens, at many different places.
        sequences += [prompt + rng.choices(range(2), k=rng.randint(30, 200)) for _ in range(64)]
    tree = Tree.of(sequences)
    assert len(tree.segments()) > 2000

    computed = []

    def kernel(query, key, value, *, initial_state, **_):
        computed.append(value.shape[0] * value.shape[1])
        return value, initial_state

    operand = torch.zeros(len(tree.tokens), 1, 1)
    TreeDeltaRule(tree, CPU.device, varlen=varlen)(kernel, *[operand] * 3, *[operand[:, 0]] * 2)
    assert len(computed) <= most_calls
    assert sum(computed) < 1.5 * len(tree.tokens)


def test_a_short_branch_takes_a_chunk_of_the_budget(tiny):
    samples = [sample([4] * 100, [5 + number, 6], episode=number) for number in range(12)]
    for family, sizes in {"qwen3_5_text": [4, 4, 4], "qwen3": [12]}.items():
        passes = Updater(make_policy(tiny(family), micro_batch_tokens=300)).passes
        assert [len(batch) for batch in passes.micro_batches(samples)] == sizes


def forgets_the_state(*operands, initial_state=None, **options):
    return KERNEL(*operands, **options)


def cuts_the_states_gradient(*operands, initial_state=None, **options):
    return KERNEL(
        *operands, initial_state=None if initial_state is None else initial_state.detach(), **options
    )


@pytest.mark.parametrize("kernel", [forgets_the_state, cuts_the_states_gradient])
def test_a_wrong_kernel_takes_the_model_off_the_tree(kernel, monkeypatch, warnings_log):
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    model = make_model("qwen3_5_text").bfloat16()  # Its state fades at once, and rounding hides the rest.
    scorer = Scorer(model, 1.0)
    assert not scorer.tree and scorer.packed_rows
    assert "does not hand its state on" in warnings_log()


def test_a_kernel_that_joins_sequences_is_given_padded_batches(monkeypatch):
    def ignores_the_borders(*operands, initial_state=None, cu_seqlens=None, **options):
        if cu_seqlens is None:
            return KERNEL(*operands, initial_state=initial_state, **options)
        output, state = KERNEL(*operands, initial_state=initial_state[:1], **options)
        return output, None if state is None else state.expand_as(initial_state)

    samples = forking_samples()
    expected = torch.cat([own_logprobs(hybrid(), s.prompt_ids, s.sampled_ids) for s in samples])
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", ignores_the_borders)
    scorer = Scorer(hybrid(), 1.0)
    assert scorer.tree
    assert_same(scorer(samples), expected)


def test_a_recurrent_layer_that_bypasses_the_hook_is_noticed_however_weak_it_is(warnings_log):
    model = hybrid()
    layer = model.model.layers[0].linear_attn
    forward = layer.forward
    layer.forward = lambda hidden_states, **_: forward(hidden_states) * 1e-6
    assert not Scorer(model, 1.0).tree
    assert "not gated delta nets" in warnings_log()
