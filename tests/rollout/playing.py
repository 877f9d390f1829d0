"""Play agents against a policy that says what a test tells it to."""

import asyncio
from pathlib import Path

import pytest
import torch
from tokenizers import pre_tokenizers

from rlvr import Task
from rlvr.algorithms.advantages import Advantages
from rlvr.algorithms.config import AlgorithmConfig
from rlvr.engines.base import Completion, Engine
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.rollout.collector import Collector
from rlvr.rollout.config import RolloutConfig
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.sampler import Sampler
from rlvr.rollout.session import Sampling
from rlvr.training.update import Updater
from rlvr.utils.concurrency import LooseThreads
from tests.tiny import EOS, make_model, make_policy, make_tokenizer, own_logprobs

ODD = "\N{REPLACEMENT CHARACTER}"
"""In a script, a byte that is no character: its text would be tokenized as three other ids."""
ODD_ID = 4 + sorted(pre_tokenizers.ByteLevel.alphabet()).index("\xff")


def call(name, arguments="{}"):
    return (
        f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'  # not as the template spaces it
    )


class Actor(Engine):
    """Says its lines in order, or what a function makes of the prompt, with a real model's probabilities."""

    def __init__(self, script):
        self.script, self.tokenizer, self.model = script, make_tokenizer(), make_model()
        self.sampled, self.rest, self.delay = [], [], 0

    async def load(self, weights, version): ...

    async def close(self): ...

    async def _sample(self, request):
        await asyncio.sleep(self.delay)
        if not self.rest or callable(self.script):
            prompt = self.tokenizer.decode(request.prompt_ids)
            text = self.script(prompt) if callable(self.script) else self.script.pop(0)
            parts = [self.tokenizer.encode(part, add_special_tokens=False) for part in text.split(ODD)]
            self.rest = [*[token for part in parts for token in [*part, ODD_ID]][:-1], EOS]
        ids, self.rest = self.rest[: request.max_tokens], self.rest[request.max_tokens :]
        self.sampled.append((request.prompt_ids, ids))
        with torch.no_grad():
            return Completion(ids, own_logprobs(self.model, request.prompt_ids, ids).tolist(), [0] * len(ids))


def chat_of(folder, template="tools", **limits):
    config = RolloutConfig(**{"max_new_tokens": 200} | limits)
    return ChatFormat(ModelFiles("tiny", Path(folder), None, template), config), config


def play(
    folder, agent, script, *, template="tools", tasks=("Hi",), reward=None, parser=None, chat=None, **limits
):
    """Return a group of one episode for each task, and the engine."""
    own, config = chat_of(folder, template, **limits)
    engine = script if isinstance(script, Engine) else Actor(script)
    grader = Grader(
        RewardConfig(reward=reward or {"_target_": "tests.launch.test_launch.constant", "value": 1.0})
    )

    async def main():
        asyncio.get_running_loop().set_default_executor(LooseThreads())
        await (gateway := Gateway(Sampler(engine, chat or own, parser), config)).start()
        try:
            numbered = dict(enumerate(map(Task, tasks)))
            return await Collector(gateway, agent, grader).collect(
                numbered, 1, Sampling(1.0), 0, lambda *_: None
            )
        finally:
            await gateway.close()
            await grader.close()

    return asyncio.run(main()), engine


def samples_from(groups, agents=None):
    advantages = Advantages(AlgorithmConfig(estimator="positive"), agents=agents)
    return advantages.assign(advantages.choose(groups, len(groups)))


def assert_exact(folder, groups, engine):
    """The ids trained are those sampled, each once and in its context, and their probabilities agree."""
    samples = samples_from(groups)
    assert [(sample.prompt_ids, sample.sampled_ids) for sample in samples] == engine.sampled
    for sample, trained in zip(samples, Updater(make_policy(folder)).scores(samples), strict=True):
        assert trained.tolist() == pytest.approx(sample.logprobs, abs=1e-4)


def extends(later, earlier):
    path = earlier.prompt_ids + earlier.sampled_ids
    return later.prompt_ids[: len(path)] == path
