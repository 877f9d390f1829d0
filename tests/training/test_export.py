"""`final/` in each precision."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlvr.errors import RunError
from rlvr.training import export
from rlvr.training.update import Updater
from tests.launching import train
from tests.tiny import assert_identical, assert_same, make_policy, own_logprobs, random_samples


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


def adapted_policy(folder, modules):
    policy = make_policy(folder, lora={"rank": 4, "modules": modules}, lr=1e-2)
    Updater(policy).update(random_samples(), 1)
    return policy


@pytest.mark.parametrize(
    ("family", "modules", "stays_tied"),
    [
        ("llama", ["lm_head"], False),
        ("llama", ["embed_tokens"], False),
        ("gemma3_text", ["embed_tokens", "lm_head", "q_proj"], False),
        ("llama", ["q_proj"], True),
    ],
)
def test_lora_on_a_tied_model_is_exported_with_the_trained_logits(
    tiny, tmp_path, family, modules, stays_tied
):
    policy = adapted_policy(tiny(family), modules)
    policy.export(tmp_path)

    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    sample = random_samples()[-1]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(own_logprobs(exported, sample.prompt_ids, sample.sampled_ids), policy.scorer([sample]))


def test_a_merge_that_changes_the_logits_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_untie_adapted_weights", lambda model: None)
    with pytest.raises(RunError, match="merging the adapter changes the logits"):
        adapted_policy(tiny(), ["lm_head"]).export(tmp_path)


def test_a_folder_that_loads_as_another_model_is_refused(tiny, tmp_path):
    make_policy(tiny()).export(tmp_path)
    rows = export.first_rows(weights_in(tmp_path))
    rows["lm_head.weight"] = rows["model.embed_tokens.weight"] + 1  # as if it had been trained apart
    with pytest.raises(RunError, match=r"lm_head\.weight would not load as it was trained"):
        export.complete_export(tmp_path, tiny(), torch.float32, rows, scalar=False)
