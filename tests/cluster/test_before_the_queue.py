"""What needs no SLURM: presets, dry runs, sweeps and ranks on this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file

from rlvr.cli.main import main
from rlvr.cluster.local import is_alive
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch import launch
from tests.launching import GRPO, arguments, metrics, output_of, start, train, wait_for

TEMPLATE = Template.find(GRPO)


@pytest.fixture
def no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")


@pytest.mark.parametrize("preset", [name for name in TEMPLATE.choices("compute") if name != "local"])
def test_every_preset_has_a_dry_run(preset, tiny, tmp_path, capsys, no_slurm):
    image = tmp_path / "rlvr.sif"
    image.touch()
    options = [f"compute={preset}", f"compute.image={image}", "dry_run=true", "user.slurm.account=lab"]
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", *options)) == 0
    output = capsys.readouterr().out
    kind, count = re.fullmatch(r".*/(.*)_(\d)x", preset).groups()
    assert f"#SBATCH --gres={'gpu' if kind == 'gpu' else f'gpu:{kind}'}:{count}\n" in output
    assert "#SBATCH --account=lab" in output and "HF_HUB_OFFLINE=1" in output
    assert ("run_in_container.sh" in output) == preset.startswith("bon_echo")
    assert all(re.search(rf"{name} +[\d.]+ GiB", output) for name in ("GPU memory", "host memory", "disk"))
    assert not (tmp_path / "run").exists()


def test_a_reference_that_cannot_be_read_is_reported_with_its_row(tiny, tmp_path, capsys):
    file = tmp_path / "tasks.csv"
    file.write_text("question,answer\nOne?,1\nTwo?,a pair\nThree?,3\n")
    options = [f"data.train={file}", "reward=gsm8k", "dry_run=true"]
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", *options)) == 0
    assert "tasks.csv, line 3: the reference 'a pair' is not a number" in capsys.readouterr().out


def test_a_model_of_experts_alone_has_an_estimate(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    config = model / "config.json"
    config.write_text(config.read_text().replace('"intermediate_size"', '"unused"'))
    assert launch(GRPO, arguments(model, tmp_path / "run", "dry_run=true")) == 0
    assert "GiB" in capsys.readouterr().out


def test_a_dry_run_shows_the_rollout_jobs_and_the_reaper(tiny, tmp_path, capsys, no_slurm):
    options = ["compute=killarney/h100_4x", "requeue=on", "dry_run=true", "rollout.replicas=3"]
    options += ["rollout.replica={gpu_type: any, sbatch: {qos: scavenger}, args: {tensor_parallel_size: 2}}"]
    train(tiny(), tmp_path / "run", *options)
    _, head, replica, reaper = capsys.readouterr().out.split("#!/bin/bash")
    assert "--gres=gpu:h100:4\n" in head and "--requeue\n" in head and "It queues 3 of this" in head
    assert all(f"#SBATCH --{part}\n" in replica for part in ["gres=gpu:2", "qos=scavenger", "no-requeue"])
    assert "--dependency=afterany:HEAD" in reaper and "gres" not in reaper


def test_the_users_folder_sets_the_account_and_a_default_preset_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "rlvr/compute/home").mkdir(parents=True)
    (tmp_path / "rlvr/compute/home/big.yaml").write_text("# @package compute\nscheduler: slurm\nnodes: 3")
    (tmp_path / "rlvr/user.yaml").write_text("slurm: {account: 1234}\ncompute: home/big")
    config = validate(TEMPLATE.compose([]))
    assert (config.user.slurm.account, config.compute.nodes) == ("1234", 3)
    config = validate(TEMPLATE.compose(["compute=local", "user.slurm.account=other"]))
    assert (config.user.slurm.account, config.compute.scheduler) == ("other", "local")


def test_a_preset_without_slurm_is_explained(tiny, tmp_path, capsys, no_slurm):
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", "compute=killarney/l40s_1x")) == 1
    assert "There is no sbatch here" in capsys.readouterr().err


def test_a_gated_model_is_explained(tmp_path, capsys, monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    assert launch(GRPO, arguments("someone/Gated", tmp_path / "run")) == 1
    assert "is gated. Accept its terms" in capsys.readouterr().err


def test_loading_a_data_set_imports_no_torch(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "a", "answer": 1}))
    code = (
        "import sys, rlvr.launch.main; from rlvr.data.sources import read_part;"
        f"print(len(read_part('', {{'hub': '{tmp_path}'}}).tasks), 'torch' in sys.modules)"
    )
    variables = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / ".cache")}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True) == "1 False\n"


def test_a_local_sweep_runs_in_turn_and_skips_what_is_finished(tiny, tmp_path, capsys):
    options = ["train.steps=1", "seed=range(2)", "agent.instructions='a/b','a b'", "--multirun"]
    train(tiny(), tmp_path, *options)
    assert len([run for run in tmp_path.iterdir() if (run / "final").exists()]) == 4
    capsys.readouterr()
    train(tiny(), tmp_path, *options)
    assert capsys.readouterr().out.count("is finished") == 4
    assert main(["status", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(": finished\n  step 1 of 1") == 4


def test_status_and_stop_of_a_local_run(tiny, tmp_path, capsys):
    run = tmp_path / "run"
    assert main(["status", str(run)]) == 1
    assert "holds no run or sweep" in capsys.readouterr().err
    for expected in [": stopped", ": died"]:
        steps = len(metrics(run))
        process = start(tiny(), run, "train.steps=100000")
        try:
            wait_for(lambda steps=steps: len(metrics(run)) > steps + 1)
            main(["status", str(run)])
            assert ": running" in capsys.readouterr().out
            if expected == ": stopped":
                main(["stop", str(run)])
        finally:
            process.kill()
            process.join()
        main(["status", str(run)])
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloaded_ranks_survive_ctrl_c_and_train_as_one_thread_does(tiny, tmp_path, device):
    ranks = 2 if device == "cpu" else 1
    run = tmp_path / "run"
    options = [f"compute.gpus_per_node={ranks}", "train.cpu_offload=true", f"device={device}"]
    driver = start(tiny(), run, *options, "train.lr=1e-5", "train.steps=100000", "checkpoint.every=0")
    try:
        wait_for(lambda: len(metrics(run)) > 2 or not driver.is_alive())
        processes = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)
        driver.join(60)
    finally:
        driver.kill()
    assert driver.exitcode == 130, output_of(run).read_text()
    assert len(processes) == 2 * ranks + 1  # The last one watches for a second Ctrl-C.
    wait_for(lambda: not any(map(is_alive, processes)), 10)

    last = metrics(run)[-1]["step"]
    assert (run / "checkpoints" / f"step-{last:06d}").exists()
    same = ["train.lr=1e-5", f"train.steps={last + 1}", f"device={device}"]
    resumed = load_file(train(tiny(), run, *same) / "final/model.safetensors")
    one_thread = load_file(train(tiny(), tmp_path / "one", *same) / "final/model.safetensors")
    torch.testing.assert_close(resumed, one_thread, atol=1e-6, rtol=0)


OUT_OF_MEMORY = """
import os, runpy, sys, torch
from rlvr.training.scorer import Scorer
from rlvr.training.packing import Tree, path_of
forward = Scorer.forward
def limited(self, samples, **options):
    if len(Tree.of(list(map(path_of, samples))).tokens) > 130 and torch.distributed.get_rank() == 1:
        raise torch.OutOfMemoryError()
    return forward(self, samples, **options)
