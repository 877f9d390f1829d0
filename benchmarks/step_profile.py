"""Show where the time of a step goes, on the workloads of `vs_trl`: in sampling, and in the update."""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoTokenizer

from benchmarks.workloads import GROUP_SIZE, MODEL, WORKLOADS, make_prompts
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.engines.base import Request
from rlvr.engines.few_rows import fast_linears
from rlvr.engines.sampling import decode
from rlvr.engines.shared_decoder import SharedDecoder
from rlvr.models.attention_hook import HOOK, set_attention
from rlvr.models.config import ModelConfig
from rlvr.models.fetch import fetch_model
from rlvr.models.hardware import Hardware
from rlvr.models.loading import load_model
from rlvr.training.learner import Learner
from rlvr.training.spec import TrainerSpec
from rlvr.training.update import Updater
from rlvr.types import Sample

KERNELS = {
    "aten::mm": "linear_layers",
    "mkldnn::_linear_pointwise": "linear_layers",
    "aten::bmm": "attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "attention",
}
"""None of these calls another, so their times add up."""


def shares(work: Callable[[], object]) -> dict[str, float]:
    """Do some work twice, and return the seconds of the second time with each kind of kernel's share."""
    work()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start

    # `key_averages` would take minutes over so many events.
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    microseconds = Counter[str]()
    for event in events:
        if event["name"] in KERNELS:
            microseconds[KERNELS[event["name"]]] += event["dur"]
    by_kind = {kind: round(total / 1e6 / seconds, 2) for kind, total in microseconds.items()}
    return {"seconds": round(seconds, 1)} | by_kind


def requests_of(workload: str, tokenizer: Any) -> list[Request]:
    """Return the requests of a workload's step, group by group."""
    requests = []
    stop_ids = frozenset([tokenizer.eos_token_id])
    for text in make_prompts(workload, tokenizer):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        for _ in range(GROUP_SIZE):
            requests.append(Request(prompt, WORKLOADS[workload].new_tokens, 1.0, len(requests), stop_ids))
    return requests


def main() -> None:
    """Print a line of JSON for each phase."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=list(WORKLOADS))
    folder = fetch_model(ModelConfig(name=MODEL)).folder
    requests = requests_of(parser.parse_args().workload, AutoTokenizer.from_pretrained(folder))
    hardware = Hardware.choose("cpu")

    model = load_model(folder, hardware.dtype)
    set_attention(model, HOOK)
    samples: dict[int, Sample] = {}

    @torch.inference_mode()
    def sample() -> None:
        decoder = SharedDecoder(model, [request.prompt for request in requests], requests[0].max_tokens)
        with fast_linears(model):
            for index, ids, logprobs in decode(decoder, requests, lambda _: False):
                advantages = [random.gauss()] * len(ids)
                prompt = requests[index].prompt
                samples[index] = Sample(prompt, ids, logprobs, advantages, index // GROUP_SIZE, index)

    print(json.dumps({"sampling": shares(sample)}), flush=True)

    train = validate(Template.find("templates.rl.rlvr.grpo").compose([])).train
    updater = Updater(Learner(TrainerSpec(folder, train, AlgorithmConfig()), hardware))
    print(json.dumps({"update": shares(lambda: updater.update(list(samples.values()), 1))}))


if __name__ == "__main__":
    main()
