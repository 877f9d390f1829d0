"""Router replay and the experts' load in the trainer. test_routed_experts.py has the engines' side."""

import asyncio
import copy
import functools
import json
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.nodes import Nodes
from rlvr.errors import RunError
from rlvr.experts import NO_EXPERTS, RoutedExperts
from rlvr.launch import launch
from rlvr.training.config import TrainConfig
from rlvr.training.packing import path_length, path_of
from rlvr.training.rank_trainer import RankTrainer
from rlvr.training.routing.agreement import agree_on_experts
from rlvr.training.routing.families import REPLAYED_FAMILIES
from rlvr.training.routing.lending import Lender
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from tests import mixtures
from tests.launching import GRPO, arguments
from tests.mixtures import EXPERTS, MIXTURES, TOP_K, forced_logprobs, own_experts, with_random_experts
from tests.tiny import CPU, assert_same, gradient_of, make_policy, off_policy_samples, random_samples, sample
from tests.training.test_speed import Waits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda family="qwen3_moe": mixtures.save_model(tmp_path_factory.mktemp(family), family)
    )


def replaying(folder, algorithm=None, **train):
    return Updater(make_policy(folder, algorithm, router_replay=True, **train))


def mixed_batch():
    """Calls that disagree about the tokens that they share, and demonstrations that share some of those."""
    samples = with_random_experts(off_policy_samples())
    demonstrations = [sample(samples[4].prompt_ids, [4] * 7, group=3), sample([7, 8, 9], [5] * 4, group=4)]
    return agree_on_experts(samples + [replace(each, was_sampled=False) for each in demonstrations])


def test_every_family_that_is_offered_is_tested():
    assert REPLAYED_FAMILIES.keys() == MIXTURES.keys()


@pytest.mark.parametrize("family", MIXTURES)
def test_logprobs_and_gradients_are_those_of_the_recorded_experts(saved, family):
    oracle = mixtures.make_model(family)
    samples = agree_on_experts(with_random_experts(random_samples(2, 3), len(oracle.model.layers)))
    expected = torch.cat([forced_logprobs(oracle, each) for each in samples])
    expected.sum().backward()

    policy = make_policy(saved(family), router_replay=True)
    logprobs = policy.scorer(samples)
    logprobs.sum().backward()
    assert_same(logprobs, expected)
    for name, weight in oracle.named_parameters():
        assert_same(policy.weights[name].grad, weight.grad, tolerance=1e-4)
        if name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            assert policy.weights[name].grad.norm() > 1e-3

    freely = policy.scorer([replace(each, experts=NO_EXPERTS) for each in samples])
    assert (freely - expected).abs().mean() > 1e-3


@pytest.mark.parametrize(
    ("layout", "train"),
    [
        ("tree", {"micro_batch_tokens": 30}),
        ("tree", {"gradient_checkpointing": True}),
        ("packed rows", {"micro_batch_tokens": 100}),
        ("single rows", {"gradient_checkpointing": True}),
    ],
)
def test_no_layout_changes_the_gradient_where_calls_disagree(saved, layout, train):
    expected, _ = gradient_of(replaying(saved()), mixed_batch())
    updater = replaying(saved(), **train)
    scorer = updater.learner.scorer
    if layout != "tree":
        scorer.model.set_attn_implementation("sdpa")
        scorer.tree = False
    if layout == "packed rows":
        scorer._splitter.attach(scorer.model)
        scorer.packed_rows = True
    assert_same(gradient_of(updater, mixed_batch())[0], expected)


def test_compiled_layers_follow_the_record(saved):
    expected, plain = gradient_of(replaying(saved()), mixed_batch())
    updater = replaying(saved(), compile=True, gradient_checkpointing=True)
    with torch.compiler.set_stance(force_backend="eager"):  # Inductor would only add half a minute.
        gradient, compiled = gradient_of(updater, mixed_batch())
    assert_same(gradient, expected)
    assert compiled == pytest.approx(plain, abs=1e-5)


