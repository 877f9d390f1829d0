"""`final/` in each precision."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlvr.training.update import Updater
from tests.launching import train
from tests.tiny import assert_identical, make_policy, random_samples


def weights_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("llama", 4), ("qwen3_moe", 0)])
def test_bf16_is_fp32_rounded_once_and_says_so(tiny, tmp_path, family, lora):
    policy = make_policy(tiny(family), lora={"rank": lora})
    Updater(policy).update(random_samples(), 1)
    folders = {torch.float32: tmp_path / "fp32", torch.bfloat16: tmp_path / "bf16"}
    for dtype, folder in folders.items():
        policy.export(folder, dtype)
        assert AutoModelForCausalLM.from_pretrained(folder, dtype="auto").dtype == dtype
    rounded = {name: weight.bfloat16() for name, weight in weights_in(tmp_path / "fp32").items()}
    assert_identical(weights_in(tmp_path / "bf16"), rounded)
    if lora:  # The adapter is small, and holds the updates that the merged model rounds away.
        assert_identical(
            *(load_file(each / "adapter/adapter_model.safetensors") for each in folders.values())
        )


def test_a_run_writes_fp32_unless_it_is_told_otherwise(tiny, tmp_path):
    for steps, options, dtype in [
        (1, [], torch.float32),
        (2, ["checkpoint.final_precision=bf16"], torch.bfloat16),
    ]:
        train(tiny(), tmp_path, f"train.steps={steps}", "eval.limit=0", *options)
        assert {weight.dtype for weight in weights_in(tmp_path / "final").values()} == {dtype}
