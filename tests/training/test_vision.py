"""Vision-language models in the trainer, against plain transformers with its own processor."""

import functools
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rlvr.algorithms.config import AlgorithmConfig
from rlvr.errors import RunError
from rlvr.images import Image, PlacedImage
from rlvr.models import tower
from rlvr.models.fetch import Checkpoint
from rlvr.models.image_processor import ImageProcessor
from rlvr.models.loading import tower_modules
from rlvr.models.vision_families import VISION_FAMILIES, Vision
from rlvr.training.config import TrainConfig
from rlvr.training.learner import Learner, publish_checkpoint
from rlvr.training.scorer import Scorer
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from tests.tiny import CPU, assert_same, gradient_of, on_ranks, sample
from tests.tiny_vision import IMAGE, own_logprobs, picture, prompt_of

LIKELIHOOD = {"loss": "likelihood", "mismatch": "none"}
"""The loss is minus the mean of advantage times log-probability."""
FIRST, TWIN, TALL = picture(0), picture(1), picture(2, 16, 40)


def make_learner(folder, algorithm=None, role="policy", teacher=None, **train):
    train = TrainConfig(**{"lr": 1e-3, "max_grad_norm": None} | train)
    algorithm = AlgorithmConfig(**algorithm or LIKELIHOOD)
    return Learner(TrainerSpec(folder, train, algorithm, teacher=teacher, role=role, vision=Vision()), CPU)


def samples_for(folder):
    """Twins that differ only in their images, a second turn with two more images, and a prompt with none."""
    processor = ImageProcessor(folder, Vision())
    cases = [
        (0, ["Look ", FIRST, " what?"], [40, 41, 42], 1.0),
        (0, ["Look ", FIRST, " what?"], [40, 50], -0.5),
        (1, ["Look ", TWIN, " what?"], [40, 41, 42], -1.0),
        (2, ["Look ", FIRST, " what?EFG", TALL, " and ", FIRST, "."], [60, 61], 0.7),
        (3, ["Look at no image"], [70, 71], 0.3),
    ]
    samples = []
    for number, (group, parts, reply, advantage) in enumerate(cases):
        ids, images = prompt_of(processor, *parts)
        samples.append(replace(sample(ids, reply, advantage, group, number), images=images))
    return samples


def plain_loss(model, folder, samples):
    processor = AutoProcessor.from_pretrained(folder)
    logprobs = [own_logprobs(model, processor, s.prompt_ids, s.images, s.sampled_ids) for s in samples]
    advantages = torch.tensor([value for s in samples for value in s.advantages])
    return -(torch.cat(logprobs) * advantages).mean()


def count_encodings(learner):
    calls = []
    encoder = next(iter(tower_modules(learner.scorer.model).values()))
    encoder.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    return calls


