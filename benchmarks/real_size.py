"""What our code adds to a step at the sizes of our recipes, with an engine and a model that take no time.

It drives the real launch: agents, the gateway, rewards, advantages, a rank's process, packing, the loss,
records, tracking and the report. One rank does the work that a real run shares among eight or more.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import AutoTokenizer

from benchmarks.instant import InstantEngine, InstantRank, peak_gib, restart_peak
from benchmarks.workloads import random_model
from rlvr.data.stream import TaskStream
from rlvr.launch import launch
from rlvr.rollout.collector import Collector
from rlvr.rollout.gateway import Gateway
from rlvr.runs.directory import RunDirectory
from rlvr.tracking.reading import read_metrics
from rlvr.tracking.records import Records
from rlvr.tracking.report.page import build_page

STEPS = 2
"""The first only warms up, and the gap after the second is measured."""
WARM_UP_PROMPTS = 2


@dataclass(frozen=True)
class Shape:
    """One step of a recipe."""

    prompts: int
    group_size: int
    prompt_tokens: int
    reply_tokens: tuple[int, int]
    """The lengths are uniform between these."""
    settings: tuple[str, ...]
    turns: int = 1
    tool_tokens: int = 0


SHAPES = {
    "deepscaler": Shape(
        prompts=128,
        group_size=8,
        prompt_tokens=150,
        reply_tokens=(8192, 8192),
        settings=("algorithm.kl_coef=0.001", "train.mini_batches=2", "train.micro_batch_tokens=32768"),
    ),
    "dapo": Shape(
        prompts=512,
        group_size=16,
        prompt_tokens=150,
        reply_tokens=(64, 20480),
        settings=(
            "algorithm=dapo",
            "algorithm.overlong_tokens=4096",
            "train.mini_batches=16",
            "train.micro_batch_tokens=32768",
        ),
    ),
    "deepswe": Shape(
        prompts=64,
        group_size=8,
        prompt_tokens=2000,
        reply_tokens=(250, 450),
        settings=(
            "algorithm=rloo",
            "algorithm.aggregation=constant",
            "algorithm.mask_truncated=true",
            "train.micro_batch_tokens=40960",
        ),
        turns=50,
        tool_tokens=300,
    ),
}


class CpuTimed:
    """Awaits a coroutine, and adds up the CPU time of its own steps, leaving out what runs between them."""

    def __init__(self, work: Coroutine[Any, Any, Any]) -> None:
        self._work = work
        self.seconds = 0.0

    def __await__(self) -> Generator[Any, None, Any]:
        resume: Callable[[Any], Any] = self._work.send
        value: Any = None
        while True:
            start = time.thread_time()
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self.seconds += time.thread_time() - start
            try:
                value = yield awaited
                resume = self._work.send
            except BaseException as error:
                value = error
                resume = self._work.throw


class Probe:
    """Watches a launch from inside its driver, and stops it at the first call after the measured steps."""

    def __init__(self, shape: Shape, model: Path, run: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(model)
        self.engine = InstantEngine(tokenizer, shape.reply_tokens, shape.turns > 1, self._first_call)
        self.added_seconds: list[float] = []
        self.call_seconds = defaultdict[int, dict[int, float]](lambda: defaultdict(float))
        """The gateway's CPU time, by turn and then by episode."""
        self.gib_at_start = 0.0
        self.records_seconds = 0.0
        self.bytes_written = 0
        self._episodes = run / "episodes" / "train.jsonl.gz"
        self.last_grading_seconds = 0.0
        """From the last reply of the measured step to its last reward."""
        self._last_episode_end = 0.0
        self._last_reply_end = 0.0

    def _first_call(self, version: int) -> None:
        """End a gap between two rollouts."""
        if version == 0:
            return
        if version == 1:
            self.gib_at_start = restart_peak()
            self.call_seconds.clear()
        self.added_seconds.append(time.time() - self._last_episode_end)
        self.last_grading_seconds = self._last_episode_end - self._last_reply_end
        if version == STEPS:
            signal.raise_signal(signal.SIGTERM)

    def launch(self, overrides: list[str]) -> None:
        """Launch the grpo template."""
        group, serve, answer = Collector.group, Gateway._serve, Gateway._answer
        take, add_groups = TaskStream.take, Records.add_groups

        def take_few_at_first(stream: TaskStream, number: int) -> Any:
            return take(stream, number if self.engine.version else WARM_UP_PROMPTS)

        def timed_add_groups(records: Records, *arguments: Any) -> None:
            size = self._episodes.stat().st_size
            start = time.thread_time()
            add_groups(records, *arguments)
            self.records_seconds = time.thread_time() - start
            self.bytes_written = self._episodes.stat().st_size - size

        async def noted_group(*arguments: Any) -> Any:
            result = await group(*arguments)
            for episode in result.episodes:  # An episode ends when it has its reward.
                self._last_episode_end = max(self._last_episode_end, episode.end)
                self._last_reply_end = max(self._last_reply_end, episode.calls[-1].end)
            return result

        async def timed(line: Any, work: Coroutine[Any, Any, Any]) -> Any:
            turn = len(line.calls) + 1
            timer = CpuTimed(work)
            result = await timer
            self.call_seconds[turn][line.seed] += timer.seconds
            return result

        async def timed_serve(gateway: Gateway, api: Any, http: Any) -> Any:
            return await timed(gateway._sessions[http.path_params["token"]], serve(gateway, api, http))

        async def timed_answer(gateway: Gateway, line: Any, request: Any) -> Any:
            return await timed(line, answer(gateway, line, request))  # It runs as a task of its own.

        with (
            mock.patch("rlvr.runtime.rollout_worker.make_engine", lambda *_, **__: self.engine),
            mock.patch("rlvr.training.rank_trainer.RankJob", InstantRank),
            mock.patch.object(TaskStream, "take", take_few_at_first),
            mock.patch.object(Records, "add_groups", timed_add_groups),
            mock.patch.object(Collector, "group", noted_group),
            mock.patch.multiple(Gateway, _serve=timed_serve, _answer=timed_answer),
        ):
            launch("templates.rl.rlvr.grpo", overrides)
        if len(self.added_seconds) < STEPS:
            raise SystemExit("The launch failed; its output is above.")

    def call_milliseconds(self, turn: int) -> float:
        """Return the median cost of a call at one turn."""
        return round(1000 * statistics.median(self.call_seconds[turn].values()), 3)

    def mean_call_milliseconds(self) -> float:
        """Return the mean over all calls. It includes those that render the whole conversation as a check."""
        calls = (seconds for turn in self.call_seconds.values() for seconds in turn.values())
        return round(1000 * statistics.fmean(calls), 3)


