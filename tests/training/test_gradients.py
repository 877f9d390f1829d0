"""Packing and skipping must never change the gradient."""

import functools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rlvr.training import scorer as scorer_module
from rlvr.training.micro_batches import split_into_rounds, split_micro_batches
from rlvr.training.packing import Tree, pack_rows, path_of
from rlvr.training.scorer import Scorer
from rlvr.training.update import Updater
from tests.tiny import (
    FAMILIES,
    LOSSES,
    OFF_THE_TREE,
    assert_same,
    gradient_of,
    make_model,
    make_policy,
    off_policy_samples,
    own_logprobs,
    random_samples,
    sample,
)

# Few distinct tokens, so that prompts and replies share prefixes in every way.
sequences = st.lists(st.integers(2, 5), min_size=1, max_size=12)


@st.composite
def steps(draw):
    samples = []
    for group, prompt in enumerate(draw(st.lists(sequences, min_size=1, max_size=3))):
        replies = draw(st.lists(sequences, min_size=1, max_size=4))
        advantages = [draw(st.sampled_from([0.0, 0.0, 1.0, -0.7])) for _ in replies]
        twins = [(replies[0], 1.0), (replies[0], -1.0)] if group == 0 else []
        pairs = [*zip(replies, advantages, strict=True), *twins]
        samples += [sample(prompt, reply, a, group, episode) for episode, (reply, a) in enumerate(pairs)]
    return [*samples, sample([7, 8], [9], 0.5, group=9)]


def plain_gradient(model, samples, temperature, aggregation="token_mean"):
    """One row at a time, through the model's own attention and head, skipping nothing."""
    model.zero_grad()
    for s in samples:
        logprobs = own_logprobs(model, s.prompt_ids, s.sampled_ids, temperature)
        tokens = sum(len(other.sampled_ids) for other in samples)
        share = tokens if aggregation == "token_mean" else len(samples) * len(s.sampled_ids)
        (-(logprobs * torch.tensor(s.advantages)).sum() / share).backward()
    return torch.cat([(w.grad if w.grad is not None else w * 0).flatten() for w in model.parameters()])


@functools.cache
def pair(folder, aggregation):
    algorithm = {"mismatch": "none", "aggregation": aggregation}
    policy = make_policy(folder, algorithm, temperature=0.7, lr=0.0, max_grad_norm=None)
    return Updater(policy), AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("loss", LOSSES)
def test_no_loss_depends_on_micro_batches_or_packing(tiny, loss):
    def second_gradient(budget, tree):
        policy = make_policy(
            tiny(), LOSSES[loss] | {"loss": loss}, epochs=2, micro_batch_tokens=budget, max_grad_norm=None
        )
        if not tree:
            policy.scorer.model.set_attn_implementation("sdpa")
            policy.scorer.tree = False
        policy.backend.optimizer = torch.optim.SGD(policy.weights.values())
        seen = []
        policy.optimizer.register_step_pre_hook(
            lambda *_: seen.append(torch.cat([w.grad.flatten() for w in policy.weights.values()]))
        )
        assert Updater(policy).update(off_policy_samples(), 1)["clip_share"] > 0 or loss == "likelihood"
        return seen[1]

    expected = second_gradient(4096, tree=False)
    for budget in (1, 50, 4096):
        assert_same(second_gradient(budget, tree=True), expected, 1e-4)


