"""What the head job asks SLURM for, and how its place in the queue is told. No SLURM runs here."""

import pytest

from rlvr.cluster import slurm
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.launch.sizes import usable_sizes
from rlvr.runs.directory import RunDirectory
from rlvr.runs.status import Status
from tests.launching import GRPO, arguments

CLUSTER = "compute=killarney/h100_4x"


@pytest.fixture
def dry_run(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")

    def scripts(*overrides):
        assert launch(GRPO, arguments(tiny(), tmp_path / "run", CLUSTER, "dry_run=true", *overrides)) == 0
        return capsys.readouterr().out

    return scripts


@pytest.mark.parametrize("option", ["signal", "no_requeue", "open_mode", "mem", "mail_type"])
def test_false_removes_any_option_of_ours(dry_run, option):
    flag = f"#SBATCH --{option.replace('_', '-')}"
    assert flag in dry_run("user.slurm.mail=me@example.org")
    assert flag not in dry_run("user.slurm.mail=me@example.org", f"compute.sbatch.{option}=false")


def test_only_the_head_sends_mail(dry_run):
    scripts = dry_run("user.slurm.mail=me@example.org", "rollout.replicas=1", "compute.min_gpus=2")
    assert scripts.count("#!/bin/bash") == 4 and scripts.count("--mail-user=me@example.org") == 1
    assert "this job has it ask for 3, then 2 GPU(s)" in scripts


def sizes(*overrides):
    config = validate(Template.find(GRPO).compose([CLUSTER, *overrides]))
    return [(size.nodes, size.gpus_per_node) for size in usable_sizes(config)]


def test_a_job_shrinks_by_whole_nodes_and_then_to_what_its_layout_divides():
    assert sizes() == sizes("compute.min_gpus=4") == []
    assert sizes("compute.nodes=3", "compute.min_gpus=3") == [(2, 4), (1, 4), (1, 3)]
    assert sizes("compute.min_gpus=1", "rollout.vllm.args.tensor_parallel_size=2") == [(1, 2)]
    assert sizes("compute.min_gpus=1", "train.parallel.context=2") == [(1, 2)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compute.min_gpus=5"], "more than the job's 4 GPU"),
        (["compute.min_gpus=3", "train.parallel.context=2"], "leaves no size below 4"),
        (["compute.min_gpus=1", "compute.sbatch.mem=0"], "whose size sbatch.mem sets"),
    ],
)
def test_a_range_of_gpus_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(RunError, match=message):
        sizes(*overrides)


@pytest.mark.parametrize(
    ("line", "state", "held"),
    [
        ("PENDING|1:00|(Resources)", "queued", False),
        ("PENDING|1:00|(JobHeldUser)", "queued", True),
        ("PENDING|1:00|(launch failed requeued held)", "queued", True),
        ("REQUEUE_HOLD|1:00|(JobHeldUser)", "queued", True),
        ("SPECIAL_EXIT|1:00|(JobHeldUser)", "queued", True),
        ("RESV_DEL_HOLD|1:00|(ReservationDeleted)", "queued", True),
        ("REQUEUED|1:00|(BeginTime)", "queued", False),
        ("SUSPENDED|1:00|n1", "queued", False),
        ("RUNNING|1:00|n1", "running", False),
    ],
)
def test_a_job_that_does_not_run_is_not_called_running(tmp_path, monkeypatch, line, state, held):
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "run", lambda _: f"7|{line}\n")
    Status("running", job=slurm.SlurmJob("7", "head", "")).write(tmp_path)
    status = Status.observe(RunDirectory(tmp_path))
    assert status.state == state and ("scontrol release 7" in status.detail) == held
