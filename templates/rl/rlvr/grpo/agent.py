"""The policy, as an agent of the OpenAI Agents SDK. Without tools, an episode is a single reply."""

from agents import Agent

from rlvr import Task


def make_agent(task: Task, instructions: str | None = None) -> Agent:
    """Build the agent for one episode. Leave its model unset: the run supplies the one in training.

    Each argument after `task` is a key under `agent` in config.yaml. `instructions` is the system prompt.
    """
    return Agent(name="solver", instructions=instructions)
