"""Critics, process rewards and preferences, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from rlvr.algorithms.advantages import Advantages, penalize, samples_of
from rlvr.algorithms.config import AlgorithmConfig, MultiplierConfig
from rlvr.algorithms.learned import Multiplier, label_outcomes, scale_process_rewards
from rlvr.algorithms.objective import FixedLogprobs, ValueObjective
from rlvr.algorithms.preferences import Dpo, Kto, Outcomes, Ranking
from rlvr.types import Call, Episode, Group, Sample, Score, Task, Turn
from tests.algorithms.estimating import estimated_samples


def episode(reward, *lengths, cost=0.0, turns=(), outcome="finished"):
    calls = [Call([], "", [1] * (9 + n), [2] * n, [0.0] * n, [0] * n, False) for n in lengths]
    score = Score(reward, reward >= 1, parts={"cost": cost})
    return Episode(calls, outcome=outcome, score=score, turns=[Turn(reward=value) for value in turns])


def prepared(episodes, values, **keys):
    advantages = Advantages(AlgorithmConfig(**keys))
    chosen = advantages.choose([Group(Task("q"), episodes)], 1)
    for role, by_row in values.items():
        for row, own in zip(chosen[0].rows, by_row, strict=True):
            row.values[role] = np.array(own, float)
    return advantages, chosen


def flat(samples):
    return [value for sample in samples for value in sample.advantages]


def test_gae_steps_over_what_a_tool_said():
    # Rewards 0, 0.25 | 0.75; deltas -0.5 + 0.9 * 0.4, 0.25 - 0.4 + 0.9 * 0.2, 0.75 - 0.2; decay 0.45.
    keys = {"estimator": {"_target_": "gae", "gamma": 0.9, "lam": 0.5}}
    advantages, chosen = prepared([episode(1, 2, 1, turns=[0.25])], {"critic": [[0.5, 0.4], [0.2]]}, **keys)
    assert flat(estimated_samples(advantages, chosen)) == pytest.approx([-0.015125, 0.2775, 0.55])
    lessons = samples_of(chosen, role="critic")
    assert flat(lessons) == pytest.approx([0.484875, 0.6775, 0.75])
    assert [sample.logprobs for sample in lessons] == [[0.5, 0.4], [0.2]]


def test_a_critics_targets_are_taken_before_whitening():
    advantages, chosen = prepared([episode(1, 2)], {"critic": [[0.5, 0.25]]}, estimator="gae", whiten=True)
    assert flat(estimated_samples(advantages, chosen)) == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert flat(samples_of(chosen, role="critic")) == [1, 1]


def test_the_lagrangian_prices_costs_and_the_kl_counts_against_both():
    values = {"critic": [[0.5, 0]], "cost_critic": [[0, 1]]}
    advantages, chosen = prepared([episode(1, 2, cost=70)], values, estimator="gae", cost_limit=0.0)
    penalize(chosen, [np.array([0.1, 0.2])])  # Rewards -0.1, 0.8; costs 0.1, 50 after the clamp.
    expected = [(0.2 - 3 * 50.1) / 4, (0.8 - 3 * 49) / 4]
    assert flat(estimated_samples(advantages, chosen, multiplier=3)) == pytest.approx(expected)
    assert flat(samples_of(chosen, role="cost_critic")) == pytest.approx([50.1, 50])


def test_the_multiplier_follows_the_last_costs_up_to_its_cap():
    config = MultiplierConfig(window=3)
    after = Multiplier(2.0, [9, 1, 2]).after([3], 0.5, config)
    assert (after.value, after.costs) == (pytest.approx(2 * math.exp(0.1 * 2 * 1.5)), [1, 2, 3])
    assert after.after([1e9], 0, config).value == 5 and 0 < after.after([-1e9], 0, config).value < 1e-9
    assert after.after([], 0, config) is after


def test_prime():
    values = {"process": [[2, 2], [7], [-1, 7]]}  # They become 0.5, 0.5 | 0 and -0.25, 0.
    advantages, chosen = prepared([episode(1, 2, 1), episode(0, 2)], values, estimator="prime")
    label_outcomes(chosen)
    assert flat(samples_of(chosen, role="process")) == [1, 1, 1, -1, -1]
    scale_process_rewards(chosen, 0.05)
    means = 1 / 3 - 1 / 8
    returns = [2 - 3 * means, 1 - 2 * means, -means, -0.5 - 2 * means, -means]
    expected = [5 * value + 5 * outcome for value, outcome in zip(returns, [1, 1, 1, -1, -1], strict=True)]
    assert flat(estimated_samples(advantages, chosen)) == pytest.approx(expected, rel=1e-4)


def test_prime_prefers_balanced_groups_and_fills_up():
    rewards = {"easy": [1] * 5 + [0], "cut": [1, 0], "fine": [1, 0, 0, 0, 0]}
    outcomes = {"cut": "truncated"}
    groups = [
        Group(Task(name), [episode(r, 1, outcome=outcomes.get(name, "finished")) for r in own])
        for name, own in rewards.items()
    ]
    config = AlgorithmConfig(estimator="prime", sampling_rounds=4, spread_in="balance", fill_up=True)
    assert [cohort.group.task.prompt for cohort in Advantages(config).choose(groups, 2)] == ["fine", "easy"]


def terms(objective, scores, labels, log_ratios=None, group=lambda n: 0):
    """Answer n has the n-th scores, and a reference of -1 on each token."""
    samples = [
        Sample([n], [n] * len(own), [0.0] * len(own), [label] * len(own), group(n), n)
        for n, (own, label) in enumerate(zip(scores, labels, strict=True))
    ]
    known = FixedLogprobs(reference={sample: -torch.ones(len(sample.sampled_ids)) for sample in samples})
    weights = objective.weigh(samples, log_ratios)
    backwards = torch.tensor([[value for own in scores[::-1] for value in own]])
    return objective(samples[::-1], backwards, weights, known).tolist()


def config(loss, **keys):
    return AlgorithmConfig(source="preferences", loss=loss, mismatch="none", **keys)


def softplus(x):
    return math.log1p(math.exp(x))


PAIR = [[-0.5, -0.5], [-3.0]]
"""Log-ratios of 1 and -2."""


@pytest.mark.parametrize(
    ("objective", "scores", "labels", "expected"),
    [
        (Dpo(config("dpo")), [[-1.0], [-1.0, -1.0]], [1, -1], [math.log(2), 0.5, 0]),
        (Dpo(config("dpo")), PAIR, [1, -1], [0.554355, 1, 0.3]),
        (Dpo(config("dpo", label_smoothing=0.1)), PAIR, [1, -1], [0.584355, 1, 0.3]),
        (Dpo(config("ipo")), PAIR, [1, -1], [6.25, 1, 0.25]),
        (Ranking(config("bradley_terry")), [[2.0], [2.0]], [1, -1], [math.log(2), 0.5, 0]),
        (
            Ranking(config("bradley_terry", margin=0.5, centering=0.01)),
            [[1.0], [2.0]],
            [1, -1],
            [1.791413, 0, -1],
        ),
        (Ranking(config("cost")), [[1.0], [-2.0]], [1, -1], [0.048587 + 0.313262 + 0.126928, 1, 3]),
        (Ranking(config("cost")), [[1.0], [-2.0]], [-1, -1], [0.048587 + 1.313262 + 0.126928, 1, 3]),
        (
            Outcomes(AlgorithmConfig(beta=0.05)),
            PAIR,
            [1, 1],
            [(softplus(-0.05) + softplus(0.1)) / 2, 0.5, -0.025],
        ),
    ],
)
def test_losses_on_answers(objective, scores, labels, expected):
    assert terms(objective, scores, labels) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("mismatched", "baseline"), [(0.25, 0.375), (-1.0, 0)])
def test_kto_and_its_baseline(mismatched, baseline):
    def log_ratios(samples):
        assert [(s.prompt_ids, s.sampled_ids) for s in samples] == [([0], [1]), ([1], [0, 0])]
        return [torch.full([len(s.sampled_ids)], mismatched) for s in samples]

    good, bad = 1 / (1 + math.exp(0.1 * (1 - baseline))), 1 / (1 + math.exp(0.1 * (baseline + 2)))
    loss, *_ = terms(Kto(config("kto", bad_weight=2.0)), PAIR, [1, -1], log_ratios, group=lambda n: n)
    assert loss == pytest.approx((good + 2 * bad) / 2)


def test_the_value_loss_is_clipped():
    sample, objective = Sample([1], [2, 3], [0.0, 0.0], [1.0, 1.0], 0, 0), ValueObjective(AlgorithmConfig())
    values = torch.tensor([[0.9, -1.0]], requires_grad=True)  # The first has gone 0.4 past its clip.
    result = objective([sample], values, objective.weigh([sample], None), FixedLogprobs())
    assert result.tolist() == pytest.approx([(0.25 + 4) / 4, 0.5])
    assert torch.autograd.grad(result[0], values)[0].tolist() == [[0, -1]]