def overrides_for(shape: Shape, prompts: int, model: Path, run: Path) -> list[str]:
    """Return the command line of a shape with so many prompts."""
    source = f"_target_:benchmarks.instant.tasks,count:{prompts * (STEPS + 1)},tokens:{shape.prompt_tokens}"
    overrides = [
        f"model.name={model}",
        f"run.dir={run}",
        f"data.train={{{source}}}",
        "data.holdout=0",
        f"rollout.prompts_per_step={prompts}",
        f"rollout.group_size={shape.group_size}",
        f"rollout.max_new_tokens={shape.reply_tokens[1]}",
        "rollout.max_prompt_tokens=null",
        f"train.steps={STEPS + 1}",
        "compute.wrappers.trainer=venv",  # The trainer is then a process of its own, as on a cluster.
        "device=cpu",
        *shape.settings,
    ]
    if find_spec("tensorboard"):
        overrides.append("tracking.trackers=[tensorboard]")
    if shape.turns == 1:
        return [*overrides, "reward=math"]  # with the template's Agents SDK agent
    agent = f"_target_:benchmarks.instant.Shell,turns:{shape.turns},tokens:{shape.tool_tokens}"
    if "tools" not in AutoTokenizer.from_pretrained(model).get_chat_template():
        overrides.append("model.chat_template=tools")
    return [*overrides, f"agent={{{agent}}}", "reward=turns", f"rollout.max_turns={shape.turns}"]


