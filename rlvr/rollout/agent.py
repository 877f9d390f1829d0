"""Run an OpenAI Agents SDK agent against the gateway, and against nothing else."""

from collections.abc import Callable
from typing import Any

import agents
from agents.tracing.provider import DefaultTraceProvider
from openai import AsyncOpenAI

from rlvr.errors import RunError
from rlvr.types import Task

AgentFactory = Callable[[Task], Any]
"""Called for each episode: the SDK slows down quadratically when concurrent runs share one agent."""

# By default the SDK sends traces to OpenAI, wherever the model is. A new provider has no exporter.
agents.set_trace_provider(DefaultTraceProvider())
agents.set_tracing_disabled(True)


async def run_agent(factory: AgentFactory, task: Task, client: AsyncOpenAI) -> str | None:
    """Return the agent's final answer, or None if the policy's own replies kept it from giving one."""
    agent = factory(task)
    if not isinstance(agent, agents.Agent):
        raise RunError(f"agent: the factory returned {type(agent).__name__}. Return an agents.Agent.")
    provider = agents.OpenAIProvider(openai_client=client, use_responses=False)
    config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
    messages: Any = task.messages
    try:
        result = await agents.Runner.run(agent, messages, run_config=config)
    except (agents.ModelBehaviorError, agents.MaxTurnsExceeded):
        return None
    return str(result.final_output)
