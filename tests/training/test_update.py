"""One update on one process: its loss, its metrics, and what it does about NaN and a lack of memory."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.algorithms.objective import FixedLogprobs, PolicyObjective
from rlvr.errors import RunError
from rlvr.models.hardware import Hardware
from rlvr.training.config import TrainConfig
from rlvr.training.logprobs import logprobs_from_logits
from rlvr.training.scorer import Scorer
from rlvr.training.update import Updater
from tests.tiny import (
    EOS,
    assert_same,
    gradient_of,
    make_model,
    make_policy,
    own_logprobs,
    random_samples,
    sample,
)

NO_MISMATCH = {"mismatch": "none"}


def weights_of(policy):
    return torch.cat([weight.detach().flatten() for weight in policy.weights.values()])


@pytest.mark.parametrize("budget", [1, 4096])
def test_token_mean_spans_micro_batches(tiny, budget):
    samples = [sample([4], [5], -4.0), sample([6], [7, 8, 9], 0.0, episode=1)]
    updater = Updater(make_policy(tiny(), NO_MISMATCH, micro_batch_tokens=budget))
    assert updater.update(samples, 1)["loss"] == pytest.approx(1.0)


def test_the_denominator_is_that_of_one_optimizer_step(tiny):
    samples = [sample([4 + i], [5], -1.0, group=i) for i in range(8)]
    policy = make_policy(tiny(), NO_MISMATCH, mini_batches=2, lr=0.0)
    assert Updater(policy).update(samples, 1)["loss"] == pytest.approx(1.0)
    assert all(state["step"] == 2 for state in policy.optimizer.state.values())


def test_a_step_with_every_token_masked_has_loss_zero_and_changes_nothing(tiny):
    policy = make_policy(tiny())
    before = weights_of(policy)
    assert Updater(policy).update([], 1)["loss"] == 0
    assert torch.equal(weights_of(policy), before)


@pytest.mark.parametrize("fast", [True, False])
def test_eos_counts_when_it_is_also_the_pad_token(fast):
    rows = [sample([4, EOS, 5], [7, 8, EOS]), sample([4], [5, 6, 7, 8, 9, 10, 11])]
    oracle = make_model(pad_token_id=EOS)
    expected = torch.cat([own_logprobs(oracle, row.prompt_ids, row.sampled_ids) for row in rows])
    assert_same(Scorer(make_model(pad_token_id=EOS), 1.0, fast=fast)(rows), expected)


def test_temperature_comes_before_the_softmax():
    logprob = logprobs_from_logits(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), 0.5)
    assert logprob.item() == pytest.approx(-0.01815, abs=1e-5)


def test_mini_batches_epochs_kl_and_mismatch_match_a_plain_loop(tiny):
    samples = random_samples()
    policy = make_policy(tiny(), {"kl_coef": 0.1}, mini_batches=2, epochs=2, lr=3e-3, micro_batch_tokens=40)
    start = weights_of(policy)
    metrics = Updater(policy).update(samples, 1)

    model = AutoModelForCausalLM.from_pretrained(tiny())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
    old = {s: own_logprobs(model, s.prompt_ids, s.sampled_ids).detach() for s in samples}
    for part in [0, 1, 0, 1]:
        losses = []
        for s in [s for s in samples if s.group % 2 == part]:
            now = own_logprobs(model, s.prompt_ids, s.sampled_ids)
            a = s.advantages[0]
            ratio = (now - old[s]).exp()
            loss = torch.max(-a * ratio, -a * ratio.clamp(0.8, 1.2))
            loss = loss.clamp(max=-3 * a) if a < 0 else loss
            weight = (old[s] - torch.tensor(s.logprobs)).exp().clamp(max=2)
            losses.append(weight * loss + 0.1 * (1 / ratio + (now - old[s]) - 1))
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    assert metrics["clip_share"] > 0 and metrics["kl"] > 0
    expected = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    assert_same(weights_of(policy) - start, expected - start, 1e-3)


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "sequence_sum", "constant"])
@pytest.mark.parametrize("loss", ["ppo", "cispo"])
def test_clip_share_and_kl_are_means_over_tokens_under_any_aggregation(loss, aggregation):
    short = sample([4], [5])
    long = sample([4], [6, 7, 8], episode=1)
    idle = sample([4], [9], advantage=0.0, episode=2)
    batch = [short, long, idle]
    zeros = {each: torch.zeros(len(each.sampled_ids)) for each in batch}
    config = AlgorithmConfig(loss=loss, aggregation=aggregation, kl_coef=0.1, kl_estimator="abs")
    objective = PolicyObjective(config, max_episode_tokens=100)
    weights = objective.weigh(batch, None)

    # Two micro-batches. Three ratios are e, far past the clip, but one of those tokens has no advantage.
    terms = objective([short], torch.tensor([[1.0]]), weights, FixedLogprobs(zeros, zeros))
    terms += objective([long, idle], torch.tensor([[1.0, 0, 0, 1]]), weights, FixedLogprobs(zeros, zeros))
    metrics = dict(zip(objective.terms[1:], terms[1:].tolist(), strict=True))
    assert metrics == pytest.approx({"clip_share": 2 / 5, "kl": 3 / 5, "target_kl": 0})


def test_skipping_a_whole_step_equals_computing_its_zero_gradient(tiny):
    results = []
    for skip in (True, False):
        updater = Updater(make_policy(tiny()))
        if not skip:
            updater._objective.with_signal = list
        updater.update(random_samples(), 1)
        metrics = updater.update(random_samples(groups=1), 2)
        assert metrics["logprob_gap"] > 0  # measured although nothing was trained on
        results.append(weights_of(updater.learner))
    assert_same(*results)


def test_lora_trains_only_adapters_and_its_reference_is_the_base(tiny, tmp_path):
    policy = make_policy(tiny(), {"kl_coef": 0.1}, lora={"rank": 4}, gradient_checkpointing=True)
    updater = Updater(policy)
    samples = random_samples()
    assert updater.update(samples, 1)["kl"] == pytest.approx(0, abs=1e-9)
    assert updater.update(samples, 2)["kl"] > 1e-4
    assert all("lora_" in name for name in policy.weights)
    row = samples[-1]
    with policy.reference() as reference:
        base = AutoModelForCausalLM.from_pretrained(tiny())
        assert_same(reference([row]), own_logprobs(base, row.prompt_ids, row.sampled_ids))
    policy.export(tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(own_logprobs(merged, row.prompt_ids, row.sampled_ids), policy.scorer([row]))
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lora", [0, 4])
def test_bf16_keeps_fp32_master_weights_and_nearly_the_same_gradient(tiny, device, lora):
    policy = make_policy(tiny(), NO_MISMATCH, hardware=Hardware.choose(device, "bf16"), lora={"rank": lora})
    gradient, _ = gradient_of(Updater(policy), random_samples())
    exact, _ = gradient_of(Updater(make_policy(tiny(), NO_MISMATCH, lora={"rank": lora})), random_samples())
    assert policy.scorer.tree and policy.scorer.chunked_head
    assert {weight.dtype for weight in policy.weights.values()} == {torch.float32}
    assert_same(gradient.cpu(), exact, 0.1)


@pytest.mark.parametrize("lora", [0, 4])
def test_reference_scores_stay_those_of_the_starting_model(tiny, lora):
    updater = Updater(make_policy(tiny(), {"kl_coef": 0.1}, lora={"rank": lora}))
    samples = random_samples()
    at_start = np.concatenate(updater.scores(samples))
    updater.update(samples, 1)
    assert np.concatenate(updater.scores(samples, "reference")) == pytest.approx(at_start, abs=1e-5)
    assert np.concatenate(updater.scores(samples)) != pytest.approx(at_start, abs=1e-5)


def test_a_non_finite_loss_never_reaches_the_weights(tiny):
    updater = Updater(make_policy(tiny()))
    updater.update(random_samples(), 1)
    before = weights_of(updater.learner)
    poisoned = [*random_samples(), sample([4], [5], math.nan, group=7)]
    for _ in range(4):
        assert updater.update(poisoned, 2)["skipped_updates"] == 1
    with pytest.raises(RunError, match=r"not finite.*train\.lr"):
        updater.update(poisoned, 2)
    assert torch.equal(weights_of(updater.learner), before)
    assert all(
        s["step"] == 1 and s["exp_avg"].isfinite().all() for s in updater.learner.optimizer.state.values()
    )


def with_memory_for(tokens, policy):
    """Fail in the backward pass, after a part of the gradient has been added."""

    def limit(_, inputs, output):
        if output.shape[1] > tokens and output.requires_grad:
            output.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8))

    policy.scorer.model.get_input_embeddings().register_forward_hook(limit)
    return Updater(policy)


def test_out_of_memory_halves_the_budget_and_gives_the_same_gradient(tiny, warnings_log):
    expected, _ = gradient_of(Updater(make_policy(tiny())), random_samples())
    updater = with_memory_for(35, make_policy(tiny()))
    assert_same(gradient_of(updater, random_samples())[0], expected)
    assert f"train.micro_batch_tokens={updater.passes.budget}" in warnings_log()


def test_out_of_memory_on_a_single_row_names_the_keys(tiny):
    with pytest.raises(RunError, match=r"rollout\.max_new_tokens.*train\.gradient_checkpointing"):
        with_memory_for(5, make_policy(tiny())).update(random_samples(), 1)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_warm_up_and_schedules(schedule, rates):
    config = TrainConfig(steps=6, lr=1.0, warmup_steps=2, schedule=schedule)
    assert [config.lr_at(step) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-6)


def test_the_gradient_is_clipped(tiny):
    gradient, metrics = gradient_of(Updater(make_policy(tiny(), max_grad_norm=0.01)), random_samples())
    assert metrics["grad_norm"] > 0.1
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.gpu
def test_an_offloaded_trainer_leaves_the_gpu_and_goes_on_as_before(tiny, tmp_path):
    policies = [
        make_policy(tiny(), {"kl_coef": 0.1}, hardware=Hardware.choose("cuda", "fp32")) for _ in range(2)
    ]
    for policy in policies:
        Updater(policy).update(random_samples(), 1)
    before = torch.cuda.memory_allocated()
    policies[0].offload()
    assert before - torch.cuda.memory_allocated() >= 16 * len(weights_of(policies[0]))
    policies[0].save(tmp_path)
    policies[0].onload()
    for policy in policies:
        Updater(policy).update(random_samples(), 2)
    assert_same(*map(weights_of, policies))