def measure(shape: Shape, prompts: int, model: Path, run: Path) -> dict[str, Any]:
    """Launch one shape in this process, and return its figures."""
    probe = Probe(shape, model, run)
    probe.launch(overrides_for(shape, prompts, model, run))
    driver_gib = peak_gib()
    directory = RunDirectory(run)
    step = read_metrics(directory)[STEPS - 1]
    assert step["episodes"] == prompts * shape.group_size and step["turns"] == shape.turns, step
    assert step["trained_groups"] == prompts and not step["unscored_episodes"], step
    start = time.perf_counter()
    build_page([directory])
    return {
        "prompts": prompts,
        "sampled_tokens": step["sampled_tokens"],
        "added_seconds": round(probe.added_seconds[-1], 3),
        "last_grading_seconds": round(probe.last_grading_seconds, 3),
        "update_seconds": round(step["update_seconds"], 3),
        "rollout_seconds": round(step["rollout_seconds"], 3),
        "gateway_ms": {
            f"turn_{turn}": probe.call_milliseconds(turn)
            for turn in sorted({min(2, shape.turns), shape.turns})
        },
        "gateway_mean_ms": probe.mean_call_milliseconds(),
        "driver_gib": round(driver_gib, 3),
        "driver_gib_at_start": round(probe.gib_at_start, 3),
        "rank_gib": round(step["rank_gib"], 3),
        "rank_gib_at_start": round(step["rank_gib_at_start"], 3),
        "bytes_written": probe.bytes_written,
        "records_seconds": round(probe.records_seconds, 3),
        "report_seconds": round(time.perf_counter() - start, 3),
    }


def measure_apart(name: str, prompts: int, model: Path) -> dict[str, Any]:
    """Measure in a new process, whose peak of memory is then this launch's alone."""
    command = [sys.executable, "-m", "benchmarks.real_size", "--shape", name, "--model", str(model)]
    result = subprocess.run([*command, "--prompts", str(prompts)], stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def with_growth(name: str, model: Path) -> dict[str, Any]:
    """Measure a shape at its size and at a tenth of its prompts."""
    shape = SHAPES[name]
    tenth = measure_apart(name, round(shape.prompts / 10), model)
    full = measure_apart(name, shape.prompts, model)

    def added_gib(figures: dict[str, Any], process: str) -> float:
        return figures[f"{process}_gib"] - figures[f"{process}_gib_at_start"]

    return full | {
        "size_ratio": round(full["prompts"] / tenth["prompts"], 2),
        "growth": round(full["added_seconds"] / tenth["added_seconds"], 2),
        "memory_growth": round(max(added_gib(full, p) / added_gib(tenth, p) for p in ("driver", "rank")), 2),
        "tenth": tenth,
    }


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    parser.add_argument("--shape", choices=list(SHAPES), action="append", help="default: all")
    parser.add_argument("--prompts", type=int, help="measure one shape at this size only, in this process")
    parser.add_argument("--model", type=Path, help="a tiny model; default: one with SmolLM2's tokenizer")
    options = parser.parse_args()
    names = options.shape or list(SHAPES)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["LANGFUSE_TRACING_ENABLED"] = "false"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's time is then that of the calling thread.

    with tempfile.TemporaryDirectory() as folder:
        model = options.model or random_model(Path(folder, "model"), max_position_embeddings=2**16)
        if options.prompts:
            print(json.dumps(measure(SHAPES[names[0]], options.prompts, model, Path(folder, "run"))))
            return
        results = {name: with_growth(name, model) for name in names}
    print(json.dumps(results, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
