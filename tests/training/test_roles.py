"""Models with a scalar head, and losses on whole answers, in the one trainer."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlvr.training.update import Updater
from tests.tiny import PREFERENCES, assert_same, gradient_of, make_policy, random_pairs, sample


@pytest.mark.parametrize("loss", PREFERENCES)
def test_no_preference_loss_depends_on_micro_batches_or_packing(tiny, loss):
    def second_gradient(budget, tree=True):
        learner = make_policy(
            tiny(), PREFERENCES[loss], micro_batch_tokens=budget, max_grad_norm=None, lr=0.01
        )
        if not tree:
            learner.scorer.model.set_attn_implementation("sdpa")
            learner.scorer.tree = False
        learner.backend.optimizer = torch.optim.SGD(learner.weights.values())
        updater = Updater(learner)
        updater.update(random_pairs(), 1)
        before = updater.assess(random_pairs())
        gradient, metrics = gradient_of(updater, random_pairs())
        assert before["loss"] == pytest.approx(metrics["loss"], rel=1e-4)
        return gradient

    expected = second_gradient(4096, tree=False)
    assert expected.norm() > 1e-3
    for budget in (1, 4096):
        assert_same(second_gradient(budget), expected, 1e-3)


def test_a_pairs_prompt_is_computed_once(tiny):
    pair = [sample(list(range(4, 54)), [60 + side, 7, 8], 1.0 - 2 * side, episode=side) for side in (0, 1)]
    assert Updater(make_policy(tiny(), PREFERENCES["dpo"])).update(pair, 1)["trained_tokens"] == 50 + 2 * 2


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("qwen3", 4), ("gpt2", 0), ("gemma2", 0)])
def test_an_exported_reward_model_scores_alike_in_transformers(tiny, tmp_path, family, lora):
    updater = Updater(make_policy(tiny(family), PREFERENCES["bradley_terry"], lora={"rank": lora}))
    pairs = [
        replace(s, sampled_ids=[0], prompt_ids=s.prompt_ids + s.sampled_ids) for s in random_pairs()[:-1]
    ]
    losses = [updater.update(pairs, step)["loss"] for step in (1, 2, 3)]
    assert losses[0] == pytest.approx(0.693147) and losses[2] < losses[1] < losses[0]
    updater.learner.export(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    expected = torch.cat([model(torch.tensor([s.prompt_ids])).logits[0] for s in pairs])
    assert_same(torch.tensor([value for (value,) in updater.scores(pairs)]), expected, 1e-4)