def test_the_old_logprobs_are_replayed_and_free_routing_is_counted(saved):
    oracle = mixtures.make_model("qwen3_moe")
    samples = [replace(each, logprobs=forced_logprobs(oracle, each).tolist()) for each in mixed_batch()]

    metrics = replaying(saved(), mini_batches=2).update(samples, 1)
    assert metrics["logprob_gap"] < 1e-5
    # The first demonstration's first token is predicted at the end of a recorded prompt.
    assert metrics["unreplayed_share"] == (6 + 4) / sum(len(each.sampled_ids) for each in samples)
    assert metrics["router_disagreement"] == pytest.approx(1 - TOP_K / EXPERTS, abs=0.05)

    without_replay = Updater(make_policy(saved(), mini_batches=2)).update(samples, 1)
    assert without_replay["logprob_gap"] > 1e-2
    assert without_replay.keys().isdisjoint({"unreplayed_share", "router_disagreement"})


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
def test_the_reference_routes_by_itself(saved, lora):
    oracle = mixtures.make_model("qwen3_moe")
    samples = mixed_batch()
    updater = replaying(saved(), {"kl_coef": 0.1}, lora=lora, gradient_checkpointing=True)

    def assert_scores(model, as_samples):
        expected = torch.cat([forced_logprobs(oracle, each) for each in as_samples])
        assert_same(torch.from_numpy(np.concatenate(updater.scores(samples, model))), expected)

    assert_scores("policy", samples)
    assert updater.update(samples, 1)["kl"] > 1e-4  # The weights are the same, and the experts are not.
    assert_scores("reference", [replace(each, experts=NO_EXPERTS) for each in samples])


def test_a_lora_on_the_router_keeps_its_gradient(saved):
    policy = make_policy(saved(), router_replay=True, lora={"rank": 2})
    policy.scorer(mixed_batch()).sum().backward()
    on_routers = [weight for name, weight in policy.weights.items() if "mlp.gate.lora_B" in name]
    assert len(on_routers) == 2
    assert all(weight.grad.norm() > 1e-3 for weight in on_routers)


def test_a_router_that_weighs_its_experts_otherwise_is_refused(saved, monkeypatch):
    monkeypatch.setitem(REPLAYED_FAMILIES, "qwen3_moe", "sigmoid")
    with pytest.raises(RunError, match=r"cannot replay this model's own choices \(its logits would be off"):
        replaying(saved())


def test_samples_agree_wherever_they_start_alike():
    rng = random.Random(0)
    samples = [sample(rng.choices([5, 6], k=rng.randint(1, 5)), rng.choices([5, 6], k=3)) for _ in range(80)]
    samples = [
        each if rng.random() < 0.6 else replace(each, experts=NO_EXPERTS)
        for each in with_random_experts(samples)
    ]

    def by_prefix(some):
        """Return the set of records that each node of the tree is given."""
        found = {}
        for each in some:
            path = path_of(each).tolist()
            for length in range(1, len(path) + 1):
                record = each.experts[length - 1 : length]
                found.setdefault(tuple(path[:length]), set()).add(
                    record.array().tobytes() if record else None
                )
        return found

    agreed = agree_on_experts(samples)
    assert [each.prompt_ids for each in agreed] == [each.prompt_ids for each in samples]
    before = by_prefix(samples)
    for node, records in by_prefix(agreed).items():
        (record,) = records
        assert record in (before[node] - {None} or {None})


def test_a_record_is_kept_by_a_copy_and_left_out_of_a_pickle():
    array = np.arange(10 * 6, dtype=np.uint8).reshape(10, 3, 2)
    experts = RoutedExperts(array[:3]) + RoutedExperts(array[3:4], array[4:])
    for start in range(10):
        for stop in range(start + 1, 12):
            assert np.array_equal(experts[start:stop].array(), array[start:stop])
    assert len(copy.deepcopy(experts)) == 10
    assert len(pickle.loads(pickle.dumps(experts))) == 0


