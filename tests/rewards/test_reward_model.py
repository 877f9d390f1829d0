"""A reward model's room on a GPU, and its way off it."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlvr import Episode, Task
from rlvr.config.schema import validate
from rlvr.errors import RunError
from rlvr.models.fetch import fetch_scorer
from rlvr.rewards.base import Attempt, Peers, UnusableError
from rlvr.rewards.classifier import Classifier
from rlvr.rewards.grader import Grader
from tests.rewards.grading import make_grader
from tests.tiny import make_model, make_tokenizer


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorer")
    config = make_model(num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def tools_for(scorer, *devices):
    parts = {str(n): {"_target_": "model", "name": str(scorer), "device": d} for n, d in enumerate(devices)}
    reward = {"_target_": "sum", "parts": parts}
    return Grader(validate({"model": {"name": "m"}, "data": {"train": "a.jsonl"}, "reward": reward})).tools


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_offloaded_model_leaves_the_gpu_and_comes_back_to_score_as_before(scorer, device):
    classifier = Classifier(fetch_scorer(str(scorer)), None, device, "fp32")
    group = [{"role": "user", "content": "Well?"}], ["yes", "not at all"]

    def places():
        return {weight.device.type for weight in classifier._model.parameters()}

    async def offload_and_score():
        await classifier.offload()  # It has not loaded yet.
        await classifier.score(*group)
        # Weights that are mapped from their file are unaligned, and some CPUs then round differently.
        for weight in classifier._model.parameters():
            weight.data = weight.data.clone()

        first = await classifier.score(*group)
        assert first[0].reward != first[1].reward
        for _ in range(2):
            await classifier.offload()
            assert places() == {"cpu"}
            assert await classifier.score(*group) == first
            assert places() == {device}

    asyncio.run(offload_and_score())
    classifier.close()


def test_a_reply_that_is_too_long_is_the_worst_of_its_group(scorer):
    model = {"_target_": "model", "name": str(scorer), "device": "cpu"}
    parts = {"paid": model, "fined": model | {"weight": -1}}
    grader = make_grader({"_target_": "sum", "parts": parts}, cost=model)
    rambling = "no " * grader.tools.models[0].files.context

    async def grade_group(prompt):
        episodes = [Episode(response=text) for text in ("yes", "not at all", rambling)]
        peers = Peers(len(episodes))
        for index, episode in enumerate(episodes):
            peers.add(index, episode)
        return [await grader.grade(Attempt(Task(prompt), episode, peers)) for episode in episodes]

    async def main():
        *others, overlong = await grade_group("Well?")
        assert not overlong.correct
        for other in others:
            assert overlong.parts["paid"] < other.parts["paid"]
            assert overlong.parts["fined"] > other.parts["fined"]
            assert overlong.parts["cost"] > other.parts["cost"]
        with pytest.raises(UnusableError, match="the prompt is longer"):
            await grade_group(rambling)
        await grader.close()

    asyncio.run(main())


def test_only_models_on_the_trainers_gpus_take_room_there_and_leave_for_the_update(scorer, monkeypatch):
    tools = tools_for(scorer, "auto", "cuda:0", "cuda:1", "cuda:2", "cpu")
    one = tools.models[0].footprint(100)
    counted = AutoModelForSequenceClassification.from_pretrained(scorer).num_parameters()
    assert one.weights == pytest.approx(2 * counted, rel=0.02)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = SimpleNamespace(total_memory=10 * one.total)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert tools.gpu_share(2, 100) == pytest.approx(0.2)  # GPU 0 has two of them.
    assert tools_for(scorer, "cpu", "cuda:2").gpu_share(2, 100) == 0

    left = []

    async def offload(model):
        left.append(model.gpu)

    monkeypatch.setattr(type(tools.models[0]), "offload", offload)
    asyncio.run(tools.offload_models(2))
    assert left == [0, 0, 1]


def test_a_task_with_an_image_is_refused(scorer):
    grader = make_grader({"_target_": "model", "name": str(scorer), "device": "cpu"})
    grader.check([Task("Q")])
    with pytest.raises(RunError, match="reads only text"):
        grader.check([Task("Q"), Task([torch.zeros(4, 4, 3, dtype=torch.uint8).numpy(), "Q"])])
