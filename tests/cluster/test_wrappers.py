import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.slurm import TIME_LIMIT_SIGNAL
from rlvr.cluster.wrappers import in_container, wrapper_of
from tests.cluster.rig import REPOSITORY, RIGS, job_id, logs
from tests.launching import metrics, varied

VENV, CONTAINER = REPOSITORY / "run_in_venv.sh", REPOSITORY / "run_in_container.sh"


@pytest.fixture(scope="module")
def image():
    """The wrapper's variables for an image in which this environment is /opt/venv."""
    path = subprocess.check_output([RIGS / "build_image.sh"], text=True).strip()
    return {"RLVR_IMAGE": path, "RLVR_BINDS": f"{sys.prefix}:/opt/venv,{sys.base_prefix}"}


@pytest.fixture(params=["venv", pytest.param("container", marks=pytest.mark.container)])
def wrapped(request):
    script = VENV if request.param == "venv" else CONTAINER
    variables = {"RLVR_VENV": sys.prefix} if request.param == "venv" else request.getfixturevalue("image")

    def start(code, *arguments):
        command = [script, "python", "-c", code, *arguments]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    return start


def test_arguments_and_the_exit_code_pass_through(wrapped):
    arguments = ["two words", "", "$HOME", "`id`", "'\"", "*", "--help"]
    with wrapped("import sys, submitit; print(sys.argv[1:]); sys.exit(7)", *arguments) as process:
        assert process.stdout.read().strip() == str(arguments)
    assert process.returncode == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, TIME_LIMIT_SIGNAL])
def test_signals_pass_through(wrapped, number):
    code = f"import os, signal, time; signal.signal({number:d}, lambda *_: os._exit(9))"
    with wrapped(code + "; print(flush=True); time.sleep(60)") as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == 9


@pytest.mark.parametrize(("script", "cure"), [(VENV, "RLVR_VENV"), (CONTAINER, "containers/rlvr.def")])
def test_a_missing_environment_is_explained(script, cure):
    variables = os.environ | {"RLVR_VENV": "/nowhere", "RLVR_IMAGE": "/nowhere"}
    result = subprocess.run([script, "true"], env=variables, capture_output=True, text=True)
    assert result.returncode == 127 and cure in result.stderr


