"""What a launch does with SGLang's settings, without a server. test_engines.py has a real one."""

import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from rlvr.cluster.config import ComputeConfig
from rlvr.cluster.wrappers import SGLANG_VERSION, wrapped_python
from rlvr.config.schema import validate
from rlvr.config.template import Template, shipped
from rlvr.engines.base import Request
from rlvr.engines.client import ServerError
from rlvr.engines.sglang import SglangServers
from rlvr.engines.sglang_client import SglangClient
from rlvr.engines.sglang_config import SglangConfig
from rlvr.engines.sglang_server import SglangServer, static_fraction
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.launch.jobs import Jobs
from rlvr.runtime.run_paths import directory_of, settings_hash
from tests.launching import GRPO, arguments
from tests.tiny import CPU

SGLANG = "rollout.engine=sglang"
GIB = 2**30


def fake_venv(folder, version=SGLANG_VERSION, packages=("sglang", "submitit")):
    """Make what passes for an environment with these packages. Its Python is this one."""
    site = folder / "lib" / "python3.11" / "site-packages"
    for name in packages:
        (site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (site / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "bin").mkdir()
    python = folder / "bin" / "python3"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{site}" exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return folder


def configured(*overrides):
    return validate(Template.find(GRPO).compose(overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.sglang.args.api_key=x", "would show on a command line"),
        ("rollout.sglang.args.admin-api=x", "would show on a command line"),
        ("rollout.sglang.args.tokenizer_worker_num=2", "secret does not guard"),
        ("rollout.sglang.args.grpc_port=5000", "secret does not guard"),
        ("rollout.sglang.args.dp=2", "GPUs that are not counted"),
        ("rollout.replica.args.data-parallel-size=2", "GPUs that are not counted"),
        ("rollout.sglang.args.preferred_sampling_params.top_k=5", "biases training"),
        ("rollout.sglang.args.speculative_algorithm=EAGLE", "keep the policy's distribution"),
        ("rollout.sglang.args.hicache_storage_backend=file", "older weights have computed"),
        ("rollout.sglang.args.config=flags.yaml", "hides flags"),
        ("rollout.sglang.args.gpu_memory_utilization=0.5", "SGLang's is mem_fraction_static"),
        ("rollout.sglang.args.tp=2", "rollout.sglang.args.tensor_parallel_size does not divide"),
        ("rollout.vllm.args.max_num_seqs=8", "Give them under rollout.sglang"),
        ("rollout.vllm.hang_seconds=30", "Give them under rollout.sglang"),
        ("judge.sglang.args.tp_size=1", "Set judge.engine=sglang"),
        ("train.router_replay=true", "gets no experts from SGLang"),
        ("models.teacher.engine=sglang", "only vLLM serves a teacher"),
    ],
)
def test_what_sglang_cannot_do_is_refused(override, message):
    with pytest.raises(RunError, match=message):
        configured(SGLANG, override)


def test_a_recipe_for_vllm_moves_to_sglang_as_the_refusal_says():
    recipe = ["experiment=qwen3_moe", "compute=killarney/h100_8x", "train.router_replay=false", SGLANG]
    with pytest.raises(RunError, match=r"'~rollout\.vllm'"):
        configured(*recipe)
    config = configured(*recipe, "~rollout.vllm", "rollout.sglang.args.tp_size=4")
    assert config.rollout.server.tensor_parallel == 4


def test_the_engine_does_not_change_which_run_a_command_finds():
    keys = [SGLANG, "judge.engine=sglang", "rollout.sglang.args.page_size=16", "judge.sglang.max_restarts=1"]
    assert settings_hash(configured(*keys, "compute.sglang_venv=elsewhere")) == settings_hash(configured())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (None, "needs an environment of its own"),
        ({"packages": ["sglang"]}, "lacks submitit"),
        ({"version": "0.4.0"}, f"has SGLang 0.4.0. Install sglang=={SGLANG_VERSION}"),
    ],
)
def test_a_launch_refuses_a_wrong_environment_and_a_dry_run_warns(tiny, tmp_path, capsys, options, message):
    if options:
        fake_venv(tmp_path / "venv", **options)
    command = arguments(tiny(), tmp_path / "run", SGLANG, f"compute.sglang_venv={tmp_path / 'venv'}")
    for more, status in [([], 1), (["dry_run=true"], 0)]:
        assert launch(GRPO, [*command, *more]) == status
        assert message in " ".join("".join(capsys.readouterr()).split())


