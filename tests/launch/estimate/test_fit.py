"""What a launch counts for each role, when it is refused, and that the fixes which it names do fit."""

import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from rlvr.cli.main import main
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch.estimate import limits
from rlvr.launch.estimate.needs import GIB
from rlvr.training.weight_sync.staging import StagedWeights
from tests.launching import GRPO, arguments, groups, train
from tests.tiny import make_policy, save_model

AGENT = "templates.rl.rlvr.coding_agent"
L40S = "compute=killarney/l40s_1x"
H100 = "compute=killarney/h100_1x"
GSM8K = ["experiment=gsm8k", L40S]
QWEN_8B = "model.name=Qwen/Qwen3-8B"
QWEN_32B = "model.name=Qwen/Qwen3-32B"
REWARD_MODEL = "reward={_target_:model,name:made-up/Reward-8B}"
# The published numbers of parameters, in units of 2**30, so that bytes for each of them come out in GiB.
SMALL = 1_543_714_304 / GIB
LARGE = 8_190_735_360 / GIB
REACHED_SLURM = "There is no sbatch here"


def parts(estimate, resource, place=""):
    """Return the parts in GiB of the first need for a resource whose place has these words."""
    need = next(need for need in estimate.needs if need.resource == resource and place in need.place)
    return {name: size / GIB for name, size in need.parts.items() if size}


def about(size):
    return pytest.approx(size, rel=0.005)


