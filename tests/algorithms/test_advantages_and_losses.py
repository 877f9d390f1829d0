import math

import numpy as np
import pytest
import torch

from rlvr import Call, Episode, Score, Task
from rlvr.algorithms import losses
from rlvr.algorithms.advantages import Advantages, penalize
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.estimators import discounted
from rlvr.algorithms.estimators import grpo as group_advantages
from rlvr.algorithms.losses import kl_divergence, mismatch_weights, token_weights
from rlvr.config.template import Template
from rlvr.rewards.base import as_score
from rlvr.types import Group
from tests.algorithms.estimating import estimated_samples
from tests.launching import GRPO
from tests.tiny import sample


def episode(reward, tokens=1, outcome="finished"):
    calls = [Call([], "", [1], [5] * tokens, [-1.0] * tokens, 0, outcome == "truncated")] if tokens else []
    return Episode(calls, outcome=outcome, score=as_score(reward))


def groups(*episodes):
    return [Group(Task("?"), list(members)) for members in episodes]


def assign_advantages(batch, config, **options):
    advantages = Advantages(config, **options)
    return estimated_samples(advantages, advantages.choose(batch, 2))


def preset(name, **changes):
    return AlgorithmConfig(**Template.find(GRPO).compose([f"algorithm={name}"])["algorithm"] | changes)


def firsts(samples):
    return [sample.advantages[0] for sample in samples]


def rewarded(*lists):
    return groups(*(map(episode, rewards) for rewards in lists))


@pytest.mark.parametrize(
    ("name", "win", "loss"),
    [
        *((name, 0.8660, -0.8660) for name in ("grpo", "dapo", "gspo", "cispo")),
        *((name, 0.8660, -0.8660) for name in ("reinforce_pp", "reinforce_pp_baseline", "starpo")),
        ("dr_grpo", 0.5, -0.5),
        ("rloo", 2 / 3, -2 / 3),
        ("topr", 1, -1),
        ("raft", 1, 0),
        ("raft_pp", 1, 0),
    ],
)
def test_each_algorithms_advantages_by_hand(name, win, loss):
    found = firsts(assign_advantages(rewarded([1, 0, 0, 1]), preset(name)))
    assert found == pytest.approx([win, loss, loss, win], abs=1e-4)


def test_whitening_counts_tokens_across_groups_and_the_baseline_variant_centres_first():
    batch = groups([episode(1, 3), episode(1)], [episode(0, 2), episode(2, 2)])
    plain, centred = (assign_advantages(batch, preset(n)) for n in ("reinforce_pp", "reinforce_pp_baseline"))
    assert firsts(plain) == pytest.approx([0, 0, -math.sqrt(7) / 2, math.sqrt(7) / 2])
    batch[0].episodes[0].score = batch[0].episodes[1].score = Score(9)
    assert firsts(assign_advantages(batch, preset("reinforce_pp_baseline"))) == firsts(centred)
    assert firsts(assign_advantages(batch, preset("reinforce_pp"))) != firsts(plain)


def test_kl_in_the_reward_reaches_earlier_tokens_across_a_tools_turn():
    (group,) = batch = groups([episode(1, 2)])
    group.episodes[0].calls += episode(0, 2).calls
    advantages = Advantages(preset("reinforce_pp", whiten=False))
    penalize(chosen := advantages.choose(batch, 1), [np.array([0.1, 0.2]), np.array([0.3, 0.0])])
    samples = estimated_samples(advantages, chosen)
    assert [a for s in samples for a in s.advantages] == pytest.approx([0.4, 0.5, 0.7, 1])


def test_remax_subtracts_the_greedy_reward_and_does_not_train_on_it():
    batch = rewarded([1, 0], [1])
    batch[0].greedy, batch[1].greedy = episode(0.25), episode(None)
    assert firsts(assign_advantages(batch, preset("remax"))) == [0.75, -0.25, 0]


@pytest.mark.parametrize("gamma", [0.0, 0.5, 0.999, 1.0])
@pytest.mark.parametrize("length", [1, 2, 7, 8, 3000])
def test_discounted_returns_follow_their_recursion(gamma, length):
    rewards = [math.sin(place) for place in range(length)]
    expected = [3.0]
    for reward in reversed(rewards):
        expected.append(reward + gamma * expected[-1])
    assert discounted(rewards, gamma, later=3.0).tolist() == pytest.approx(expected[:0:-1], abs=1e-10)


