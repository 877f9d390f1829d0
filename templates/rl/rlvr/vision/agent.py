"""The policy. It is given the task's messages, with their pictures."""

from agents import Agent

from rlvr import Task


def make_agent(task: Task, instructions: str | None = None) -> Agent:
    """Build the agent for one episode. Leave its model unset: the run supplies the one in training."""
    return Agent(name="viewer", instructions=instructions)