def test_a_model_that_sees_images_is_refused(tiny, tiny_vision, tmp_path, capsys):
    venv = f"compute.sglang_venv={fake_venv(tmp_path / 'venv')}"
    for dry_run in ("dry_run=true", "dry_run=false"):
        assert launch(GRPO, arguments(tiny_vision("idefics3"), tmp_path / "run", SGLANG, venv, dry_run)) == 1
        assert "which SGLang is not sent. Set rollout.engine" in capsys.readouterr().err

    judge = ["reward=judge", f"judge.model={tiny_vision('idefics3')}", "judge.engine=sglang"]
    assert launch(GRPO, arguments(tiny(), tmp_path / "run", venv, *judge)) == 1
    assert "which SGLang is not sent. Set judge.engine" in capsys.readouterr().err


def test_each_replicas_job_has_its_own_engines_environment_and_gpus(tmp_path):
    config = configured(
        "compute=killarney/h100_1x",
        f"compute.sglang_venv={tmp_path}/for-sglang",
        f"run.dir={tmp_path}/run",
        SGLANG,
        "rollout.replicas=1",
        "rollout.replica.args.tp_size=2",
        "reward=judge",
        "judge.model=a/judge",
        "judge.replicas=1",
    )
    template = Template.find(GRPO)
    jobs = Jobs.describe(config, template, directory_of(config, template), None)
    assert f"RLVR_VENV={tmp_path}/for-sglang " in jobs.replicas["rollout"].python
    assert "h100:2" in str(jobs.replicas["rollout"].options)
    assert jobs.replicas["judge"].python == jobs.head.python


def command_on_a_gpu(weights, *, colocated=True, **args):
    """Return a server's arguments as one string, and its environment."""
    hardware = replace(CPU, device=torch.device("cuda"), dtype=torch.bfloat16)
    servers = SglangServers(weights.path, hardware, None, 1000, gpu_share=0.45)
    flags = servers.flags(SglangConfig(args=args), weights, colocated=colocated)
    job = SglangServer(weights.path, flags, weights.path, weights.path, remote=False)
    arguments, environment = job.command("127.0.0.1", 1)
    return shlex.join(arguments), environment


def test_only_a_colocated_server_can_free_its_gpu_and_keeps_only_what_it_needs_again(tmp_path):
    policy = Weights(tmp_path, 0, blank=tmp_path)
    command, _ = command_on_a_gpu(policy, enable_memory_saver=False)
    assert "--enable-memory-saver" in command and "--gpu-share 0.45" in command
    assert "cpu-backup" not in command and "--no-" not in command

    for kept in (Weights(tmp_path, 0, frozen=True), Weights(tmp_path, 0, lora_rank=4)):
        assert "--enable-weights-cpu-backup" in command_on_a_gpu(kept)[0]
    assert "--gpu-share" not in command_on_a_gpu(policy, mem_fraction_static=0.6)[0]
    replica, _ = command_on_a_gpu(policy, colocated=False)
    assert "--gpu-share" not in replica and "memory-saver" not in replica


def test_the_users_variables_neither_open_another_port_nor_change_the_logprobs(tmp_path, monkeypatch):
    for name in ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT", "SGLANG_RETURN_ORIGINAL_LOGPROB"):
        monkeypatch.setenv(name, "1")
    _, environment = command_on_a_gpu(Weights(tmp_path, 0))
    assert "SGLANG_RUST_SERVER" not in environment and "SGLANG_GRPC_PORT" not in environment
    assert environment["SGLANG_RETURN_ORIGINAL_LOGPROB"] == "0"


def test_a_share_is_of_the_whole_gpu_whatever_else_is_on_it():
    # 45% of 80 GiB is 36, of which 2 stay for activations.
    assert static_fraction(0.45, 80 * GIB, 0) == 0.425
    assert static_fraction(0.45, 80 * GIB, 30 * GIB) == 0.68
    assert static_fraction(0.8, 80 * GIB, 30 * GIB) == 0.88


@pytest.mark.parametrize(
    ("ids", "scored", "reason", "error"),
    [
        ([7, 2], [[-1.0, 7, None], [-1.0, 999, None]], "stop", ServerError),
        ([7, 2], [[-1.0, 7, None], [None, 2, None]], "stop", ServerError),
        ([], [], "abort", ServerError),
        ([7], [[-1.0, 7, None]], "length", RunError),
    ],
)
def test_a_reply_that_is_broken_or_cut_short_is_never_trained_on(ids, scored, reason, error):
    client = SglangClient.__new__(SglangClient)
    client._config = SglangConfig()
    reply = {
        "output_ids": ids,
        "meta_info": {"output_token_logprobs": scored, "finish_reason": {"type": reason}},
    }
    with pytest.raises(error):
        client._parse_completion(Request([5], 4, 1.0, 0, frozenset([2])), reply)


@pytest.mark.sglang
def test_a_replicas_job_needs_nothing_that_sglangs_environment_lacks():
    python = wrapped_python("sglang", ComputeConfig(), shipped("run_in_venv.sh").parent, [])
    code = "import submitit, rlvr.cluster.children, rlvr.engines.sglang_server"
    subprocess.run([*shlex.split(python), "-c", code], check=True)
