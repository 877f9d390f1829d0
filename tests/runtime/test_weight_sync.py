"""Whole runs on stand-in servers, which read and check their weights as a real worker does."""

import asyncio
import json
import random
from functools import partial
from pathlib import Path

import pytest

from benchmarks.stand_in import StandIn
from rlvr.engines import pool_server, watchdog
from rlvr.engines.config import VllmConfig
from rlvr.engines.pool import Pool
from rlvr.engines.pool_server import PoolServer
from rlvr.engines.vllm_client import VllmClient
from rlvr.engines.watchdog import Server
from rlvr.launch import launch
from rlvr.training.weight_sync import reading, versions
from rlvr.training.weight_sync.manifest import checksum
from rlvr.training.weight_sync.staging import StagedWeights
from rlvr.training.weight_sync.versions import VersionWriter
from tests.launching import GRPO, arguments, metrics, train, wait_for
from tests.runtime.test_overlap import with_checkpoint_writer
from tests.tiny import make_policy

SPARSE = [
    "precision=bf16",
    "train.lr=1e-6",  # A step this small changes only a few values.
    "train.warmup_steps=0",
    "rollout.max_logprob_gap=1000",  # The stand-in makes its log-probabilities up.
    "eval.limit=0",
    "checkpoint.every=0",
]


def checksums(tensors):
    return {name: checksum(tensor) for name, tensor in tensors.items()}


class Reader(StandIn):
    def reply(self, body):
        return random.Random(body["seed"]).choices(range(40, 90), k=body["max_tokens"])

    def receive(self, update):
        if update["address"]:
            tensors = reading.read_memory(update["address"], update["version"])
        else:
            (file,) = Path(update["folder"]).glob("*.safetensors")
            tensors = reading.read_full_version(file, update["full_version"])
            for version, path, expected in update["differences"]:
                reading.verify_difference(Path(path), expected)
                if version > update["full_version"]:
                    reading.apply_difference(tensors, Path(path))
        self.loads.append(update | {"checksums": checksums(tensors)})


