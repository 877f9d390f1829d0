"""Real vLLM with images, through a launch: it samples from what the trainer computes."""

import pytest

from rlvr.engines.vllm_images import check_expansion
from rlvr.errors import RunError
from rlvr.tokens import TokenArray
from tests import pictures
from tests.launching import groups, metrics, train
from tests.tiny import SERVABLE
from tests.tiny_vision import save_vision_model


@pytest.mark.vllm
def test_vllm_and_the_trainer_agree_while_the_tower_learns(tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen3_vl", **SERVABLE)
    smaller = "+model.processor_args={size:{shortest_edge:64,longest_edge:512}}"
    run = train(model, tmp_path / "run", *pictures.options(3), smaller, "train.freeze_vision=false")

    lines = metrics(run)
    assert len(lines) == 3 and all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    assert {len(episode["calls"]) for group in groups(run) for episode in group["episodes"]} == {2}
    assert len(list(run.glob("episodes/images/*/*.png"))) > 4


def test_a_server_with_another_processor_is_refused():
    with pytest.raises(RunError, match=r"other tokens \(3\) than transformers \(2\)"):
        check_expansion({"prompt_token_ids": [1, 2, 2]}, TokenArray.of([1, 2]), "rollout")
