"""Conversations for the `sft` template, which teach a small model to call tools, though not always.

RL can only reinforce what the model sometimes does. These show it how to call a tool, and leave it to RL to
find out that this pays.
"""

import random
from collections.abc import Iterator
from typing import Any

from agents import handoff

from rlvr import Task

from .agent import make_agent
from .tasks import questions

Message = dict[str, Any]


def half_hearted(count: int = 300, guesses: float = 0.55) -> Iterator[Task]:
    """Answer as a clerk who makes a number up for a share of the questions, and looks the others up."""
    rng = random.Random(0)
    for task in rng.sample(list(questions()), count):
        if rng.random() < guesses:
            guess = _answer(rng.randrange(10, 100))
            yield _conversation(make_agent(task), [*task.messages, guess])
        else:
            yield from _looked_up(task)


def _looked_up(task: Task) -> Iterator[Task]:
    """Yield the conversations in which a question is answered with the right tool: one for each agent."""
    fact = task.metadata["fact"]
    name = next(iter(task.metadata["guests"]))  # The register has one guest.
    agent: Any = make_agent(task)
    messages = list(task.messages)

    if fact == "bill":
        # A handoff changes the instructions and the tools, so each agent needs a conversation of its own.
        transfer = _tool_call("transfer_to_cashier", {})
        yield _conversation(agent, [*messages, transfer])

        agent = agent.handoffs[0]
        messages.append(transfer | {"weight": 0})  # The cashier sees this message, but does not learn it.
        messages.append(_tool_result('{"assistant": "cashier"}'))

    messages.append(_tool_call(fact, {"name": name}))  # Each tool is named after the fact that it gives.
    messages.append(_tool_result(task.reference))
    messages.append(_answer(task.reference))
    yield _conversation(agent, messages)


def _answer(number: int | str) -> Message:
    """Return the assistant's final answer."""
    return {"role": "assistant", "content": f"It is {number}."}


def _tool_call(tool: str, arguments: dict[str, str]) -> Message:
    """Return the assistant's message that calls a tool."""
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _tool_result(text: str) -> Message:
    """Return the message with a tool's result."""
    return {"role": "tool", "content": text}


def _conversation(agent: Any, messages: list[Message]) -> Task:
    """Add the agent's instructions, tools and handoffs, so that the prompt is the one that RL will use."""
    tools = []
    for tool in agent.tools:
        tools.append(_schema(tool.name, tool.description, tool.params_json_schema))
    for other_agent in agent.handoffs:
        transfer = handoff(other_agent)
        tools.append(_schema(transfer.tool_name, transfer.tool_description, transfer.input_json_schema))

    system = {"role": "system", "content": agent.instructions}
    return Task([system, *messages], metadata={"tools": tools})


def _schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Describe a tool as OpenAI's chat completions take it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