class Servers:
    """Gives each launch a pool of `Reader`s, and notes what the trainer staged and what they loaded."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.staged = {}
        self.loads = {"colocated": [], "replica": []}
        self.started = {"colocated": [], "replica": []}
        self.on_disk = {}
        self.replica_starts_at = 0
        self.after_staging = lambda version: None
        self.tasks = []
        refresh = StagedWeights.refresh

        def noting(staged, version):
            refresh(staged, version)
            self.staged[version] = checksums(staged.tensors)
            self.on_disk[version] = sorted(path.name for path in folder.glob("run/live/weights/*"))
            self.after_staging(version)

        monkeypatch.setattr(StagedWeights, "refresh", noting)
        monkeypatch.setattr("rlvr.runtime.rollout_worker.make_engine", self.make_engine)
        monkeypatch.setattr(pool_server, "FIRST_DELAY", 0.01)
        monkeypatch.setattr(watchdog, "TICK", 0.01)

    def make_engine(self, plan, *_):
        kinds = ["colocated"] * plan.config.rollout.colocate + ["replica"] * plan.config.rollout.replicas
        config = VllmConfig()
        return Pool(
            [
                PoolServer(k, partial(self.start, k), VllmClient, config, colocated=k == "colocated")
                for k in kinds
            ]
        )

    async def start(self, kind, weights):
        server = Reader(self.folder / f"heartbeat-{len(self.tasks)}", 0.001)
        server.loads = self.loads[kind]
        self.started[kind].append(server)

        def may_start():
            if kind == "replica":
                return max(self.staged) >= self.replica_starts_at
            return self.replica_starts_at or self.loads["replica"]  # Or a short run could end without it.

        async def serve():
            while not may_start():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await server.serve(0.05)

        self.tasks.append(asyncio.create_task(serve()))
        return Server(server, server.heartbeat, "secret")

    def assert_every_load_had_the_trainers_bits(self):
        assert len({json.dumps(each) for each in self.staged.values()}) == len(self.staged)
        for load in self.loads["colocated"] + self.loads["replica"]:
            assert load["checksums"] == self.staged[load["version"]]


@pytest.fixture
def servers(tmp_path, monkeypatch):
    return Servers(tmp_path, monkeypatch)


def test_memory_for_colocated_servers_and_differences_for_a_late_replica(
    tiny, tmp_path, servers, monkeypatch
):
    def kill_the_colocated_server(version):
        if version == 6:
            servers.started["colocated"][0].kill()

    monkeypatch.setattr(versions, "MAX_CHAIN", 3)
    servers.replica_starts_at = 4
    servers.after_staging = kill_the_colocated_server
    slow = "reward={_target_:tests.launching.slow,seconds:0.1}"
    train(tiny(), tmp_path / "run", *SPARSE, slow, "rollout.replicas=1", "train.steps=12")

    servers.assert_every_load_had_the_trainers_bits()
    assert all(load["address"] for load in servers.loads["colocated"])
    assert servers.loads["replica"][0]["full_version"] >= 3
    assert all(load["differences"] for load in servers.loads["replica"])
    # Version 0 is not kept for the replica that waits, and the chain starts anew at each full version.
    patch = "patch-{:012d}.safetensors".format
    assert servers.on_disk[3] == ["config", patch(1), patch(2), "v0"]
    assert servers.on_disk[4] == ["config", patch(3), "v3"]
    assert all(len(names) <= 9 for names in servers.on_disk.values())


def test_a_resumed_run_with_staleness_starts_a_new_chain(tiny, tmp_path, servers):
    options = [*SPARSE, "rollout.colocate=false", "rollout.replicas=1", "rollout.max_staleness=1"]
    run = train(tiny(), tmp_path / "run", *options, "train.steps=2")
    before = servers.staged[2]
    (left := run / "live/weights").mkdir(parents=True)
    (left / "patch-000000000003.safetensors").write_text("from an attempt that was killed")
    servers.loads["replica"].clear()
    train(tiny(), run, *options, "train.steps=6")

    assert servers.staged[2] == before
    servers.assert_every_load_had_the_trainers_bits()
    assert {load["full_version"] for load in servers.loads["replica"]} == {2}
    assert servers.loads["replica"][-1]["version"] >= 4


@pytest.mark.parametrize("way", ["auto", "disk"])
def test_a_rollout_after_a_forward_pass_wakes_the_servers_with_the_same_weights(
    tiny, tmp_path, servers, monkeypatch, way
):
    async def step(run):
        first = await run.rollout(run.take(1))
        await run.forward(run.batch(first))
        batch = run.batch(first + await run.rollout(run.take(1)))
        assert {version for call in batch.calls for version in call.versions} == {run.step}
        await batch.estimate_advantages()
        await run.update(batch)

    monkeypatch.setattr("templates.rl.rlvr.grpo.loop.step", step)
    servers.replica_starts_at = 1  # There is none, so the colocated server must not wait for it.
    train(tiny(), tmp_path / "run", *SPARSE, f"rollout.vllm.weight_sync={way}", "train.steps=2")

    servers.assert_every_load_had_the_trainers_bits()
    assert [load["version"] for load in servers.loads["colocated"]] == [0, 0, 1, 1, 2]


def test_weights_are_published_while_a_checkpoint_is_written(tiny, tmp_path, servers, monkeypatch):
    with_checkpoint_writer(monkeypatch, lambda _: wait_for(lambda: 4 in servers.staged, 60, 0.01))
    options = [*SPARSE[:-1], "checkpoint.every=2", "checkpoint.keep_last=2", "rollout.replicas=1"]
    run = train(tiny(), tmp_path / "run", *options)

    servers.assert_every_load_had_the_trainers_bits()
    policy = make_policy(tiny())
    policy.restore(run / "checkpoints/step-000002/trainer")
    assert checksums({name: w.detach().bfloat16() for name, w in policy.weights.items()}) == servers.staged[2]


@pytest.mark.parametrize(
    ("option", "message", "from_memory"),
    [
        ("rollout.vllm.weight_sync=disk", "through the disk in full: rollout.vllm.weight_sync=disk", False),
        ("rollout.replica.args.quantization=fp8", "in full: vLLM's quantization needs real weights", True),
        ("train.lr=0.1", "Too many values changed in step 1", True),
        ("train.lora.rank=4", "Colocated servers take the weights from the trainer's memory", True),
    ],
)
def test_full_versions_say_why_they_are_taken(tiny, tmp_path, servers, option, message, from_memory):
    options = ["train.lr=0.1"] * option.startswith("train.lora") + [option]
    sparse = [each for each in SPARSE if not any(o.startswith(each.partition("=")[0]) for o in options)]
    run = train(tiny(), tmp_path / "run", *sparse, *options, "rollout.replicas=1", "train.steps=3")

    assert (run / "logs/run.log").read_text().count(message) == 1
    servers.assert_every_load_had_the_trainers_bits()
    assert {bool(load["address"]) for load in servers.loads["colocated"]} == {from_memory}
    assert servers.loads["replica"] and not any(load["differences"] for load in servers.loads["replica"])


@pytest.mark.parametrize("colocate", [True, False])
@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_bad_difference_stops_the_run_after_it_has_saved(
    tiny, tmp_path, servers, monkeypatch, capsys, fault, colocate
):
    write = VersionWriter.write

    def faulty(writer):
        written = write(writer)
        if max(servers.staged) == 2:
            if fault == "unwritable":
                raise PermissionError("read-only")
            written.difference.write_bytes(written.difference.read_bytes()[:-1])
        return written

    monkeypatch.setattr(VersionWriter, "write", faulty)
    options = [*SPARSE, "rollout.replicas=1", f"rollout.colocate={colocate}", "train.steps=100"]
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", *options)) == 1

    reason = (
        "0002.safetensors is not what the trainer wrote" if fault == "damaged" else "Cannot write the weights"
    )
    assert reason in capsys.readouterr().err
    step = metrics(tmp_path / "run")[-1]["step"]
    assert (tmp_path / f"run/checkpoints/step-{step:06d}").is_dir()
    assert all(load["version"] < 2 for load in servers.loads["replica"])
