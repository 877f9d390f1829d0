"""Every way of the weights into a real server. tests/engines/test_engines.py starts the server."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.weight_sync import expected_checksums, server_checksums
from rlvr.engines.client import RefusedError
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.weights import Difference, Weights
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from tests.tiny import make_policy
from tests.training.test_weight_sync import change

KEY = "model.layers.1.self_attn.k_proj.weight"


class Trainer:
    """Changes a few weights for each version, and offers it in every way."""

    def __init__(self, policy, staged, folder):
        self.policy = policy
        self.staged = staged
        self.blank = folder / "blank"
        self.writer = VersionWriter(staged, folder, differences=True)
        self.version = -1
        self.on_disk = None
        staged.save_config(self.blank)

    def step(self, share=0.01):
        self.version += 1
        change(self.policy, share)
        self.staged.refresh(self.version)
        written = self.writer.write()
        self.written = written
        if written.folder:
            self.on_disk = Weights(written.folder, self.version, full_version=self.version)
        if written.difference:
            new = Difference(self.version, written.difference, written.difference_checksum)
            self.on_disk = replace(self.on_disk, differences=(*self.on_disk.differences, new))
        self.on_disk = replace(self.on_disk, version=self.version, differences_follow=not written.dense)

    @property
    def in_memory(self):
        return Weights(self.blank, self.version, blank=self.blank, addresses=(self.staged.address,))


async def scramble(client):
    """Leave the server's weights as a sleep does on a GPU."""
    if isinstance(client, VllmClient):
        await client._control("/weight_checker", {"action": "reset"})
    else:
        await client._control("/weights_checker", {"action": "reset_tensors"})


async def assert_has(client, tensors):
    if isinstance(client, VllmClient):
        assert await server_checksums(client) == expected_checksums(tensors)
        return
    for name, tensor in tensors.items():
        reply = await client._control("/get_weights_by_name", {"name": name, "truncate_size": len(tensor)})
        assert torch.equal(torch.tensor(json.loads(reply)), tensor), name


async def check_load(client, trainer, weights, source):
    """Check that a load comes from this source and gives the trainer's bits. Return the bytes read."""
    await scramble(client)
    report = await client.load(weights)
    assert (report["source"], report["warning"]) == (source, "")
    await assert_has(client, trainer.staged.tensors)
    return report["bytes_read"]


async def check_good_weights(client, trainer):
    trainer.step()
    trainer.step()
    await client.sleep()
    assert await check_load(client, trainer, trainer.in_memory, "the trainer's memory") == 0

    # A server that joins late, keeps up, and then misses some.
    await check_load(client, trainer, trainer.on_disk, "a full version and differences")
    trainer.step()
    bytes_read = await check_load(client, trainer, trainer.on_disk, "differences")
    assert bytes_read == trainer.written.difference_bytes
    trainer.step(0)
    trainer.step()
    await check_load(client, trainer, trainer.on_disk, "differences")

    # Too much changes for a difference, and then little again.
    trainer.step(1)
    await check_load(client, trainer, trainer.on_disk, "a full version")
    trainer.step()
    without_sparse_disk = replace(trainer.on_disk, differences_follow=False)
    await check_load(client, trainer, without_sparse_disk, "a full version and differences")
    await check_load(client, trainer, trainer.on_disk, "a full version and differences")


async def check_a_new_driver_takes_over(client, model, folder):
    """The last driver died in mid-update, and the new one's differences lead on from the same version."""
    await client._pause()
    if isinstance(client, VllmClient):  # SGLang's update is a single request.
        await client._control("/start_weight_update")
    version = client.loaded.version
    client.take_over(asleep=False)

    policy = make_policy(model)
    with closing(StagedWeights(policy, holds=True, shared=True)) as staged:
        trainer = Trainer(policy, staged, folder)
        trainer.version = version - 1
        trainer.step()
        trainer.step()
        report = await client.load(trainer.on_disk)
        assert report["source"] == "a full version and differences"
        await assert_has(client, staged.tensors)


async def check_wrong_weights(client, trainer):
    async def refused(weights, reason):
        with pytest.raises(RefusedError, match=reason):
            await client.load(weights)

    trainer.step()
    difference = trainer.written.difference
    difference.write_bytes(difference.read_bytes()[:-2] + b"!!")
    await refused(trainer.on_disk, f"{difference.name} is not what the trainer wrote")

    trainer.step(1)
    file = trainer.written.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    without_key = {name: tensor for name, tensor in tensors.items() if name != KEY}
    save_file(tensors | {KEY: tensors[KEY].flip(0)}, file)
    await refused(trainer.on_disk, f"{KEY} is not what the trainer published")
    save_file(without_key, file)
    await refused(trainer.on_disk, f"{KEY} is missing")
    # Without a manifest too, although the fused parameter gets some of its values.
    await refused(
        Weights.in_folder(file.parent, 99), r"no tensor fills all of model\.layers\.1\.self_attn\.qkv"
    )
    await refused(replace(trainer.in_memory, version=99), f"version {trainer.version} in place of 99")
    trainer.staged.tensors[KEY][0, 0] += 1
    await refused(trainer.in_memory, f"{KEY} is not what the trainer published")


async def check_the_server_has_the_trainers_bits_or_refuses(client, model, folder):
    policy = make_policy(model)
    with closing(StagedWeights(policy, holds=True, shared=True)) as staged:
        trainer = Trainer(policy, staged, folder)
        await check_good_weights(client, trainer)
        await check_a_new_driver_takes_over(client, model, folder.with_name("later weights"))
        client.take_over(asleep=False)
        await check_wrong_weights(client, trainer)