@pytest.mark.container
@pytest.mark.parametrize(
    ("drivers", "flags"),
    [("", []), ("nvidiactl", ["--nv"]), ("kfd", ["--rocm"]), ("kfd nvidiactl", ["--nv"])],
)
def test_the_container_gets_the_nodes_kind_of_gpu(drivers, flags, tmp_path):
    (tmp_path / "apptainer").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "apptainer").chmod(0o755)
    variables = os.environ | {"RLVR_IMAGE": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = f"mount -t tmpfs none /dev && (cd /dev && touch null {drivers}) && {CONTAINER} true"
    words = subprocess.check_output(
        ["unshare", "--mount", "sh", "-c", script], env=variables, text=True
    ).split()
    assert [word for word in words if word in ("--nv", "--rocm")] == flags


def test_a_launch_from_inside_an_image_runs_its_jobs_in_that_image(monkeypatch):
    monkeypatch.delenv("RLVR_VENV", raising=False)
    monkeypatch.setenv("RLVR_IMAGE", "rlvr.sif")
    assert wrapper_of("head", ComputeConfig()) == "venv"
    monkeypatch.setattr("rlvr.cluster.wrappers.in_container", lambda: True)
    assert wrapper_of("head", ComputeConfig()) == "container"
    assert wrapper_of("head", ComputeConfig(venv="/on/the/host")) == "venv"


MOVE_SLURM = """
mount -t tmpfs none /srv
mkdir -p /srv/slurm/bin /srv/slurm/etc /srv/slurm/lib /srv/munge/lib /srv/munge/var/run/munge
cp /usr/bin/sbatch /usr/bin/squeue /srv/slurm/bin
cp -r /usr/lib/*/slurm-wlm /srv/slurm/lib/slurm
cp /usr/lib/*/libmunge.so.2 /srv/munge/lib
mount --bind /run/munge /srv/munge/var/run/munge
grep -v AuthInfo "$SLURM_CONF" >/srv/slurm/etc/slurm.conf
echo PluginDir=/srv/slurm/lib/slurm >>/srv/slurm/etc/slurm.conf
echo AuthInfo=socket=/srv/munge/var/run/munge/munge.socket.2 >>/srv/slurm/etc/slurm.conf
for usual in /run/munge /etc/slurm /usr/lib/*/slurm-wlm; do mount -t tmpfs none "$usual"; done
mount --bind /dev/null /usr/lib/*/libmunge.so.2
unset SLURM_CONF
export PATH=/srv/slurm/bin:$PATH LD_LIBRARY_PATH=/srv/slurm/lib/slurm:/srv/munge/lib
exec "$@"
"""
"""Runs a command where SLURM and munge are only in folders of their own, as Bon Echo has them under /opt."""


@pytest.mark.slurm
@pytest.mark.container
def test_the_doctor_runs_squeue_in_the_image_where_slurm_has_a_folder_of_its_own(cluster, image, tmp_path):
    moved = ["unshare", "--mount", "bash", "-ec", MOVE_SLURM, "bash"]
    # With a flag for GPUs, the runtime mounts a folder of libraries of its own, which must not displace ours.
    assert "JOBID" in cluster.run(*moved, CONTAINER, "squeue", RLVR_CONTAINER_FLAGS="--rocm", **image)

    doctor = ["python", "-m", "rlvr", "doctor", "compute=killarney/l40s_1x", f"compute.scratch={tmp_path}"]
    output = cluster.run(*moved, CONTAINER, *doctor, **image)
    assert "ok    head wrapper: container has" in output
    assert "ok    SLURM in the head wrapper: squeue answers" in output

    lost = "compute.setup=['export SLURM_CONF=/dev/null']"
    output = cluster.run(
        sys.executable, *doctor[1:], "compute.wrappers.head=container", lost, status=1, **image
    )
    assert "FAIL  SLURM in the head wrapper: squeue fails there" in output


def child():
    inherited = [name for name in os.environ if name.startswith(("APPTAINER_", "SINGULARITY_"))]
    print(
        f"child: container={in_container()} inherited={inherited} gpus={os.environ.get('SLURM_GPUS_ON_NODE')}"
    )


def submitting(task, episode, folder, python):
    """A reward that, the first time, submits a job from wherever the driver runs."""
    if not Path(folder).exists():
        print(f"head: container={in_container()} prefix={sys.prefix}")
        options = sbatch_options(ComputeConfig(gpus_per_node=0), SlurmUserConfig(), "child")
        Submission(options, python, Path(folder)).submit(child)
    return varied(task, episode)


@pytest.mark.slurm
@pytest.mark.container
def test_launcher_and_head_job_in_an_image_and_a_job_submitted_from_there(cluster, image, tiny, tmp_path):
    run = tmp_path / "run"
    reward = (
        f"reward={{_target_: tests.cluster.test_wrappers.submitting, "
        f"folder: {run}/logs/child, python: {sys.executable}}}"
    )
    # The rig has no modules, and none of Bon Echo's partitions.
    preset = ["compute=bon_echo/a100_1x", "compute.setup=[]", "compute.partition=low"]
    cluster.launch(tiny(), run, *preset, reward, "train.steps=100000", python=[CONTAINER, "python"], **image)
    cluster.wait_for(lambda: len(metrics(run)) > 2 and "child:" in logs(run, "child"), run)
    assert ": running" in cluster.run(CONTAINER, "python", "-m", "rlvr", "status", run, **image)
    cluster.run("scancel", f"--signal={TIME_LIMIT_SIGNAL:d}", job_id(run))
    cluster.finish(run, "stopped")
    assert (run / "checkpoints" / f"step-{metrics(run)[-1]['step']:06d}").exists()
    assert "head: container=True prefix=/opt/venv" in logs(run)
    assert "child: container=False inherited=[] gpus=None" in logs(run, "child")


@pytest.mark.slurm
@pytest.mark.container
def test_each_kind_of_job_has_its_own_wrapper(cluster, image, tiny, tmp_path):
    run = tmp_path / "run"
    options = [
        "compute.wrappers.trainer=container",
        f"compute.image={image['RLVR_IMAGE']}",
        "train.steps=100000",
    ]
    cluster.launch(tiny(), run, *options, f"compute.binds=['{sys.prefix}:/opt/venv','{sys.base_prefix}']")
    cluster.wait_for(lambda: len(metrics(run)) > 2, run)
    for kind, inside in [("slurm", False), ("trainer", True)]:
        (process,) = [
            p for p in cluster.processes(f"_submit {run}/logs/{kind}") if p.name().startswith("python")
        ]
        assert ("APPTAINER_CONTAINER" in process.environ()) == inside
    cluster.run("scancel", job_id(run))
    cluster.finish(run, "stopped")
