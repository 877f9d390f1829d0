"""The update on a GPU, with the kernels that a run gets there, against the same update in fp32 on the CPU."""

import random
from functools import partial

import pytest
import torch

from rlvr.models.hardware import Hardware
from rlvr.training.update import Updater
from tests.tiny import (
    FAMILIES,
    OFF_THE_TREE,
    VOCABULARY,
    assert_same,
    gradient_of,
    make_policy,
    sample,
    save_model,
)

pytestmark = pytest.mark.gpu


def wide_model(folder, family):
    """A model whose heads are wide enough for FlexAttention."""
    changes = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.05}
    if family == "gpt_oss":
        changes["num_experts_per_tok"] = 2  # Of 2. With one, bf16 would send some tokens to the other.
    return save_model(folder, family, **changes)


def step(seed):
    """Two groups whose tree has several of FlexAttention's tiles. Each seed gives other lengths."""
    rng = random.Random(seed)
    tokens = partial(rng.choices, range(4, VOCABULARY))
    samples = []
    for group in range(2):
        prompt = tokens(k=rng.randint(130, 200))
        for episode in range(3):
            samples.append(sample(prompt, tokens(k=rng.randint(20, 70)), episode - 0.7, group, episode))
    return samples


def assert_gradients_agree(folder, precision, tolerance, **options):
    """Compare two steps of different lengths, and return the GPU's scorer."""
    make = partial(make_policy, folder, {"mismatch": "none"}, lr=0.0, lora=options.pop("lora", {}))
    on_gpu = Updater(make(hardware=Hardware.choose("cuda", precision), **options))
    on_cpu = Updater(make(hardware=Hardware(torch.device("cpu"), torch.float32)))
    for name, weight in on_cpu.learner.weights.items():  # Each device draws other values for an adapter.
        weight.data.copy_(on_gpu.learner.weights[name])

    for seed in range(2):
        gradient, _ = gradient_of(on_gpu, step(seed))
        assert_same(gradient.cpu(), gradient_of(on_cpu, step(seed))[0], tolerance)
    return on_gpu.learner.scorer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_fast_paths_and_its_gradient_in_bf16(family, tmp_path):
    model = wide_model(tmp_path, family)
    scorer = assert_gradients_agree(model, "bf16", 0.1)
    assert scorer.chunked_head
    assert scorer.tree == scorer.flex == (family not in OFF_THE_TREE)


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3", 0), ("qwen3", 8), ("qwen3_moe", 0), ("gemma3_text", 0), ("qwen3_5_text", 0)],
)
def test_compiled_layers_keep_the_gradient(family, lora, tmp_path):
    model = wide_model(tmp_path, family)
    options = {"compile": True, "gradient_checkpointing": True, "lora": {"rank": lora}}
    assert_gradients_agree(model, "bf16", 0.1, **options)