def fixes(output):
    """Return each set of overrides that a refusal offers."""
    found = re.findall(r"(?m)(?:fits here with|fits here|that fits|enough with): (.*)$", output)
    return [shlex.split(line) for line in found]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A real model that is wide enough for its matrices to outweigh all else."""
    return save_model(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=1024)


@pytest.fixture
def one_preset(monkeypatch):
    """Leave out the search of other presets, which takes a second."""
    monkeypatch.setattr("rlvr.launch.estimate.Presets.machines", lambda *_: [])


def test_each_of_the_trainers_models_is_counted_everywhere(estimate):
    made = estimate(GRPO, *GSM8K, "algorithm=ppo", "compute=killarney/h100_2x", "compute.nodes=2")
    gpu = parts(made, "GPU memory", "update")
    assert gpu["trainer"] == gpu["critic"] == about(12 * SMALL / 4)
    assert gpu["reference"] == about(2 * SMALL / 4)
    host = parts(made, "host memory")
    assert host["trainer"] == host["critic"] == about(12 * SMALL / 2)
    assert host["reference"] == about(2 * SMALL / 2)
    assert host["weight sync"] == about(2 * SMALL)  # One copy for the node, not one for each server.
    assert host["judge"] == about(2 * 2 * LARGE)  # Each of its two servers sleeps with its own.
    assert parts(made, "disk")["critic in 4 checkpoints"] == about(4 * 12 * SMALL)


def test_no_rank_holds_a_whole_model_on_the_host(estimate):
    few = parts(estimate(GRPO, QWEN_8B, "compute=killarney/h100_2x"), "host memory")
    many = parts(estimate(GRPO, QWEN_8B, "compute=killarney/h100_8x"), "host memory")
    assert {name for name in many if many[name] != few[name]} == {"processes", "episodes"}


def test_replicas_add_differences_and_take_the_offload_away(estimate):
    made = estimate(GRPO, *GSM8K, "rollout.replicas=2", "rollout.colocate=false", "judge.replicas=1")
    host = parts(made, "host memory", "node")
    assert host["weight sync"] == about(3 * 2 * SMALL)
    assert host.keys().isdisjoint({"trainer", "judge"})
    assert parts(made, "GPU memory", "rollout")["trainer"] == about(12 * SMALL)
    assert parts(made, "host memory", "for a replica")["weights"] == about(2 * SMALL)
    assert parts(made, "GPU memory", "judge's replica")["weights"] == about(2 * LARGE)
    assert parts(made, "disk")["published weights"] == about(3 * 2 * SMALL)
    assert "a checkpoint is staged there" in made.describe()
    assert "published weights" not in parts(estimate(GRPO, *GSM8K), "disk")
    fallback = parts(estimate(GRPO, *GSM8K, "rollout.vllm.weight_sync=disk"), "disk")
    assert fallback["published weights"] == about(2 * 2 * SMALL)


def test_under_lora_a_sleeping_server_keeps_its_base(estimate):
    host = parts(estimate(GRPO, QWEN_8B, L40S, "train.lora.rank=16", "algorithm.kl_coef=0.1"), "host memory")
    assert host["servers"] == about(2 * LARGE) and "reference" not in host


def test_a_reward_model_is_counted_where_it_runs(estimate):
    def places(*overrides):
        needs = estimate(GRPO, H100, REWARD_MODEL, *overrides).needs
        return {need.place for need in needs if need.parts.get("reward model", 0) > 14 * GIB}

    assert places() == {"in a rollout", "on the node"}
    assert places("rollout.max_staleness=1") == {"in the update", "in a rollout", "on the node"}
    assert places("reward.device=cpu") == {"on the node"}
    shown = estimate(GRPO, H100, REWARD_MODEL).describe()
    assert "(60% of a GPU)" in shown  # It has taken a fifth from the server.
    assert "for reward on cuda:1" in estimate(GRPO, H100, REWARD_MODEL, "reward.device=cuda:1").describe()


def test_episodes_are_counted_for_each_stage_and_can_be_thinned(estimate):
    deepscaler = ["experiment=deepscaler", H100]
    sampled = 128 * (1040 * 8 * 8192 + 480 * 16 * 16384 + 200 * 16 * 24576)
    prompts = 128 * (1040 * 8 + 680 * 16) * 1024
    full = parts(estimate(GRPO, *deepscaler), "disk")
    assert full["episodes at their longest"] == about((14 * sampled + 6 * prompts) / GIB)
    less = parts(
        estimate(GRPO, *deepscaler, "tracking.store_rate=0.1", "checkpoint.final_precision=bf16"), "disk"
    )
    assert less["episodes at their longest"] == about(full["episodes at their longest"] / 10)
    assert less["final/"] == about(full["final/"] / 2)


@pytest.mark.parametrize("rank", [0, 16])
def test_the_hosts_buffers_have_the_sizes_that_are_counted(rank, estimate, wide):
    learner = make_policy(wide, {"kl_coef": 0.1}, lora={"rank": rank})
    offload = learner.backend._offload
    offload.to_host()
    buffers = offload._trained_buffers.buffers + offload._frozen_buffers.buffers
    offloaded = sum(buffer.nbytes for buffer in buffers)
    staged = StagedWeights(learner, holds=True, shared=False)
    synced = sum(tensor.nbytes for tensor in staged.tensors.values())
    staged.close()

    overrides = [f"model.name={wide}", "precision=fp32", "algorithm.kl_coef=0.1", f"train.lora.rank={rank}"]
    host = parts(estimate(GRPO, L40S, "rollout.engine=vllm", *overrides), "host memory")
    assert host["trainer"] + host.get("reference", 0) == pytest.approx(offloaded / GIB, rel=0.01)
    assert host["weight sync"] == about(synced / GIB)


def test_the_disk_is_what_a_real_run_writes(estimate, wide, tmp_path):
    overrides = [
        "algorithm=ppo",
        "train.steps=2",
        "checkpoint={every:1,keep_last:2}",
        "eval.limit=0",
        "rollout.max_new_tokens=64",
    ]
    folder = train(wide, tmp_path / "run", *overrides)
    expected = parts(estimate(GRPO, *arguments(wide, folder, *overrides)), "disk")

    def size(name):
        return sum(file.stat().st_size for file in (folder / name).rglob("*") if file.is_file()) / GIB

    checkpoints = expected["trainer in 2 checkpoints"] + expected["critic in 2 checkpoints"]
    assert checkpoints == pytest.approx(size("checkpoints"), rel=0.03)
    assert expected["final/"] == pytest.approx(size("final"), rel=0.03)
    calls = [episode["calls"][0] for group in groups(folder) for episode in group["episodes"]]
    per_token = size("episodes") * GIB / sum(len(call["logprobs"]) for call in calls)
    assert 7 < per_token < 17
    assert size("episodes") < expected["episodes at their longest"]


@pytest.mark.parametrize(
    ("package", "overrides", "named"),
    [
        (GRPO, ["experiment=gsm8k", "compute=bon_echo/a40_1x"], "judge 15.3"),
        (
            AGENT,
            [
                "experiment=deepswe",
                "compute=killarney/h100_8x",
                "compute.nodes=2",
                "train.parallel.context=1",
            ],
            "with: train.parallel.context=",
        ),
        (AGENT, ["experiment=deepswe", H100], "fits: compute=killarney/h100_8x compute.nodes=2"),
        (
            AGENT,
            [
                "experiment=deepswe",
                "compute=killarney/h100_8x",
                "compute.nodes=4",
                "rollout.vllm.args={tensor_parallel_size:1}",
            ],
            "with: rollout.vllm.args.tensor_parallel_size=2",
        ),
        (GRPO, [QWEN_8B, "compute=bon_echo/a100_1x"], "with LoRA"),
        (GRPO, [QWEN_8B, L40S, "compute.gpus_per_node=2"], "compute.gpus_per_node="),
        (GRPO, [QWEN_8B, "compute=generic/gpu_1x", "compute.gpu_memory_gb=80"], "compute.nodes="),
        (GRPO, ["experiment=deepscaler", H100, "train.gradient_checkpointing=false"], "checkpointing=true"),
        (GRPO, [*GSM8K, "compute.gpu_memory_gb=24"], "for the judge"),
        (
            GRPO,
            [*GSM8K, "judge.replicas=1", "judge.model=Qwen/Qwen3-32B"],
            "judge.replica.args.tensor_parallel_size=2",
        ),
        (
            GRPO,
            [
                L40S,
                "eval.only=true",
                "model.name=deepseek-ai/DeepSeek-R1-Distill-Qwen-14B",
                "rollout.max_prompt_tokens=null",
            ],
            "rollout.max_prompt_tokens=16384",
        ),
        ("templates.sft", ["experiment=trajectories", H100], "with: train.cpu_offload=true"),
    ],
)
def test_a_launch_that_cannot_fit_is_refused_and_each_fix_fits(
    package, overrides, named, run, estimate, tmp_path
):
    status, output = run(package, *overrides)
    assert status == 1, output
    assert "error: This run cannot fit." in output
    assert named in output
    assert not (tmp_path / "run").exists()

    assert fixes(output)
    for fix in fixes(output):
        assert all(need.fits for need in estimate(package, *overrides, *fix).needs), fix


def test_a_dry_run_an_evaluation_and_a_sweep_are_refused_alike(run, here, capsys):
    status, output = run(GRPO, QWEN_32B, L40S, "dry_run=true")
    assert status == 1
    assert "#SBATCH" in output
    assert "DOES NOT FIT in 48.0 GiB" in output

    assert main(["eval", "grpo", QWEN_32B, L40S, *here]) == 1
    errors = capsys.readouterr().err
    assert "fits: compute=killarney/l40s_2x rollout.vllm.args.tensor_parallel_size=2" in errors

    two_presets = "compute=killarney/l40s_1x,killarney/h100_4x"
    status, output = run(GRPO, QWEN_8B, two_presets, "dry_run=true", "--multirun")
    assert status == 1
    assert "1 of 2 runs failed" in output
    assert "fits: compute=killarney/h100_2x" in output


def test_a_reward_model_that_crowds_the_server_out_is_told_where_to_go(run, one_preset):
    overrides = [L40S, REWARD_MODEL, "eval.only=true", "model.name=deepseek-ai/DeepSeek-R1-Distill-Qwen-14B"]
    assert "`device: cpu`" in run(GRPO, *overrides)[1]
    assert run(GRPO, *overrides, "reward.device=cpu", "dry_run=true")[0] == 0


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([QWEN_8B, L40S, "compute.check_fit=false"], "may not fit"),
        ([QWEN_8B, "compute=generic/gpu_1x", "compute.memory_gb_per_gpu=500"], "GPUs of unknown size"),
        ([QWEN_8B, H100, "compute.gpu_type=b200"], "GPUs of unknown size"),
        ([QWEN_8B, H100, "compute.sbatch.gres=gpu:b200:1"], "GPUs of unknown size"),
        (
            [*GSM8K, "judge.model=Qwen/Qwen3-32B", "judge.replicas=1", "judge.replica.gpu_type=any"],
            "unknown size",
        ),
        (["model.name=made-up/Unfamiliar-32B", L40S], "unfamiliar family"),
        (["model.name=made-up/Shapeless", L40S], "not checked: a model's config.json has no"),
        (["experiment=deepscaler", L40S, "rollout.max_prompt_tokens=90000", "stages=[]"], "may not fit"),
        ([*GSM8K, "rollout.vllm.args.gpu_memory_utilization=0.8"], "gpu_memory_utilization=0.4\n"),
        ([*GSM8K, "train.micro_batch_tokens=200000"], "with: train.micro_batch_tokens="),
        ([QWEN_32B, L40S, "eval.only=true", "rollout.vllm.args.quantization=bitsandbytes"], ""),
        (["model.name=made-up/Quantized-32B", L40S, "eval.only=true"], ""),
        (["experiment=gsm8k", "compute=bon_echo/a40_1x", "compute.sbatch.mem=0"], ""),
        (["experiment=gsm8k", "compute=bon_echo/a40_1x", "compute.sbatch={mem:false,mem-per-cpu:8G}"], ""),
    ],
)
def test_a_launch_that_may_run_goes_on(overrides, said, run, one_preset):
    output = run(GRPO, *overrides)[1]
    assert REACHED_SLURM in output and said in output, output


def test_a_users_preset_that_inherits_ours_with_another_gpu_has_no_wrong_size(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "rlvr/compute/lab").mkdir(parents=True)
    preset = "# @package compute\ndefaults: [/compute/killarney/h100_1x@_here_, _self_]\n"
    (tmp_path / "rlvr/compute/lab/new.yaml").write_text(preset + "gpu_type: b200")
    (tmp_path / "rlvr/compute/lab/old.yaml").write_text(preset)
    (tmp_path / "rlvr/compute/lab/wide.yaml").write_text(preset + "gpus_per_node: 4")
    (tmp_path / "rlvr/compute/lab/broken.yaml").write_text(preset + "gpus_per_node: many")
    assert REACHED_SLURM in run(GRPO, QWEN_8B, "compute=lab/new")[1]
    (tmp_path / "rlvr/user.yaml").write_text("compute: lab/old")
    assert "preset that fits: compute=lab/wide\n" in run(GRPO, QWEN_8B)[1]


def test_a_run_that_has_trained_on_these_machines_is_not_refused(run, here, tmp_path, one_preset):
    overrides = ["experiment=gsm8k", "compute=bon_echo/a40_1x"]
    stored = validate(Template.find(GRPO).compose([*here, *overrides])).model_dump()
    del stored["compute"]["gpu_memory_gb"], stored["compute"]["check_fit"]  # As an older release wrote it.
    (tmp_path / "run/checkpoints/step-000020").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"format_version": 1}')
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(stored))
    output = run(GRPO, *overrides)[1]
    assert "This run may not fit" in output and REACHED_SLURM in output
    assert "This run cannot fit" in run(GRPO, *overrides, "compute.memory_gb_per_gpu=20")[1]


def test_a_full_disk_is_refused_and_a_tight_one_is_warned_of(run, monkeypatch, tmp_path):
    def free(gib):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**50, free=gib * GIB))

    monkeypatch.setattr("rlvr.launch.estimate.verdict.room_on_disk", limits.room_on_disk)
    overrides = ["experiment=deepscaler", H100]
    free(55)
    output = run(GRPO, *overrides)[1]
    assert "This run cannot fit" in output and "Disk for the run" in output
    assert run(GRPO, *overrides, "dry_run=true")[0] == 0  # It may be on another machine.
    free(200)
    output = run(GRPO, *overrides)[1]
    assert REACHED_SLURM in output and fixes(output) == [["tracking.store_rate=0.2"]]
    assert "may not fit" not in run(GRPO, *overrides, *fixes(output)[0])[1]


def test_this_machines_gpu_is_asked_for_its_size(run, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 24564")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    status, output = run(GRPO, QWEN_8B)
    assert status == 1 and "DOES NOT FIT in 24.0 GiB (a GPU)" in output
    assert run(GRPO, QWEN_8B, "device=cpu", "dry_run=true")[0] == 0


def test_a_refusal_imports_no_torch(here):
    code = (
        f"import sys, rlvr.launch; rlvr.launch.launch({GRPO!r}, sys.argv[1:]); print('torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, QWEN_8B, L40S, *here], capture_output=True, text=True, check=True
    )
    assert "fits: compute=killarney/h100_2x" in done.stderr and done.stdout.endswith("False\n")