def test_overlong_shaping_by_hand():
    config = AlgorithmConfig(estimator="reinforce", overlong_tokens=4096)
    batch = groups([episode(0, tokens) for tokens in (16384, 18432, 20480)])
    assert firsts(assign_advantages(batch, config, max_new_tokens=20480)) == [0, -0.5, -1]


def test_dynamic_sampling_looks_at_accuracy_and_drops_the_surplus():
    batch = rewarded([1, 1], [0.1, 0.9], [0, 1], [1, 0], [0, 1])
    assert [c.group for c in Advantages(preset("dapo")).choose(batch, 2)] == batch[2:4]
    assert [c.group for c in Advantages(preset("dapo", spread_in="reward")).choose(batch, 2)] == batch[1:3]


def test_starpo_keeps_the_quarter_that_varies_most():
    batch = rewarded(*([0, spread] for spread in (1, 7, 3, 8, 2, 4, 5, 6)))
    assert [cohort.rewards for cohort in Advantages(preset("starpo")).choose(batch, 8)] == [[0, 8], [0, 7]]


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        ("grpo", [-1.1, 0, -0.5, 0, 1.5, 0]),
        ("dapo", [-1.1, 0, -0.5, 0, 1.5, 4]),
        ("cispo", [-1.1, -1.2, -0.5, 0.5, 1.2, 1.2]),
        ("topr", [-1, -1, -1, 0.5, 1, 1]),
        ("raft", [-1, -1, -1, 1, 1, 1]),
    ],
)
def test_each_loss_gradient_by_hand(name, gradient):
    logprobs, config = torch.tensor([1.1, 1.5, 0.5, 0.5, 1.5, 4]).log().requires_grad_(), preset(name)
    loss, _ = losses.load_loss(config, "")(
        logprobs, torch.zeros(6), torch.tensor([1.0] * 3 + [-1] * 3), config
    )
    assert torch.autograd.grad(loss.sum(), logprobs)[0].tolist() == pytest.approx(gradient)


@pytest.mark.parametrize(("advantage", "value", "slope"), [(1.0, -1.0004, 0), (-1.0, 2, 2)])
def test_gspo_has_one_ratio_for_the_episode(advantage, value, slope):
    logprobs = torch.tensor([8, 0.5]).log().requires_grad_()  # Their geometric mean is 2.
    loss, _ = losses.gspo(logprobs, torch.zeros(2), torch.full([2], advantage), preset("gspo"))
    assert loss.tolist() == pytest.approx([value] * 2)
    assert torch.autograd.grad(loss.sum(), logprobs)[0].tolist() == pytest.approx([slope] * 2)


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [
        ("token_mean", [1 / 6] * 3),
        ("sequence_mean", [1 / 2, 1 / 10, 1 / 10]),
        ("sequence_sum", [1 / 2] * 3),
        ("constant", [1 / 16] * 3),
    ],
)
def test_aggregations_count_an_episodes_calls_together(aggregation, weights):
    samples = [sample([1], [2]), sample([1], [2, 3], episode=1), sample([1, 2, 3, 4], [5, 6, 7], episode=1)]
    assert list(token_weights(samples, aggregation, 8).values()) == pytest.approx(weights)


@pytest.mark.parametrize(
    ("kind", "value", "slope"),
    [
        ("k1", -2, 1),
        ("k2", 2, -2),
        ("abs", 2, -1),
        ("k3", math.e**2 - 3, 1 - math.e**2),
        ("k1+", -2, -2),
        ("k3+", math.e**2 - 3, -2),
    ],
)
def test_kl_estimators_by_hand(kind, value, slope):
    kl = kl_divergence(logprob := torch.tensor(-3.0, requires_grad=True), torch.tensor(-1.0), kind)
    assert (kl.item(), torch.autograd.grad(kl, logprob)[0].item()) == pytest.approx((value, slope))


