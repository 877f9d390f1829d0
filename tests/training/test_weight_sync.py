"""The trainer's side of the weight sync. tests/engines/weight_transfer.py has the server's."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rlvr.models.hardware import Hardware
from rlvr.training.weight_sync import shared_memory, versions
from rlvr.training.weight_sync.manifest import Manifest, checksum
from rlvr.training.weight_sync.reading import MismatchError, apply_difference, read_full_version, read_memory
from rlvr.training.weight_sync.shared_memory import SharedMemory, borrow
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from tests.tiny import COMMON, make_policy, make_tokenizer

BF16 = Hardware(torch.device("cpu"), torch.bfloat16)
needs_memfd = pytest.mark.skipif(not shared_memory.SUPPORTED, reason="needs Linux")


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert checksum(actual[name]) == checksum(tensor), name


def change(policy, share):
    with torch.no_grad():
        for weight in policy.weights.values():
            weight.add_((torch.rand_like(weight) < share) * 0.37)


def check_staging(folder, hardware, tmp_path):
    policy = make_policy(folder, hardware=hardware)
    with closing(StagedWeights(policy, holds=True, shared=True)) as staged:
        staged.refresh(0)
        change(policy, 0.5)
        staged.refresh(1)
        policy.snapshot(hardware.dtype)(tmp_path / "saved")
        policy.offload()
        staged.save_config(tmp_path / "blank")
        buffer, description = borrow(staged.address)
    manifest = Manifest.loads(description)
    expected = load_file(tmp_path / "saved/model.safetensors")
    assert manifest.version == 1
    assert_same_bits({entry.name: entry.view(buffer) for entry in manifest.entries}, expected)
    assert all(entry.checksum == checksum(expected[entry.name]) for entry in manifest.entries)
    ours, theirs = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("blank", "saved"))
    assert ours == theirs | {"dtype": "bfloat16"}


@needs_memfd
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5_text", "gpt2"])
def test_a_server_is_lent_what_transformers_would_save(tiny, tmp_path, family):
    check_staging(tiny(family), BF16, tmp_path)


def test_a_routers_biases_are_never_rounded_and_the_processor_goes_along(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", **COMMON, **experts))
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    biases = [20.01, 20.03, 20.05, 19.97]
    model.get_buffer(name).copy_(torch.tensor(biases))
    model.save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text("{}")

    policy = make_policy(tmp_path / "base", hardware=BF16)
    with closing(StagedWeights(policy, holds=True, shared=False)) as staged:
        staged.refresh(0)
        staged.save_config(tmp_path / "blank")
        copies = [dict(staged.tensors)]
    policy.export(tmp_path / "final", torch.bfloat16)
    adapted = make_policy(tmp_path / "base", hardware=BF16, lora={"rank": 2, "modules": ["q_proj"]})
    adapted.export(tmp_path / "merged", torch.bfloat16)
    copies += [load_file(tmp_path / folder / "model.safetensors") for folder in ("final", "merged")]

    for tensors in copies:
        assert torch.equal(tensors[name], torch.tensor(biases))
        assert tensors["model.norm.weight"].dtype == torch.bfloat16
    assert all((tmp_path / folder / "preprocessor_config.json").exists() for folder in ("blank", "final"))


@needs_memfd
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_is_what_peft_would_save_and_a_wrong_one_is_refused(tiny, tmp_path, family):
    policy = make_policy(tiny(family), hardware=BF16, lora={"rank": 4})
    change(policy, 0.5)
    policy.snapshot(torch.bfloat16)(tmp_path / "saved")
    expected = load_file(tmp_path / "saved/adapter_model.safetensors")
    with closing(StagedWeights(policy, holds=True, shared=True)) as staged:
        staged.refresh(3)
        address = staged.address
        assert_same_bits(read_memory(address, 3), expected)
        folder = VersionWriter(staged, tmp_path, differences=False).write().folder
    with pytest.raises(OSError, match="cannot reach the trainer's memory"):
        read_memory(address, 3)

    file = folder / "adapter_model.safetensors"
    assert_same_bits(read_full_version(file, 3), expected)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 4
    name, tensor = expected.popitem()
    for tensors, reason in [(expected, "missing"), (expected | {name: -tensor}, "not what the trainer")]:
        save_file(tensors, file)
        with pytest.raises(MismatchError, match=f"{name} is {reason}"):
            read_full_version(file, 3)


@pytest.mark.gpu
def test_staging_from_a_gpu_into_pinned_memory(tiny, tmp_path, warnings_log):
    check_staging(tiny("qwen3_moe"), Hardware.choose("cuda", "bf16"), tmp_path)
    assert "Cannot pin" not in warnings_log()


@needs_memfd
def test_a_borrower_cannot_write_and_nothing_has_a_name():
    before = set(Path("/dev/shm").glob("*rlvr*"))
    with closing(SharedMemory(4096)) as memory, socket.socket(socket.AF_UNIX) as caller:
        buffer, _ = borrow(memory.address)
        buffer[0] = 1
        assert memory.buffer[0] == 0
        caller.connect(f"\0{memory.address}")
        (descriptor,) = socket.recv_fds(caller, 1, 1)[1]
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(descriptor, b"x")
        status = os.fstat(descriptor)
        os.close(descriptor)
        assert status.st_nlink == 0 and status.st_mode & 0o077 == 0
        assert set(Path("/dev/shm").glob("*rlvr*")) == before
    with pytest.raises(ConnectionRefusedError):
        borrow(memory.address)


@needs_memfd
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be a second user")
def test_another_user_is_lent_nothing():
    call = (
        "import os, socket, sys; import array; os.setuid(65534); caller = socket.socket(socket.AF_UNIX); "
        "caller.connect('\\0' + sys.argv[1]); print(socket.recv_fds(caller, 100, 1)[:2])"
    )
    with closing(SharedMemory(4096)) as memory:
        memory.description = b"names"
        got = subprocess.run([sys.executable, "-c", call, memory.address], capture_output=True, text=True)
        assert got.stdout.strip() == "(b'', [])", got.stderr
        assert borrow(memory.address)[1] == b"names"


@pytest.fixture
def publishing(tiny, tmp_path):
    policy = make_policy(tiny("qwen3_moe"), hardware=BF16)
    staged = StagedWeights(policy, holds=True, shared=False)
    writer = VersionWriter(staged, tmp_path, differences=True)

    def publish(version, share):
        change(policy, share)
        staged.refresh(version)
        return writer.write()

    return policy, staged, publish


def test_differences_are_lossless_and_never_cost_more_than_a_full_version(publishing):
    policy, staged, publish = publishing
    replica = load_file(publish(7, 0).folder / "model.safetensors")
    for version, share in enumerate([0.01, 0, 1, 0.01, 0.2, 0.1], 8):
        with torch.no_grad():  # Equal as numbers, but not as bits.
            policy.weights["model.norm.weight"][0] = 0.0 if version % 2 else -0.0
        written = publish(version, share)
        assert written.dense == (share >= 0.2) == (written.difference is None)
        if written.difference:
            assert not written.folder and written.difference_bytes < written.model_bytes * (3 * share + 0.1)
            apply_difference(replica, written.difference)
        else:
            replica = load_file(written.folder / "model.safetensors")
        assert_same_bits(replica, staged.tensors)


def test_a_full_version_bounds_what_a_new_server_reads(publishing, monkeypatch):
    _, _, publish = publishing
    publish(0, 0)
    since_full = 0
    fulls = 0
    for version in range(1, 12):
        written = publish(version, 0.08)
        assert written.difference  # A server that keeps up never needs the full one.
        since_full = 0 if written.folder else since_full + written.difference_bytes
        fulls += bool(written.folder)
        assert since_full <= written.model_bytes
    assert fulls == 2

    monkeypatch.setattr(versions, "MAX_CHAIN", 2)
    after_a_gap = publish(20, 0)
    assert after_a_gap.folder and not after_a_gap.difference
    assert [bool(publish(version, 0).folder) for version in (21, 22, 23)] == [False, True, False]
