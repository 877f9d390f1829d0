"""Run an OpenAI Agents SDK agent against the gateway, and against nothing else."""

import sys
from typing import Any

import agents
from agents.models.chatcmpl_converter import Converter
from agents.run_config import CallModelData, ModelInputData, ToolErrorFormatterArgs
from agents.tracing.provider import DefaultTraceProvider

from rlvr.content import is_image_object
from rlvr.errors import first_line
from rlvr.images import Image
from rlvr.rollout.session import EpisodeEnd, EpisodeSession, calling_agent
from rlvr.types import Task

POLICY_MISTAKES = (agents.ModelBehaviorError, agents.MaxTurnsExceeded)
"""The SDK's errors that the policy's replies cause. An episode that ends in one is still graded."""

# By default the SDK sends traces to OpenAI, wherever the model is. A new provider has no exporter.
agents.set_trace_provider(DefaultTraceProvider())
agents.set_tracing_disabled(True)

_items_to_messages = Converter.items_to_messages
_tool_call_output_item = agents.ItemHelpers.tool_call_output_item


def _keeping_tool_images(*arguments: Any, **options: Any) -> Any:
    """Keep the images of tools' results. The SDK drops them, since OpenAI's chat completions take none."""
    if "/episodes/" in (options.get("base_url") or ""):
        options["preserve_tool_output_all_content"] = True
    return _items_to_messages(*arguments, **options)


def _taking_image_objects(tool_call: Any, output: Any, **options: Any) -> Any:
    """Let a tool return an image, or `[image, "text"]`. The SDK would show the policy its `repr`."""
    pieces = output if isinstance(output, list | tuple) else [output]
    if any(map(is_image_object, pieces)):
        output = [
            agents.ToolOutputImage(image_url=Image.of(piece).data_url())
            if is_image_object(piece)
            else agents.ToolOutputText(text=str(piece))
            for piece in pieces
        ]
    return _tool_call_output_item(tool_call, output, **options)


# The SDK has no setting for either.
Converter.items_to_messages = staticmethod(_keeping_tool_images)  # pyright: ignore[reportAttributeAccessIssue]
agents.ItemHelpers.tool_call_output_item = staticmethod(_taking_image_objects)  # pyright: ignore[reportAttributeAccessIssue]


async def run_sdk_agent(agent: agents.Agent, task: Task, session: EpisodeSession) -> str:
    """Run an SDK agent, and return its final answer. Structured output comes back as the sampled JSON."""

    def note_calling_agent(data: CallModelData[Any]) -> ModelInputData:
        calling_agent.set(data.agent.name)
        return data.model_data

    def on_tool_error(event: ToolErrorFormatterArgs[Any]) -> None:
        # The SDK would show the error to the policy and go on, so a broken tool would shape the reward.
        if event.error and not isinstance(event.error, POLICY_MISTAKES):
            end = EpisodeEnd("failed", f"the tool {event.tool_name} raised {first_line(event.error)}")
            end.__cause__ = event.error
            session.end(end)

    config = agents.RunConfig(
        model_provider=agents.OpenAIProvider(openai_client=session.client, use_responses=False),
        tracing_disabled=True,
        call_model_input_filter=note_calling_agent,
        tool_error_formatter=on_tool_error,
    )
    messages: Any = task.messages
    # The gateway enforces `rollout.max_turns`, over all of an episode's agents.
    result = await agents.Runner.run(agent, messages, run_config=config, max_turns=sys.maxsize)

    is_structured = not isinstance(result.final_output, str) and result.last_agent.output_type
    if is_structured and session.calls:
        return session.calls[-1].reply["content"]
    return str(result.final_output)
