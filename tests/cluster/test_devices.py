"""Which GPUs a job sees. No GPU is needed: AMD's driver is a file that exists."""

import json
import os
import sys
from functools import partial

import pytest

from rlvr.cluster import devices
from rlvr.cluster.batch import Submission, sbatch_options
from rlvr.cluster.config import ComputeConfig, SlurmUserConfig
from rlvr.cluster.devices import CUDA, GPU_VARIABLES, HIP, OPENCL, ROCR, visible_gpu_variables
from rlvr.cluster.environment import ALLOCATOR_VARIABLES, prefer_expandable_segments, prepare_node
from rlvr.cluster.local import JobSpec, LocalJob
from tests.launching import wait_for


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Return a function that gives this machine some drivers, and this process some variables."""
    monkeypatch.setattr(devices, "AMD_DEVICE", tmp_path / "amd")
    monkeypatch.setattr(devices, "NVIDIA_DEVICE", tmp_path / "nvidia")
    before = dict(os.environ)

    def set_up(drivers, variables):
        for driver in drivers.split():
            (tmp_path / driver).touch()
        for name in (*GPU_VARIABLES, *ALLOCATOR_VARIABLES):
            os.environ.pop(name, None)
        os.environ.update(variables)

    yield set_up
    os.environ.clear()
    os.environ.update(before)


def seen_on_amd(variables):
    """Apply ROCm's two layers to a node with eight GPUs."""
    gpus = list(range(8))
    for listed in (variables.get(ROCR), variables.get(HIP) or variables.get(CUDA)):
        if listed:
            gpus = [gpus[index] for index in map(int, listed.split(",")) if index < len(gpus)]
    return gpus


@pytest.mark.parametrize(
    "variables",
    [
        {ROCR: "5,6,7", CUDA: "5,6,7", OPENCL: "5,6,7"},  # SLURM's default
        {ROCR: "5,6,7", HIP: "5,6,7"},
        {ROCR: "5,6,7"},
        {HIP: "5,6,7"},
        {CUDA: "5,6,7"},
        {HIP: "5,6,7", CUDA: "0"},
        {ROCR: "4,5,6,7", HIP: "1,2,3"},
    ],
)
def test_on_amd_a_job_and_its_servers_keep_to_their_own_gpus(node, variables):
    node("amd", variables)
    prepare_node()
    assert seen_on_amd(os.environ) == [5, 6, 7]

    for gpus, expected in [(None, [5, 6, 7]), (range(1), [5]), (range(1, 3), [6, 7])]:
        server = os.environ | visible_gpu_variables(gpus)
        assert seen_on_amd(server) == expected
        assert server.get(HIP) == server.get(CUDA)  # vLLM refuses anything else.


@pytest.mark.parametrize("drivers", ["", "nvidia", "nvidia amd"])
def test_elsewhere_only_cudas_variable_counts(node, drivers):
    node(drivers, {ROCR: "2,3", CUDA: "2,3"})
    prepare_node()
    assert ROCR not in os.environ
    assert visible_gpu_variables(range(1, 2)) == {CUDA: "3"}


def test_a_real_job_gets_the_variables(node, tmp_path):
    node("amd", {ROCR: "4,5"})
    code = f"import json, os; json.dump(list(map(os.getenv, {GPU_VARIABLES})), open('{tmp_path}/seen', 'w'))"
    main = partial(os.execv, sys.executable, [sys.executable, "-c", code])
    job = LocalJob(JobSpec(main, tmp_path, gpus=range(1, 2)))
    wait_for(lambda: not job.running, interval=0.05)
    assert json.loads((tmp_path / "seen").read_text()) == ["1", "1", "4,5", None]


def test_a_submitted_job_inherits_the_hosts_libraries_but_not_our_gpus(node, tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(f"#!/bin/sh\nenv >{tmp_path}/inherited; echo Submitted batch job 1")
    sbatch.chmod(0o755)
    in_an_image = {"LD_LIBRARY_PATH": "/.singularity.d/libs", "RLVR_HOST_LIBRARIES": "/opt/slurm/lib"}
    node("amd", {CUDA: "2,3", "PATH": f"{tmp_path}:{os.environ['PATH']}"} | in_an_image)
    prepare_node()

    options = sbatch_options(ComputeConfig(), SlurmUserConfig(), "replica")
    Submission(options, "python3", tmp_path).check()
    inherited = (tmp_path / "inherited").read_text()
    assert "VISIBLE_DEVICES" not in inherited
    assert "LD_LIBRARY_PATH=/.singularity.d/libs:/opt/slurm/lib\n" in inherited


def test_on_amd_the_allocator_is_left_alone(node):
    node("amd", {})
    prefer_expandable_segments()
    assert not os.environ.keys() & ALLOCATOR_VARIABLES
