"""A policy that sees images: its size, and the settings that the launch refuses for it."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from rlvr.models.loading import tower_modules
from rlvr.models.shape import Shape
from rlvr.models.vision_families import VISION_FAMILIES
from tests.launching import GRPO
from tests.tiny_vision import make_config

QWEN_VL = "Qwen/Qwen2.5-VL-7B-Instruct"
COMMAND = [GRPO, f"model.name={QWEN_VL}", "compute=killarney/h100_8x"]


def matrices(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters() if weight.ndim > 1)


@pytest.mark.parametrize("family", sorted(VISION_FAMILIES))
def test_the_count_of_parameters_has_the_tower(family):
    config = make_config(family)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    shape = Shape.of(config.to_dict(), images=True)

    assert shape.tower_parameters == matrices(*tower_modules(model).values())
    assert shape.parameters() == pytest.approx(matrices(model), rel=0.01)
    assert Shape.of(config.to_dict()).tower is None


def test_a_frozen_tower_has_no_optimizer_state_and_keeps_no_activations(estimate):
    frozen = estimate(*COMMAND)
    trained = estimate(*COMMAND, "train.freeze_vision=false")
    assert "8.29 billion parameters" in frozen.describe()

    tower = frozen.workload.policy.shape.tower_parameters
    extra = trained.workload.training.state()["policy"] - frozen.workload.training.state()["policy"]
    assert extra == 8 * tower
    assert 2 * tower < frozen.needs[0].parts["vision tower"] < trained.needs[0].parts["vision tower"] / 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "train.parallel.tensor=2",
            "cannot split the policy, which sees images. Set train.parallel.tensor to 1",
        ),
        ("train.backend=deepspeed", "needs train.backend=fsdp2"),
        ("train.freeze_vision=false train.lora.rank=8", "needs train.lora.rank=0"),
        (f"algorithm=ppo algorithm.critic.model={QWEN_VL}", "start as the policy"),
        ("models.teacher.name=Qwen/Qwen2.5-7B-Instruct", "cannot see the policy's images"),
        ("model.name=Qwen/Qwen3-8B train.freeze_vision=false", "a qwen3 model cannot be given images"),
    ],
)
def test_what_cannot_be_combined_is_refused_at_launch(run, overrides, message):
    status, output = run(*COMMAND, *overrides.split(), "dry_run=true")
    assert status == 1
    assert message in output
