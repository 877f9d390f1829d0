"""A real vLLM server in FP8. On a CPU, its linear layers have torch's kernel in the place of CUTLASS's."""

import asyncio

import pytest

from rlvr.engines.config import PolicyVllmConfig
from tests.engines.test_engines import REQUEST, serving
from tests.engines.weight_transfer import scramble
from tests.launching import metrics, train
from tests.tiny import SERVABLE, make_model, save_model

pytestmark = pytest.mark.vllm
FP8 = ["rollout.engine=vllm", "device=auto", "precision=bf16", "rollout.vllm.fp8=true"]


@pytest.mark.parametrize("lora_rank", [0, pytest.param(4, marks=pytest.mark.long)])
def test_a_run_learns_and_the_server_keeps_up_with_the_trainer(lora_rank, tmp_path):
    model = save_model(tmp_path / "model", **SERVABLE)
    options = ["reward=tests.launch.test_launch.ascii_share", "train.steps=10", "rollout.group_size=8"]
    options += ["rollout.temperature=0.7", "train.lr=3e-3", f"train.lora.rank={lora_rank}"]
    steps = metrics(train(model, tmp_path / "run", *FP8, *options))[1:]

    assert steps[0]["logprob_gap"] > 0.02  # bf16 alone gives 0.005.
    assert all(line["logprob_gap"] < 0.1 for line in steps)
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2


@pytest.mark.long
def test_weights_and_scales_that_are_loaded_after_a_sleep_equal_those_of_a_new_server(tmp_path):
    model = save_model(tmp_path / "model", **SERVABLE)
    make_model(seed=1, **SERVABLE).save_pretrained(tmp_path / "v1")
    make_model(seed=0, **SERVABLE).save_pretrained(tmp_path / "v2")

    async def main():
        async with serving("vllm", model, tmp_path, PolicyVllmConfig(fp8=True), "bf16") as engine:
            completions = [await engine.generate(REQUEST)]
            for version in (1, 2):
                await engine.sleep()
                await scramble(engine.servers[0].client)
                await engine.load(tmp_path / f"v{version}", version)
                completions.append(await engine.generate(REQUEST))
            return completions

    first, other, first_again = asyncio.run(main())
    assert first.logprobs == first_again.logprobs != other.logprobs