def test_two_ranks_fetch_each_token_once_and_train_as_one(saved, tmp_path, monkeypatch):
    samples = mixed_batch()
    expected = replaying(saved(), micro_batch_tokens=40).update(samples, 1)

    fetched = []
    read = Lender.read

    def read_and_count(lender, spans):
        fetched.extend(stop - start for _, start, stop in spans)
        return read(lender, spans)

    monkeypatch.setattr(Lender, "read", read_and_count)

    async def run():
        train = TrainConfig(lr=1e-3, router_replay=True, micro_batch_tokens=40)
        spec = TrainerSpec(saved(), train, AlgorithmConfig())
        trainer = RankTrainer(spec, CPU, Nodes(ComputeConfig(gpus_per_node=2), tmp_path, tmp_path / "logs"))
        try:
            await trainer.start(None)
            return await trainer.update("policy", samples, 1, lambda *_: None)
        finally:
            await trainer.close()

    metrics = asyncio.run(run())
    for name in ("loss", "grad_norm", "logprob_gap", "unreplayed_share"):
        assert metrics[name] == pytest.approx(expected[name], rel=1e-5)
    assert sum(fetched) == metrics["trained_tokens"] - (6 + 6)  # The demonstrations' own tokens have none.


@pytest.mark.parametrize(
    ("family", "train"),
    [("qwen3_moe", {"gradient_checkpointing": True}), ("deepseek_v3", {}), ("gpt_oss", {})],
)
def test_the_load_is_that_of_the_trained_tokens(saved, family, train):
    samples = [sample([40 + length] * length, [9, 9]) for length in (1, 3)]  # They share nothing.
    oracle = mixtures.make_model(family)
    chosen = np.concatenate([own_experts(oracle, path_of(each)) for each in samples])
    counts = np.stack([np.bincount(layer.flatten(), minlength=EXPERTS) for layer in chosen.swapaxes(0, 1)])

    updater = Updater(make_policy(saved(family), {"kl_coef": 0.1}, lr=0.0, **train))
    updater.update(random_samples(), 1)  # Neither an earlier update nor a pass without a gradient counts.
    updater.scores(random_samples())
    metrics = updater.update(samples, 2)
    mean = sum(map(path_length, samples)) * TOP_K / EXPERTS
    assert metrics["expert_imbalance"] == pytest.approx(counts.max(1).mean() / mean)
    assert 0 < metrics["idle_expert_share"] == pytest.approx((counts == 0).mean())


def test_no_micro_batch_waits_for_the_device(saved):
    counts = []
    for budget in (4096, 1):
        updater = replaying(saved(), micro_batch_tokens=budget)
        with Waits() as waits:
            updater.update(mixed_batch(), 1)
        counts.append(waits.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dry_run", ["false", "true"])
def test_what_cannot_be_replayed_is_refused_before_the_queue(saved, tiny, tmp_path, capsys, dry_run):
    def refusal(model, *overrides, template=GRPO):
        settings = arguments(
            model, tmp_path / "run", "train.router_replay=true", f"dry_run={dry_run}", *overrides
        )
        assert launch(template, settings) == 1
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    unknown = mixtures.save_model(tmp_path / "unknown", "mixtral")
    config = json.loads((unknown / "config.json").read_text())
    (unknown / "config.json").write_text(json.dumps(config | {"model_type": "phimoe"}))

    assert "is dense" in refusal(tiny())
    assert "does not know the routers of phimoe" in refusal(unknown)
    assert "nothing to replay in supervised training" in refusal(saved(), template="templates.sft")
    assert "pipeline_parallel_size=2" in refusal(saved(), "rollout.replica.args.pipeline_parallel_size=2")
    assert "enable_prefix_caching=False" in refusal(saved(), "rollout.vllm.args.enable_prefix_caching=false")
