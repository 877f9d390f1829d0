"""The estimate of the update, against the real update on fake tensors and against real models' sizes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.fake_update import QWEN3_8B, QWEN3_30B_A3B, Case, measure
from rlvr.engines.servers import GPU_SHARE
from rlvr.launch.estimate import count_parameters, micro_batch, servers
from rlvr.models.shape import KNOWN_FAMILIES, Shape
from rlvr.training import scorer
from rlvr.training.zero3 import engine
from tests.launch.estimate.models import CONFIGS

GIB = 2**30
SHALLOW = QWEN3_8B | {"num_hidden_layers": 3}  # Fake tensors cost time for each layer, and none for width.
LORA = {"lora": {"rank": 16}}
CASES = {
    "one rank": Case(SHALLOW, 8192),
    "eight ranks": Case(SHALLOW, 8192, 8),
    "eight ranks, long": Case(SHALLOW, 32768, 8),
    "LoRA": Case(SHALLOW, 8192, train=LORA),
    "LoRA on eight ranks": Case(SHALLOW, 8192, 8, train=LORA),
    "a reference, no checkpointing": Case(
        SHALLOW, 8192, train={"gradient_checkpointing": False}, algorithm={"kl_coef": 0.1}
    ),
    "a critic and a reference": Case(SHALLOW, 4096, 2, algorithm={"estimator": "gae", "kl_coef": 0.1}),
}


def test_the_estimate_is_close_to_the_real_update_on_fake_tensors():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peaks = dict(zip(CASES, process.map(measure, CASES.values()), strict=True))
    ratios = {name: case.estimate() / peaks[name] for name, case in CASES.items()}
    assert all(0.97 <= ratio <= 1.08 for ratio in ratios.values()), ratios


@pytest.mark.parametrize(("ranks", "tokens", "peak"), [(1, 8192, 143.3), (8, 8192, 25.0), (8, 32768, 37.6)])
def test_the_estimate_at_full_depth_is_what_the_benchmark_measured(ranks, tokens, peak):
    """The peaks are those of `python -m benchmarks.fake_update`, which takes minutes."""
    assert Case(QWEN3_8B, tokens, ranks).estimate() / GIB == pytest.approx(peak, rel=0.02)


@pytest.mark.parametrize(
    ("model", "tokens", "train", "peak"),
    [
        (QWEN3_8B, 65536, {"parallel": {"context": 4}}, 12.95),
        (QWEN3_8B, 32768, {"parallel": {"tensor": 4}}, 9.99),
        (QWEN3_8B, 8192, {"backend": "deepspeed"}, 12.17),
        (QWEN3_30B_A3B, 32768, {}, 20.60),
        (QWEN3_30B_A3B, 32768, {"parallel": {"expert": 8}}, 16.67),
    ],
)
def test_the_estimate_of_a_layout_is_what_the_benchmark_measured(model, tokens, train, peak):
    """The peaks are those of `python -m benchmarks.fake_update --layers 3 --ranks 8`."""
    estimate = Case(model | {"num_hidden_layers": 3}, tokens, 8, train=train).estimate() / GIB
    assert 0.97 <= estimate / peak <= 1.09


def test_the_estimate_has_the_constants_of_the_modules_that_it_cannot_import():
    assert scorer.LOGITS_PER_CHUNK["cuda"] == micro_batch.LOGITS_PER_CHUNK
    assert scorer.KEPT_CHUNKS == micro_batch.KEPT_CHUNKS
    assert engine.BUCKET_ELEMENTS == micro_batch.BUCKET_ELEMENTS
    assert servers.GPU_SHARE == GPU_SHARE


@pytest.mark.parametrize("family", sorted(KNOWN_FAMILIES))
def test_a_known_familys_parameters_are_counted(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert count_parameters(config.to_dict()) == pytest.approx(model.num_parameters(), rel=0.02)


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "mistral"}, 12),
        ({"model_type": "gemma2"}, 6),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 6}, 10),
        ({"model_type": "qwen2", "use_sliding_window": False}, 0),
    ],
)
def test_a_config_without_layer_types_still_has_its_sliding_windows(settings, windows):
    """Otherwise a server would be refused for a cache that it never makes."""
    config = CONFIGS["Qwen/Qwen3-8B"] | {"num_hidden_layers": 12, "sliding_window": 1024} | settings
    per_token = 2 * 2 * 8 * 128  # bf16, keys and values, heads, their width
    expected = per_token * (windows * 1024 + (12 - windows) * 32768)
    assert servers.cache_bytes(Shape.of(config), 32768, 2) == expected
