"""A rank reads only its part of a model, and ends up with what transformers would have loaded."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlvr.errors import RunError
from rlvr.models.deferred import DeferredWeights
from rlvr.models.loading import load_model
from rlvr.models.stored_weights import StoredTensor
from rlvr.training.learner import Learner
from rlvr.training.ranks import full_tensor
from tests.tiny import (
    COMMON,
    CPU,
    FAMILIES,
    OFF_THE_TREE,
    PREFERENCES,
    assert_identical,
    make_model,
    make_policy,
    on_ranks,
)

BF16 = replace(CPU, dtype=torch.bfloat16)
CONVERTED = {
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt_neox": {},
}
"""Stored under other names than they have in memory. Expert 10 sorts before expert 2, as text."""


def tensors_of(model):
    """Return the whole weights and the buffers, with a tied weight once, under their names without LoRA."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {
        name.replace(".base_layer", ""): full_tensor(tensor.detach()).cpu()
        for name, tensor in tensors.items()
        if "lora_" not in name
    }


def plain(folder, dtype=torch.float32, kind=AutoModelForCausalLM):
    """Return the tensors of a model as transformers alone loads it."""
    return tensors_of(kind.from_pretrained(folder, dtype=dtype))


def edited(source, folder, edit):
    """Copy a model, and let `edit` change the dict of its stored tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """Return the folders of checkpoints that are awkward to read in parts."""
    root = tmp_path_factory.mktemp("models")
    for family, keys in CONVERTED.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | keys))
        model.bfloat16().save_pretrained(root / family, max_shard_size="30KB")

    for name, factor in {"tied and stored twice": 1, "tied only in its config": 2}.items():

        def add_head(tensors, factor=factor):
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor

        edited(tiny(), root / name, add_head)

    config = make_model().config
    config.num_labels = 1
    AutoModelForSequenceClassification.from_config(config).save_pretrained(root / "reward model")

    folders = {folder.name: folder for folder in root.iterdir()}
    return folders | {"tied": tiny(), "rwkv": tiny("rwkv")}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"rwkv"}))
def test_one_process_has_the_weights_that_transformers_loads(tiny, family):
    scorer = make_policy(tiny(family)).scorer
    assert_identical(tensors_of(scorer.model), plain(tiny(family)))
    assert scorer.tree == (family not in OFF_THE_TREE)


def check_every_role(models, hardware=BF16):
    for name in sorted(models.keys() - {"reward model", "rwkv"}):
        scorer = make_policy(models[name], hardware=hardware).scorer
        assert_identical(tensors_of(scorer.model), plain(models[name]))
        assert scorer.tree and scorer.chunked_head, f"the probes failed on {name}"

    with make_policy(models["tied"], {"kl_coef": 0.1}, hardware=hardware).reference() as reference:
        assert_identical(tensors_of(reference.model), plain(models["tied"], torch.bfloat16))

    adapted = make_policy(models["tied"], hardware=hardware, lora={"rank": 4})
    assert_identical(tensors_of(adapted.scorer.model), plain(models["tied"], torch.bfloat16))
    assert all(full_tensor(weight).isfinite().all() for weight in adapted.weights.values())

    ppo = make_policy(models["tied"], {"estimator": {"_target_": "gae"}}, hardware=hardware)
    critic = tensors_of(Learner(ppo.spec.of("critic"), hardware, ppo).scorer.model)
    assert not critic.pop("score.weight").any()
    assert_identical(critic, plain(models["tied"]))

    ranker = make_policy(models["reward model"], PREFERENCES["bradley_terry"], hardware=hardware)
    expected = plain(models["reward model"], kind=AutoModelForSequenceClassification)
    assert_identical(tensors_of(ranker.scorer.model), expected)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_model_never_asks_for_the_hubs_kernels(tiny, deferred):
    folder = tiny()
    with mock.patch("transformers.modeling_utils.kernelize") as kernelize:
        model = load_model(folder, torch.float32, DeferredWeights() if deferred else None)
        model.train()
        model.eval()
    assert not kernelize.called and not model.use_kernels


def test_every_role_in_one_process(models):
    check_every_role(models)


@pytest.mark.gpu
def test_every_role_on_a_gpu(models):
    check_every_role(models, replace(BF16, device=torch.device("cuda")))


def check_shards(models):
    check_every_role({name: models[name] for name in ("qwen3_moe", "mixtral", "tied", "reward model")})

    read = StoredTensor.read
    sizes = []

    def counted(*arguments):
        tensor = read(*arguments)
        sizes.append(tensor.nbytes)
        return tensor

    with mock.patch.object(StoredTensor, "read", counted):
        make_policy(models["qwen3_moe"])
    index = json.loads((models["qwen3_moe"] / "model.safetensors.index.json").read_text())
    stored_bytes = index["metadata"]["total_size"]
    read_bytes = torch.tensor(sum(sizes))
    assert read_bytes < 0.37 * stored_bytes  # About a third on each of the three ranks.
    dist.all_reduce(read_bytes)
    assert read_bytes == stored_bytes

    # A failed probe leaves the ranks in step, and a model that cannot be read in parts still loads.
    with mock.patch("rlvr.training.layout.TreeAttention.__call__", side_effect=NotImplementedError):
        policy = make_policy(models["tied"])
    assert not policy.scorer.tree
    assert_identical(tensors_of(policy.scorer.model), plain(models["tied"]))
    with mock.patch("rlvr.training.shard_reader.log") as log:
        make_policy(models["rwkv"])
    assert "Every rank loads the whole model" in log.warning.call_args.args[0]


def test_three_ranks_read_each_byte_once_and_hold_the_same_weights(models):
    on_ranks(check_shards, models, ranks=3)  # No size divides by three, and one rank has none of two experts.


def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tiny, tmp_path):
    name = "model.norm.weight"
    lacking = edited(tiny(), tmp_path / "lacking", lambda tensors: tensors.pop(name))
    with pytest.raises(RunError, match=f"lacks weights such as {name}"):
        make_policy(lacking)

    misshapen = edited(tiny(), tmp_path / "shape", lambda tensors: tensors.update({name: torch.ones(3)}))
    with pytest.raises(RunError, match="cannot load"):
        make_policy(misshapen)

    file = edited(tiny(), tmp_path / "cut", lambda _: None) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(RunError, match="Download it again"):
        make_policy(file.parent)


def test_a_file_that_is_cut_short_during_loading_is_named(tiny, tmp_path):
    file = edited(tiny(), tmp_path / "model", lambda _: None) / "model.safetensors"
    deferred = DeferredWeights()
    model = load_model(file.parent, torch.float32, deferred)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(RunError, match=r"model\.safetensors .*cut short"):
        deferred.read(model.model.norm.weight, CPU.device)


def test_a_model_that_another_thread_loads_meanwhile_is_whole(tiny):
    with DeferredWeights().intercepting(), ThreadPoolExecutor(1) as thread:
        loaded = thread.submit(plain, tiny()).result()
    assert_identical(loaded, plain(tiny()))
