"""Runs on a real vLLM server. Without a GPU, run pytest through tests/rigs/vllm-cpu/run.sh."""

import psutil
import pytest

from rlvr.cluster.local import is_alive
from rlvr.launch import launch
from tests.launching import GRPO, arguments, metrics, output_of, start, train, wait_for
from tests.tiny import SERVABLE, save_model

pytestmark = pytest.mark.vllm
VLLM = ["rollout.engine=vllm", "device=auto", "rollout.temperature=0.7", "train.lr=3e-3"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("servable"), **SERVABLE)


def test_a_run_of_two_stages_learns_with_one_server_start(model, tmp_path):
    options = ["reward=tests.launch.test_launch.ascii_share", "train.steps=10", "rollout.group_size=8"]
    options += ["rollout.max_prompt_tokens=200", "stages=[{steps:5},{steps:5,rollout:{max_new_tokens:8}}]"]
    before = set(psutil.Process().children(recursive=True))
    run = train(model, tmp_path / "run", *VLLM, *options)
    steps = metrics(run)[1:]
    assert all(0 < line["logprob_gap"] < 1e-3 for line in steps)
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2
    assert len(list(run.glob("logs/vllm/*_log.out"))) == 1
    assert (run / "logs/run.log").read_text().count("from the trainer's memory, and read 0 bytes") == 12
    assert set(psutil.Process().children(recursive=True)) <= before


def test_lora_and_no_server_outlives_a_killed_driver(model, tmp_path):
    run = tmp_path / "run"
    options = ["train.lora.rank=4", "algorithm.kl_coef=0.001", "train.steps=10000"]
    options += ["stages=[{steps:2},{steps:2}]"]  # The second finds the first's adapter in the server.
    driver = start(model, run, *VLLM, *options)
    try:
        wait_for(lambda: len(metrics(run)) > 5 or not driver.is_alive(), 400)
        assert driver.is_alive(), output_of(run).read_text()
        processes = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.kill()
    assert all(0 < line["logprob_gap"] < 1e-3 for line in metrics(run)[1:])
    assert metrics(run)[5]["kl"] > 1e-3  # The adapter has moved far enough for a stale one to show.
    assert "has version 4 from the trainer's memory" in (run / "logs/run.log").read_text()
    assert len(list(run.glob("logs/vllm/*_log.out"))) == 1
    assert not list(run.glob("live/weights/**/*.safetensors"))
    assert len(processes) >= 3
    wait_for(lambda: not any(map(is_alive, processes)), 20)


def test_a_server_that_dies_at_start_shows_its_log(model, tmp_path, capsys):
    assert launch(GRPO, arguments(model, tmp_path / "run", *VLLM, "rollout.vllm.args.no_such_flag=1")) == 1
    error = capsys.readouterr().err
    assert "vLLM stopped while starting" in error and "--no-such-flag" in error