@pytest.mark.parametrize("family", sorted(VISION_FAMILIES))
def test_loss_and_gradient_are_those_of_plain_transformers(tiny_vision, family):
    folder = tiny_vision(family)
    samples = samples_for(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    loss = plain_loss(model, folder, samples)
    loss.backward()

    learner = make_learner(folder, freeze_vision=False, gradient_checkpointing=family == "qwen3_vl")
    encodings = count_encodings(learner)
    gradient, metrics = gradient_of(Updater(learner), samples)

    assert learner.scorer.tree
    assert learner.scorer.chunked_head
    assert len(encodings) == 3
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    parts = gradient.split([weight.numel() for weight in learner.weights.values()])
    for in_tower in (True, False):
        pairs = [
            (part, weight.grad.flatten())
            for part, (name, weight) in zip(parts, model.named_parameters(), strict=True)
            if name.startswith(tuple(tower_modules(model))) == in_tower
        ]
        actual, expected = map(torch.cat, zip(*pairs, strict=True))
        assert expected.norm() > 1e-3
        assert_same(actual, expected, 1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@torch.no_grad()
def test_every_layout_agrees_and_a_sampled_placeholder_is_text(tiny_vision, family):
    folder = tiny_vision(family)
    samples = samples_for(folder)
    samples += [replace(samples[0], sampled_ids=[IMAGE, 44, 45]), sample([5, 6], [IMAGE, 44])]
    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    expected = torch.cat(
        [own_logprobs(model, processor, s.prompt_ids, s.images, s.sampled_ids) for s in samples]
    )

    assert_same(make_learner(folder).scorer(samples), expected)
    rows = Scorer(
        model, 1.0, fast=False, tower=tower.Tower(model, ImageProcessor(folder, Vision()), frozen=True)
    )
    assert_same(rows(samples), expected)
    rows.packed_rows = True
    rows._splitter.attach(model)
    assert_same(rows(samples), expected)


def test_a_frozen_tower_has_no_state_and_encodes_each_image_once(tiny_vision, monkeypatch):
    folder = tiny_vision()
    samples = samples_for(folder)
    learner = make_learner(folder, micro_batch_tokens=8, epochs=2)
    encodings = count_encodings(learner)
    Updater(learner).update(samples, 1)

    assert encodings == [False] * 3
    assert not any("visual" in name for name in learner.weights)
    assert len(learner.optimizer.state) == len(learner.weights)

    monkeypatch.setattr(tower, "KEPT_BYTES", learner.scorer.tower._kept_bytes // 2)
    learner.scorer.tower.forget()
    Updater(learner).update(samples, 2)
    assert len(encodings) > 6
    assert 0 < learner.scorer.tower._kept_bytes <= tower.KEPT_BYTES


@pytest.mark.parametrize(
    ("family", "train"),
    [
        ("idefics3", {}),
        ("idefics3", {"lora": {"rank": 2, "modules": ["q_proj"]}}),
        ("qwen2_5_vl", {"lora": {"rank": 2}}),
        ("qwen3_5", {"freeze_vision": False}),
    ],
)
def test_exports_and_checkpoints_are_the_trained_model(tiny_vision, tmp_path, family, train):
    folder = tiny_vision(family)
    samples = samples_for(folder)
    learner = make_learner(folder, lr=1e-2, **train)
    before = Updater(learner).update(samples, 1)["loss"]
    learner.export(tmp_path / "final")
    learner.save(tmp_path / "checkpoint")
    after = Updater(learner).update(samples, 2)["loss"]
    assert abs(after - before) > 1e-3

    in_tower = [name.startswith(tuple(tower_modules(learner.scorer.model))) for name in learner.weights]
    assert any(in_tower) == ("freeze_vision" in train)
    settings = learner.spec.train
    saved = Checkpoint(tmp_path / "checkpoint", settings.lora, settings.freeze_vision)
    publish_checkpoint(folder, saved, tmp_path / "published", torch.float32, images=True)
    for name in ("final", "published"):
        model = AutoModelForImageTextToText.from_pretrained(tmp_path / name)
        assert plain_loss(model, tmp_path / "final", samples).item() == pytest.approx(after, abs=1e-4)


def test_the_reference_the_teacher_and_the_critic_see_the_images(tiny_vision):
    folder = tiny_vision("qwen2_5_vl")
    samples = samples_for(folder)
    updater = Updater(
        make_learner(folder, LIKELIHOOD | {"kl_coef": 0.1}, teacher=folder, freeze_vision=False)
    )
    start = updater.scores(samples)
    updater.update(samples, 1)
    assert updater.scores(samples)[0] != pytest.approx(start[0], abs=1e-3)
    for model in ("reference", "teacher"):
        for actual, expected in zip(updater.scores(samples, model), start, strict=True):
            assert actual == pytest.approx(expected, abs=1e-5)

    samples = [replace(each, logprobs=[0.0] * len(each.sampled_ids)) for each in samples]  # the old values
    for train in ({}, {"lora": {"rank": 2}}):
        critic = Updater(make_learner(folder, {"estimator": "gae"}, role="critic", **train))
        assert not critic.scores(samples)[0].any()
        critic.update(samples, 1)
        first, _, twin, *_ = critic.scores(samples)
        assert first != pytest.approx(twin, abs=1e-5)


def test_tokens_that_the_tower_would_not_fill_are_refused(tiny_vision):
    folder = tiny_vision("idefics3")
    learner = make_learner(folder)
    wrong = replace(sample([IMAGE] * 3, [9]), images=(PlacedImage(Image.of(FIRST), 0, 3, IMAGE),))
    with pytest.raises(RunError, match=r"takes 34 tokens .* the prompt has 3"):
        learner.scorer([wrong])

    for options, message in (
        ({"image_seq_len": 3}, r"model.processor_args: .* 15 tokens, and the vision tower 20"),
        ({"max_image_size": {"longest_edge": 12}}, r"cannot encode .* multiples of its patches"),
    ):
        processor = ImageProcessor(folder, Vision(options))
        learner.scorer.tower = tower.Tower(learner.scorer.model, processor, frozen=True)
        ids, images = prompt_of(processor, FIRST)
        with pytest.raises(RunError, match=message):
            learner.scorer([replace(sample(ids, [9]), images=images)])


ON_RANKS = {
    "trained tower": {"freeze_vision": False, "gradient_checkpointing": True},
    "frozen tower": {},
    "lora": {"lora": {"rank": 2}},
    "an image across two slices": {"freeze_vision": False, "parallel": {"context": 2}},
}


def gradients(folder, file=None):
    """Train where one rank has only text and, in a second round, nothing. Each case takes two steps."""
    first, _, _, long, text = samples_for(folder)
    text = replace(text, prompt_ids=text.prompt_ids * 2)
    results = {}
    for name, train in ON_RANKS.items():
        options = train if file else {key: value for key, value in train.items() if key != "parallel"}
        updater = Updater(make_learner(folder, micro_batch_tokens=10, lr=1e-4, **options))
        results[name] = [gradient_of(updater, [first, long, text])[0] for _ in range(2)]
    if file and torch.distributed.get_rank() == 0:
        torch.save(results, file)
    return results


def test_ranks_of_which_some_have_no_image_agree_with_one_process(tiny_vision, tmp_path):
    on_ranks(functools.partial(gradients, tiny_vision(), tmp_path / "ranks.pt"))
    on_two = torch.load(tmp_path / "ranks.pt")
    for name, expected in gradients(tiny_vision()).items():
        for step in range(2):
            assert_same(on_two[name][step], expected[step], 1e-4)
