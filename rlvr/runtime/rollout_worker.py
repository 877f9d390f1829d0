"""All that runs and grades episodes: the policy's engine, the gateway, the agent, the reward, the judge."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from rlvr.config.functions import Functions
from rlvr.config.schema import Config
from rlvr.engines.base import Engine
from rlvr.engines.kept_servers import KeptServers
from rlvr.engines.pool import Pool
from rlvr.models.chat import ChatFormat
from rlvr.models.hardware import Hardware
from rlvr.rollout.collector import Collector
from rlvr.rollout.command import no_proxy_variables
from rlvr.rollout.endpoint import Endpoint
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.sampler import Sampler
from rlvr.runtime.factories import ServerJobs, make_children, make_engine, make_judge, make_teacher
from rlvr.runtime.plan import Plan
from rlvr.utils.concurrency import LooseThreads, all_of


class RolloutWorker:
    """Owns the parts that a rollout needs, in training and in `rlvr eval`. Making one starts nothing.

    Args:
        chat: The policy's chat format. Without one, the policy is the endpoint `eval.url`.
        kept: Where the servers are left for the next stage. Without it, they end with this worker.
    """

    def __init__(
        self, plan: Plan, hardware: Hardware, chat: ChatFormat | None, kept: KeptServers | None = None
    ) -> None:
        config = plan.config
        functions = Functions.load(config, plan.template)
        self._config = config
        self._grader = functions.grader
        self._children = make_children(plan)
        jobs = ServerJobs(self._children, kept)

        for reward_model in self._grader.tools.models:
            reward_model.pin(plan.reward_models[reward_model.key])

        self._engine: Engine | None = None
        self.teacher = None
        """The teacher, if it has replicas."""
        if chat:
            stages = plan.all_stages or [config]
            max_length = _longest_sequence(stages, chat.context, config.eval.longest_reply)
            for_reward_models = self._grader.tools.gpu_share(config.compute.ranks_per_node, max_length)
            self._engine = make_engine(plan, hardware, jobs, max_length, for_reward_models)
            self._backend = Sampler(self._engine, chat, functions.parser)
            trained_length = _longest_sequence(stages, chat.context)
            self.teacher = make_teacher(plan, hardware, jobs, trained_length)
        else:
            self._backend = Endpoint(config.model.name, config.eval, config.rollout.max_new_tokens)

        self._judge = make_judge(plan, hardware, jobs)
        self._grader.tools.judge_client.judge = self._judge

        self.engines: list[Engine] = []
        """The policy's engine, and then any judge's and teacher's."""
        if self._engine:
            self.engines.append(self._engine)
        if self._judge:
            self.engines.append(self._judge.engine)
        if self.teacher:
            self.engines.append(self.teacher.pool)

        self.gateway = Gateway(self._backend, config.rollout, config.data.max_image_pixels)
        on_servers = isinstance(self._engine, Pool)
        self.collector = Collector(self.gateway, functions.agent, self._grader, longest_first=on_servers)

    async def start(self, stack: AsyncExitStack) -> None:
        """Start all but the servers that wait for their first weights. `stack` closes everything."""
        # A user's function that hangs in a thread must not keep the run from ending.
        asyncio.get_running_loop().set_default_executor(LooseThreads())
        os.environ.update(no_proxy_variables())  # An agent may make a client of its own.
        stack.push_async_callback(self._children.close)
        stack.push_async_callback(self._backend.close)
        stack.push_async_callback(self._grader.close)
        await self._grader.start()
        await self.gateway.start()
        stack.push_async_callback(self.gateway.close)
        if self.teacher:
            stack.push_async_callback(self.teacher.close)
            await self.teacher.start()

    async def load(self, weights: Path, version: int) -> set[Path]:
        """Wake the servers, the policy's with new weights. Return the folders that are still needed."""
        if self._engine:
            await self._engine.load(weights, version)
        await self.wake_judge()  # Not at the same time: a server that starts measures the GPU's free memory.
        if not self._engine:
            return {weights}
        return {weights} | self._engine.weights_in_use()

    async def wake_judge(self) -> None:
        """Start or wake the judge, if the run serves one."""
        if self._judge:
            await self._judge.wake()

    async def sleep(self) -> None:
        """Have the engines and reward models free what they hold on the trainer's GPUs."""
        await all_of(engine.sleep() for engine in self.engines)
        if not self._config.rollout.max_staleness:  # Otherwise grading goes on during the update.
            await self._grader.tools.offload_models(self._config.compute.ranks_per_node)


def _longest_sequence(stages: Sequence[Config], context: int, eval_reply: int = 0) -> int:
    """Return the most tokens of a prompt and its reply in any stage. An evaluation's reply may be longer."""
    lengths = []
    for stage in stages:
        prompt = stage.rollout.max_prompt_tokens or context
        lengths.append(prompt + max(stage.rollout.max_new_tokens, eval_reply))
    return min(max(lengths), context)
