"""Roll agents out against a policy that says what a test tells it to."""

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
from tests.algorithms.estimating import estimated_samples
from tests.tiny import EOS, make_model, make_policy, make_tokenizer, own_logprobs

ODD = "\N{REPLACEMENT CHARACTER}"
"""In a script, a byte that is no character: its text would be tokenized as three other ids."""
ODD_ID = 4 + sorted(pre_tokenizers.ByteLevel.alphabet()).index("\xff")
CONSTANT_REWARD = {"_target_": "tests.launch.test_launch.constant", "value": 1.0}


def call(name, arguments="{}"):
    """Return a tool call that is spaced otherwise than the template's, so that retokenizing would show."""
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


class ScriptedEngine(Engine):
    """Gives scripted replies, with a real model's log-probabilities.

    The script is a list of replies, or a function from the prompt's text to a reply.
    """

    def __init__(self, script):
        self.script = script
        self.tokenizer = make_tokenizer()
        self.model = make_model()
        self.delay = 0
        self.sampled = []
        """The prompt's ids and the sampled ids of each request."""
        self._unsaid = []
        """What a request's `max_tokens` has left over of the current reply."""

    async def load(self, weights, version): ...

    async def close(self): ...

    async def _sample(self, request):
        await asyncio.sleep(self.delay)
        if callable(self.script):
            self._unsaid = self._encode(self.script(self.tokenizer.decode(request.prompt_ids)))
        elif not self._unsaid:
            self._unsaid = self._encode(self.script.pop(0))

        ids = self._unsaid[: request.max_tokens]
        self._unsaid = self._unsaid[request.max_tokens :]
        self.sampled.append((request.prompt_ids, ids))
        return Completion(ids, self._logprobs(request.prompt_ids, ids), [0] * len(ids))

    def _logprobs(self, prompt_ids, ids):
        with torch.no_grad():
            return own_logprobs(self.model, prompt_ids, ids).tolist()

    def _encode(self, text):
        ids = []
        for index, part in enumerate(text.split(ODD)):
            if index > 0:
                ids.append(ODD_ID)
            ids += self.tokenizer.encode(part, add_special_tokens=False)
        return [*ids, EOS]


def chat_of(folder, template="tools", **limits):
    config = RolloutConfig(**{"max_new_tokens": 200} | limits)
    return ChatFormat(ModelFiles("tiny", Path(folder), None, template), config), config


def roll_out(
    folder,
    agent,
    script,
    *,
    template="tools",
    tasks=("Hi",),
    reward=None,
    parser=None,
    chat=None,
    sampling=None,
    **limits,
):
    """Return a group of one episode for each task, and the engine. `script` may be an engine too."""
    default_chat, config = chat_of(folder, template, **limits)
    engine = script if isinstance(script, Engine) else ScriptedEngine(script)
    grader = Grader(RewardConfig(reward=reward or CONSTANT_REWARD))
    tasks_by_draw = {draw: task if isinstance(task, Task) else Task(task) for draw, task in enumerate(tasks)}

    async def main():
        asyncio.get_running_loop().set_default_executor(LooseThreads())
        gateway = Gateway(Sampler(engine, chat or default_chat, parser), config)
        await gateway.start()
        try:
            collector = Collector(gateway, agent, grader)
            return await collector.collect(tasks_by_draw, 1, sampling or Sampling(1.0), 0, lambda *_: None)
        finally:
            await gateway.close()
            await grader.close()

    return asyncio.run(main()), engine


def samples_from(groups, agents=None):
    advantages = Advantages(AlgorithmConfig(estimator="positive"), agents=agents)
    return estimated_samples(advantages, advantages.choose(groups, len(groups)))


def assert_exact(folder, groups, engine):
    """The ids trained are those sampled, each once and in its context, and their probabilities agree."""
    samples = samples_from(groups)
    assert [(sample.prompt_ids, sample.sampled_ids) for sample in samples] == engine.sampled
    for sample, trained in zip(samples, Updater(make_policy(folder)).scores(samples), strict=True):
        assert trained.tolist() == pytest.approx(sample.logprobs, abs=1e-4)


def extends(later, earlier):
    """Tell whether a call's prompt starts with all the ids of an earlier call."""
    sequence = earlier.prompt_ids + earlier.sampled_ids
    return later.prompt_ids[: len(sequence)] == sequence
