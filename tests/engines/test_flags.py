"""What follows from the flags that users give vLLM, and from what else is on its GPU."""

from unittest import mock

import pytest
from pydantic import ValidationError

from rlvr.engines.config import PolicyVllmConfig, ReplicaConfig, VllmConfig
from rlvr.engines.vllm import VllmServers
from rlvr.engines.weights import Weights
from rlvr.errors import RunError
from rlvr.launch import launch
from rlvr.models.hardware import Hardware
from rlvr.rewards.tools import Tools
from tests.launching import GRPO, arguments, train


def spellings(method, folder):
    """Return the same rejection_sample_method in each form that vLLM takes."""
    file = folder / "vllm.yaml"
    file.write_text(f"speculative-config:\n  rejection_sample_method: {method}\n")
    as_json = f'{{"method": "ngram", "rejection_sample_method": "{method}"}}'
    return [
        {"speculative_config": {"method": "ngram", "rejection_sample_method": method}},
        {"--speculative-config": {"rejection-sample-method": method}},
        {"speculative-config": as_json},
        {"-sc": as_json},
        {"speculative_conf": [as_json]},
        {"speculative-config.rejection-sample-method": method},
        {f"speculative_config.rejection_sample_method={method}": True},
        {"config": str(file)},
    ]


@pytest.mark.parametrize("section", [VllmConfig, ReplicaConfig])
def test_speculation_that_changes_the_distribution_is_refused_in_every_spelling(section, tmp_path):
    for method in ("fly", "synthetic"):
        for flags in spellings(method, tmp_path):
            with pytest.raises(ValidationError, match=f"rejection_sample_method={method} accepts tokens"):
                section(args=flags)
    for method in ("standard", "block"):
        for flags in spellings(method, tmp_path):
            assert section(args=flags).args


def test_the_launch_refuses_it(tiny, tmp_path, capsys):
    flag = "rollout.vllm.args.speculative_config.rejection_sample_method=fly"
    assert launch(GRPO, arguments(tiny(), tmp_path, flag)) == 1
    assert "Use standard or block" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "needs_disk"),
    [
        ({"tensor_parallel_size": 2, "max_model_len": 100, "quantization": None}, False),
        ({"speculative_config": {"method": "ngram", "rejection_sample_method": "block"}}, False),
        ({"spec_method": "suffix", "spec_tokens": 4}, False),
        ({"speculative_config": {"method": "mtp"}}, True),
        ({"speculative_config.model": "a/draft"}, True),
        ({"spec_model": "a/draft"}, True),
        ({"quantization": "fp8"}, True),
        ({"load-format": "runai_streamer"}, True),
    ],
)
def test_a_server_that_cannot_start_empty_gets_full_versions(flags, needs_disk):
    assert bool(PolicyVllmConfig(args=flags).why_full_versions(lora=False)) == needs_disk
    assert not PolicyVllmConfig(args=flags).why_full_versions(lora=True)


@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_speculation_and_fp8_become_flags(method, tmp_path):
    servers = VllmServers(tmp_path, Hardware.choose("cpu", "bf16"), None, 64)

    def flags(config):
        return servers.flags(config, Weights(tmp_path, 0), colocated=False)

    drafting = PolicyVllmConfig(speculation=method)
    drafts = flags(drafting)["speculative_config"]
    assert (drafts["method"], drafts["rejection_sample_method"]) == (method, "standard")
    assert not drafting.why_full_versions(lora=False) and "quantization" not in flags(drafting)

    rounded = PolicyVllmConfig(fp8=True)
    assert flags(rounded)["quantization"] == "fp8_per_channel" and rounded.why_full_versions(lora=False)
    assert flags(ReplicaConfig(args={"quantization": None}).server(rounded))["quantization"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rollout.vllm.fp8=true", "precision=bf16", "algorithm.mismatch=none"], "Set algorithm.mismatch"),
        (["rollout.vllm.fp8=true"], "Set precision=bf16"),
        (["rollout.vllm.fp8=true", "rollout.vllm.args.quantization=awq"], "both set the weights' type"),
        (["rollout.vllm.speculation=suffix", "rollout.vllm.args.spec_tokens=2"], "both set the drafts"),
        (["rollout.vllm.speculation=ngram", "rollout.engine=sglang"], "SGLang would not get"),
    ],
)
def test_settings_that_contradict_them_are_refused(tiny, tmp_path, capsys, settings, message):
    assert launch(GRPO, arguments(tiny(), tmp_path, *settings)) == 1
    assert message in capsys.readouterr().err


def test_colocated_servers_leave_a_reward_model_its_share(tiny, tmp_path, monkeypatch, capsys):
    def note(servers, config):
        raise RunError(f"vLLM gets {servers.gpu_share:.2f}")

    monkeypatch.setattr(VllmServers, "colocated", note)
    for share, message in [(0.3, "vLLM gets 0.50"), (0.9, "leaves nothing for vLLM")]:
        monkeypatch.setattr(Tools, "gpu_share", lambda *_, share=share: share)
        assert launch(GRPO, arguments(tiny(), tmp_path / str(share), "rollout.engine=vllm")) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("staleness", "offloads"), [(0, 3), (1, 0)])
def test_a_reward_model_leaves_the_gpu_unless_it_grades_during_updates(
    tiny, tmp_path, monkeypatch, staleness, offloads
):
    offload = mock.AsyncMock()
    monkeypatch.setattr(Tools, "offload_models", offload)
    train(tiny(), tmp_path, "train.steps=2", "eval.limit=0", f"rollout.max_staleness={staleness}")
    assert offload.await_count == offloads  # for each update, and for the export
