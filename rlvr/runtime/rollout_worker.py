"""All that plays and grades episodes: the policy's engine, the gateway, the agent, the reward, the judge."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from rlvr.config.functions import Functions
from rlvr.models.chat import ChatFormat
from rlvr.models.hardware import Hardware
from rlvr.rollout.collector import Collector
from rlvr.rollout.endpoint import Endpoint
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.sampler import Sampler
from rlvr.runtime.factories import make_children, make_engine, make_judge
from rlvr.runtime.plan import Plan
from rlvr.utils.concurrency import LooseThreads, all_of


class RolloutWorker:
    """Making them starts nothing. Without a `chat`, the policy is the endpoint `eval.url`."""

    def __init__(self, plan: Plan, hardware: Hardware, chat: ChatFormat | None) -> None:
        config, functions = plan.config, Functions.load(plan.config, plan.template)
        self._grader, self._children, self._engine = functions.grader, make_children(plan), None
        self._config = config
        for model in self._grader.tools.models:
            model.keep_to(plan.reward_models[model.key])
        if chat:
            longest = chat.max_prompt_tokens + max(chat.max_new_tokens, config.eval.longest_reply)
            longest = min(longest, chat.context)
            for_reward_models = self._grader.tools.gpu_share(config.compute.ranks_per_node, longest)
            self._engine = make_engine(plan, hardware, self._children, longest, for_reward_models)
            self._backend = Sampler(self._engine, chat, functions.parser)
        else:
            self._backend = Endpoint(config.model.name, config.eval, config.rollout.max_new_tokens)
        self._judge = self._grader.tools.judge_client.judge = make_judge(plan, hardware, self._children)
        self.engines = [engine for engine in (self._engine, self._judge and self._judge.engine) if engine]
        self.gateway = Gateway(self._backend, config.rollout)
        self.collector = Collector(self.gateway, functions.agent, self._grader)

    async def start(self, stack: AsyncExitStack) -> None:
        """Start all but the servers, which start with their first weights. `stack` closes everything."""
        asyncio.get_running_loop().set_default_executor(LooseThreads())
        stack.push_async_callback(self._children.close)
        stack.push_async_callback(self._backend.close)
        stack.push_async_callback(self._grader.close)
        await self._grader.start()
        await self.gateway.start()
        stack.push_async_callback(self.gateway.close)

    async def load(self, weights: Path, version: int) -> set[Path]:
        """Have the servers wake, the policy's with new weights. Return the weights that are still needed."""
        if self._engine:
            await self._engine.load(weights, version)
        await self.wake_judge()  # Not at the same time: a server that starts measures the GPU's free memory.
        return {weights} | (self._engine.weights_in_use() if self._engine else set())

    async def wake_judge(self) -> None:
        """Start or wake the judge, if the run serves one."""
        if self._judge:
            await self._judge.wake()

    async def sleep(self) -> None:
        """Have the engines and reward models free what they hold on the trainer's GPUs."""
        await all_of(engine.sleep() for engine in self.engines)
        if not self._config.rollout.max_staleness:  # Otherwise grading goes on during the update.
            await self._grader.tools.offload_models(self._config.compute.ranks_per_node)