@pytest.mark.parametrize(
    ("mode", "ratios", "expected"),
    [
        ("truncate", [0.5, 3], [1.5] * 2),
        ("truncate", [2, 3], [2, 2]),
        ("mask", [0.5, 3], [0.5, 3]),
        ("mask", [2, 3], [0, 0]),
    ],
)
def test_mismatch_weights_of_a_sequence(mode, ratios, expected):
    config = AlgorithmConfig(mismatch=mode, mismatch_level="sequence")
    assert mismatch_weights(torch.tensor(ratios).log(), torch.zeros(2), config).tolist() == pytest.approx(
        expected
    )


def test_check_values():
    assert group_advantages([1, 0, 0, 1]) == pytest.approx([0.8660, -0.8660, -0.8660, 0.8660], abs=1e-4)


def test_equal_float_rewards_give_exactly_zero():
    assert firsts(assign_advantages(rewarded(np.full(7, 0.7, np.float32)), AlgorithmConfig())) == [0.0] * 7


def test_low_precision_rewards():
    assert (
        firsts(assign_advantages(rewarded(torch.ones(4, dtype=torch.float16)), AlgorithmConfig()))
        == [0.0] * 4
    )
    rewards = list(torch.tensor([2, 2, 2, 2.015625], dtype=torch.bfloat16))
    assert firsts(assign_advantages(rewarded(rewards), AlgorithmConfig())) == pytest.approx(
        [-0.5, -0.5, -0.5, 1.5], abs=1e-3
    )


def test_unscored_episodes_give_no_nan():
    (only,) = assign_advantages(groups(map(episode, [None, None, None, 1])), AlgorithmConfig())
    assert only.advantages == [0.0]


def test_an_episode_without_tokens_stays_out_of_the_baseline():
    (group,) = batch = groups([episode(1), episode(0), episode(0), episode(1, tokens=0)])
    assign_advantages(batch, AlgorithmConfig())
    centred = [e.advantage * math.sqrt(1 / 3) for e in group.episodes]
    assert centred == pytest.approx([2 / 3, -1 / 3, -1 / 3, 0], abs=1e-5)


def test_dropped_episodes_never_mix_groups():
    batch = groups(map(episode, [None, 100]), map(episode, [0, 1]), map(episode, [-100, None]))
    samples = assign_advantages(batch, AlgorithmConfig())
    assert [s.group for s in samples] == [0, 1, 1, 2]
    assert [s.advantages[0] for s in samples] == pytest.approx([0, -0.7071, 0.7071, 0], abs=1e-4)


def test_masked_tokens_leave_the_denominator_but_their_rewards_stay_in_the_baseline():
    config = AlgorithmConfig(mask_truncated=True)
    (live,) = assign_advantages(groups([episode(1, 2), episode(0, 6, "truncated")]), config)
    assert token_weights([live], "token_mean") == {live: 1 / 2}
    assert live.advantages == pytest.approx([0.7071] * 2, abs=1e-4)
    assert assign_advantages(groups([episode(1, 2, "truncated"), episode(0, 6, "truncated")]), config) == []


def test_clipped_loss_by_hand():
    ratios, advantages = torch.tensor([1.1, 1.5, 0.5, 0.5, 1.5, 10]), torch.tensor([1.0, 1, 1, -1, -1, -1])
    loss, clipped = losses.ppo(ratios.log(), torch.zeros(6), advantages, AlgorithmConfig(clip_high=0.28))
    assert loss.tolist() == pytest.approx([-1.1, -1.28, -0.5, 0.8, 1.5, 3])
    assert clipped.tolist() == [False, True, False, True, False, True]


@pytest.mark.parametrize(("mode", "expected"), [("truncate", [0.5, 2]), ("mask", [0.5, 0]), ("none", [1, 1])])
def test_mismatch_weights(mode, expected):
    weights = mismatch_weights(torch.tensor([0.5, 3]).log(), torch.zeros(2), AlgorithmConfig(mismatch=mode))
    assert weights.tolist() == pytest.approx(expected)


def test_kl_by_hand():
    kl = kl_divergence(torch.tensor([0.0, -1, -100]), torch.tensor([0.0, -2, 0]))
    assert kl.tolist() == pytest.approx([0, math.exp(-1), 10])
