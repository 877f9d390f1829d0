"""Every algorithm through the launcher, and a user's own."""

import pytest

from rlvr.config.template import Template
from rlvr.launch import launch
from tests.launching import GRPO, arguments, groups, metrics, train

OTHERS = ["sft", "dpo", "ipo", "kto", "reward_model", "cost_model", "ppo_lagrangian"]
ALGORITHMS = [name for name in Template.find(GRPO).choices("algorithm") if name not in OTHERS]
HERE = "tests.algorithms.test_in_the_loop"


def best_only(rewards, prize=1.0):
    return [prize * (reward == max(rewards)) for reward in rewards]


def doubled(logprobs, old_logprobs, advantages):
    return -2 * advantages * logprobs


def rare(task, episode):
    return float(int(task.reference) % 3 == 0 and episode.calls[0].sampled_ids[0] % 2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_trains_by_changing_one_word(tiny, tmp_path, name):
    train(tiny(), tmp_path, f"algorithm={name}", "train.steps=2", "eval.limit=0", "data.train.count=50")
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in metrics(tmp_path))
    assert all(bool(group["greedy"]) == (name == "remax") for group in groups(tmp_path))
    assert (metrics(tmp_path)[1].get("kl", 0) != 0) == name.startswith(("raft", "reinforce", "ppo"))


def test_the_options_combine_with_staleness_and_two_ranks(tiny, tmp_path):
    keys = {
        "kl_coef": 0.1,
        "kl_in": "reward",
        "entropy_coef": 0.01,
        "overlong_tokens": 2,
        "sampling_rounds": 3,
    }
    keys |= {"spread_in": "reward", "mismatch": "mask", "mismatch_level": "sequence", "mismatch_min": 0.5}
    options = ["algorithm=gspo", "rollout.max_staleness=1", "train.mini_batches=2", "compute.gpus_per_node=2"]
    train(
        tiny(),
        tmp_path,
        *options,
        "eval.limit=0",
        *(f"algorithm.{key}={value}" for key, value in keys.items()),
    )
    assert all(line["grad_norm"] > 0 and line["trained_groups"] == 2 for line in metrics(tmp_path))


def test_dynamic_sampling_is_bounded_and_draws_no_task_twice(tiny, tmp_path, warnings_log):
    train(
        tiny(),
        tmp_path,
        "algorithm=dapo",
        "algorithm.sampling_rounds=3",
        f"reward={HERE}.rare",
        "train.steps=8",
        "eval.limit=0",
    )
    lines = metrics(tmp_path)
    assert all(line["trained_groups"] == 2 or line["groups"] == 6 for line in lines)
    assert any(line["groups"] < 6 for line in lines) and "after algorithm.sampling_rounds=3" in warnings_log()
    assert [line["no_signal_share"] for line in lines] == [1 - line["trained_groups"] / 2 for line in lines]
    assert [group["draw"] for group in groups(tmp_path)] == list(range(sum(line["groups"] for line in lines)))


def test_an_estimator_and_a_loss_of_ones_own(tiny, tmp_path):
    def norm(name, prize, loss):
        options = [
            f"algorithm.estimator={{_target_:{HERE}.best_only,prize:{prize}}}",
            f"algorithm.loss={loss}",
        ]
        return metrics(train(tiny(), tmp_path / name, *options, "train.steps=1", "eval.limit=0"))[0][
            "grad_norm"
        ]

    assert norm("own", 1, f"{HERE}.doubled") == pytest.approx(norm("ours", 2, "likelihood"), rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            ["algorithm=rloo", "rollout.group_size=1"],
            "algorithm.estimator=rloo compares the episodes of a group",
        ),
        (["algorithm=gspo", "algorithm.aggregation=token_mean"], "one ratio for each episode"),
        (["algorithm.kl_coef=0.1", "algorithm.kl_estimator=k1"], "expected gradient of 0"),
        (["algorithm.overlong_tokens=6"], "would punish every reply"),
        (["algorithm=gigpo", "algorithm.estimator.gama=1"], "gama is not a key of gigpo"),
        ([f"algorithm.loss={HERE}.best_only"], "algorithm.loss: cannot call"),
    ],
)
def test_nonsense_is_refused_at_launch(tiny, tmp_path, capsys, overrides, expected):
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", *overrides)) == 1
    assert expected in capsys.readouterr().err and not (tmp_path / "run").exists()
