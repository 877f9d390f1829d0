"""The update through FlexAttention. On a CPU, torch traces it as for a GPU, but runs its plain formula."""

import random
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention

from rlvr.models.hardware import Hardware
from rlvr.training.attention import flex
from rlvr.training.update import Updater
from tests.tiny import VOCABULARY, assert_same, gradient_of, make_policy, sample, save_model


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # It refuses gradients.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    flex._kernel.cache_clear()
    yield Hardware.choose(request.param, "fp32")
    flex._kernel.cache_clear()


def group(prompt, reply):
    """Three replies to one prompt, which make a tree of `prompt + 3 * (reply - 1)` tokens."""
    tokens = partial(random.Random(prompt).choices, range(8, VOCABULARY))
    shared = tokens(k=prompt)
    return [sample(shared, [4 + i, *tokens(k=reply - 1)], i - 0.7, episode=i) for i in range(3)]


def test_the_kernel_that_the_start_checks_gives_the_gradient_at_every_length(hardware, tmp_path):
    model = save_model(tmp_path, "qwen3", head_dim=16)
    fused, plain = (
        Updater(
            make_policy(model, {"mismatch": "none"}, hardware=hardware, lr=0.0, gradient_checkpointing=on)
        )
        for on in (True, False)
    )
    assert flex.flex_works(fused.learner.scorer.attention_shapes, hardware)
    fused.learner.scorer.flex = True
    plain.learner.scorer.flex = False

    for samples in (group(200, 41), group(212, 101), group(700, 90)):  # The second fills its last tile.
        with torch.compiler.set_stance("fail_on_recompile"):
            gradient, _ = gradient_of(fused, samples)
            scores = fused.scores(samples)
        assert_same(gradient, gradient_of(plain, samples)[0], 1e-3)
        assert scores[0] == pytest.approx(plain.scores(samples)[0], abs=1e-3)


def test_the_kernel_applies_sinks_and_a_cap_as_blocks_do(hardware, monkeypatch):
    monkeypatch.setattr(flex, "TOLERANCE", 2e-3)
    shape = flex.AttentionShape(((4, 16), (2, 16), (2, 16)), has_sinks=True, cap=1.0)
    assert flex.flex_works([shape], hardware)


def test_heads_that_triton_cannot_multiply_are_not_compiled(hardware, warnings_log):
    assert not flex.flex_works([flex.AttentionShape(((4, 8), (2, 8), (2, 8)))], hardware)
    assert not warnings_log()
