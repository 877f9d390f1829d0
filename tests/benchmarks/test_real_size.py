"""`benchmarks.real_size` reaches into the library, so it runs here in a small form."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.real_size import SHAPES, measure
from tests.launching import forkserver


def test_the_benchmark_measures_a_launch_of_several_turns(tiny, tmp_path):
    shape = replace(SHAPES["deepswe"], prompt_tokens=5, reply_tokens=(100, 110), turns=3, tool_tokens=5)
    # It stops its launch with a signal.
    with ProcessPoolExecutor(1, forkserver()) as process:
        figures = process.submit(measure, shape, 2, tiny(), tmp_path / "run").result()
    assert 100 <= figures["sampled_tokens"] / (2 * 8 * 3) <= 110
    assert 0 < figures["update_seconds"] < figures["added_seconds"]
    assert list(figures["gateway_ms"]) == ["turn_2", "turn_3"] and min(figures["gateway_ms"].values()) > 0
    assert figures["bytes_written"] > figures["sampled_tokens"] and figures["rank_gib"] > 0