def test_the_entropy_bonus_has_the_gradient_of_the_whole_distributions_entropy(tiny):
    updater = Updater(make_policy(tiny(), {"entropy_coef": 0.5}, max_grad_norm=None))
    model = make_model()
    logits = model(input_ids=torch.tensor([[4, 5, 6]])).logits[0, 1:]
    (-0.5 * torch.distributions.Categorical(logits=logits).entropy().mean()).backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert_same(gradient_of(updater, [sample([4, 5], [6, 7], 0.0)])[0], expected, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(steps(), st.sampled_from([1, 16, 40, 4096]), st.sampled_from(["token_mean", "sequence_mean"]))
def test_gradient_equals_the_plain_one(tiny, family, samples, budget, aggregation):
    updater, oracle = pair(tiny(family), aggregation)
    updater.passes.budget = budget
    assert updater.learner.scorer.tree == (family not in OFF_THE_TREE)
    assert updater.learner.scorer.packed_rows == (family in OFF_THE_TREE)
    assert updater.learner.scorer.chunked_head
    assert_same(gradient_of(updater, samples)[0], plain_gradient(oracle, samples, 0.7, aggregation), 2e-5)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_trees_of_many_blocks_and_heads_of_many_chunks(tiny, family, checkpointing, monkeypatch):
    monkeypatch.setitem(scorer_module.LOGITS_PER_CHUNK, "cpu", 260 * 50)
    tokens = torch.randint(4, 260, (900,), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [
        sample(tokens[:300], tokens[300:450], 1.0),
        sample(tokens[:300], tokens[450:590], -0.5, episode=1),
        sample(tokens[:460], tokens[600:640], 0.3, episode=2),
        sample(tokens[700:750], tokens[750:], -1.0, group=1),
    ]
    options = {"max_grad_norm": None, "gradient_checkpointing": checkpointing}
    updater = Updater(make_policy(tiny(family), {"mismatch": "none"}, **options))
    expected = plain_gradient(AutoModelForCausalLM.from_pretrained(tiny(family)), samples, 1.0)
    assert_same(gradient_of(updater, samples)[0], expected)


def test_identical_completions_with_opposite_rewards_cancel(tiny):
    twins = [sample([4, 5], [6, 7], 1.0), sample([4, 5], [6, 7], -1.0, episode=1)]
    gradient, _ = gradient_of(Updater(make_policy(tiny())), twins)
    assert gradient.abs().max() < 1e-6


def test_a_prompt_is_computed_once_and_no_signal_not_at_all(tiny):
    policy = make_policy(tiny())
    seen = []
    policy.scorer.model.get_input_embeddings().register_forward_hook(
        lambda _, x, __: seen.append(x[0].numel())
    )
    live = [sample(list(range(4, 54)), [100 + i, 7, 8], 1.0, episode=i) for i in range(8)]
    dead = [sample([9] * 30, [100 + i, 7], 0.0, group=1, episode=i) for i in range(8)]
    Updater(policy).update(live + dead, 1)
    assert seen == [50 + 8 * 2]


def test_a_head_that_the_config_does_not_explain_falls_back(warnings_log):
    model = make_model()

    def cap(module, inputs, output):
        output.logits = (output.logits / 300).tanh() * 300  # too weak to show on ordinary logits

    model.register_forward_hook(cap)
    scorer = Scorer(model, 1.0)
    assert not scorer.chunked_head
    assert "output head" in warnings_log()
    assert_same(scorer([sample([4, 5], [6, 7])]), own_logprobs(make_model(), [4, 5], [6, 7]), 1e-4)


def test_a_recurrence_that_the_config_does_not_show_falls_back(warnings_log):
    model = make_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert not Scorer(model, 1.0).tree
    assert model.config._attn_implementation == "sdpa"
    assert "plain rows" in warnings_log()


@given(st.lists(sequences, min_size=1, max_size=8))
def test_a_tree_has_each_prefix_once_and_shows_only_ancestors(rows):
    tree = Tree.of(rows)
    assert len(tree.tokens) == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    for row, path in zip(rows, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == row
        assert tree.positions[path].tolist() == list(range(len(row)))
        assert [j for j in range(path[-1] + 1) if path[-1] < tree.ends[j]] == path.tolist()


@given(steps(), st.integers(1, 60), st.booleans())
def test_micro_batches_keep_to_the_budget(samples, budget, tree):
    batches = split_micro_batches(samples, budget, tree=tree)
    assert sorted(id(s) for batch in batches for s in batch.samples) == sorted(map(id, samples))
    for batch in batches:
        paths = [path_of(s) for s in batch.samples]
        rows, _ = pack_rows(paths)
        assert batch.tokens == (len(Tree.of(paths).tokens) if tree else sum(map(len, rows)))
        assert batch.tokens <= max(budget, *map(len, paths))


def test_ranks_get_similar_numbers_of_tokens():
    (batches,) = split_into_rounds(random_samples(groups=32), 100_000, 4, tree=True)
    assert len(batches) == 4
    assert batches[-1].tokens > 0.8 * batches[0].tokens
