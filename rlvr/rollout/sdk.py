"""Run an OpenAI Agents SDK agent against the gateway, and against nothing else."""

import sys
from typing import Any

import agents
from agents.run_config import CallModelData, ModelInputData, ToolErrorFormatterArgs
from agents.tracing.provider import DefaultTraceProvider

from rlvr.errors import first_line
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, speaker
from rlvr.types import Task

POLICYS_OWN = (agents.ModelBehaviorError, agents.MaxTurnsExceeded)

# By default the SDK sends traces to OpenAI, wherever the model is. A new provider has no exporter.
agents.set_trace_provider(DefaultTraceProvider())
agents.set_tracing_disabled(True)


async def run_sdk_agent(agent: agents.Agent, task: Task, line: EpisodeSession) -> str:
    """Return the agent's final answer. Structured output comes back as the JSON that was sampled."""

    def name_speaker(data: CallModelData[Any]) -> ModelInputData:
        speaker.set(data.agent.name)
        return data.model_data

    def on_tool_error(event: ToolErrorFormatterArgs[Any]) -> None:
        if event.error and not isinstance(event.error, POLICYS_OWN):  # The SDK would swallow it.
            end = EpisodeEnd("failed", f"the tool {event.tool_name} raised {first_line(event.error)}")
            end.__cause__ = event.error
            line.end(end)

    config = agents.RunConfig(
        model_provider=agents.OpenAIProvider(openai_client=line.client, use_responses=False),
        tracing_disabled=True,
        call_model_input_filter=name_speaker,
        tool_error_formatter=on_tool_error,
    )
    messages: Any = task.messages
    result = await agents.Runner.run(agent, messages, run_config=config, max_turns=sys.maxsize)
    is_text = isinstance(result.final_output, str) or not result.last_agent.output_type or not line.calls
    return str(result.final_output) if is_text else line.calls[-1].reply["content"]