Scorer.forward = limited
sys.argv = ["submitit", sys.argv[-1]]
runpy.run_module("submitit.core._submit", run_name="__main__")
"""


def test_sharded_ranks_out_of_memory_start_again_with_half_the_budget(tiny, tmp_path, capsys):
    (tmp_path / "fault.py").write_text(OUT_OF_MEMORY)
    (tmp_path / "wrapper.sh").write_text(f'exec {sys.executable} {tmp_path}/fault.py "$@"')
    options = [
        "compute.gpus_per_node=2",
        f"compute.wrappers.trainer={tmp_path}/wrapper.sh",
        "rollout.group_size=16",
    ]
    run = train(tiny(), tmp_path / "run", *options, "train.steps=2")
    assert "Out of memory in the update: resuming with" in capsys.readouterr().out
    assert [line["step"] for line in metrics(run)] == [0, 1, 2]


def test_a_preset_can_replace_our_memory_option(tiny, tmp_path, capsys, no_slurm):
    options = ["compute=generic/gpu_1x", "compute.sbatch={mem: false, mem-per-gpu: 40G}", "dry_run=true"]
    train(tiny(), tmp_path / "run", *options)
    assert re.findall(r"--mem\S*", capsys.readouterr().out) == ["--mem-per-gpu=40G"]


def test_a_run_that_was_copied_off_its_cluster_resumes(tiny, tmp_path, no_slurm):
    run = train(tiny(), tmp_path / "run", "train.steps=1")
    job = {"id": "7", "name": "rlvr-grpo", "log": "gone"}
    (run / "status.json").write_text(json.dumps({"state": "running", "job": job}))
    assert main(["status", str(run)]) == 0
    assert metrics(train(tiny(), run, "train.steps=2"))[-1]["step"] == 2
