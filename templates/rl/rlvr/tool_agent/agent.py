"""A hotel's front desk, which looks guests up, and hands questions about money to the cashier."""

from agents import Agent, function_tool

from rlvr import Task


def make_agent(task: Task) -> Agent:
    """Build the agents for one episode. Leave their models unset: the run supplies the one in training."""
    guests = task.metadata["guests"]  # The tools can read this, and the model cannot.

    def look_up(name: str, fact: str) -> str:
        # The policy's mistakes get an answer. A tool that raises ends its episode without a reward.
        if name not in guests:
            return "no such guest"
        return str(guests[name][fact])

    # A tool's name, parameters and docstring go into the model's prompt.
    @function_tool
    def room(name: str) -> str:
        """A guest's room."""
        return look_up(name, "room")

    @function_tool
    def nights(name: str) -> str:
        """A guest's nights."""
        return look_up(name, "nights")

    @function_tool
    def bill(name: str) -> str:
        """A guest's bill."""
        return look_up(name, "bill")

    cashier = Agent(name="cashier", instructions="You are the cashier.", tools=[bill])
    return Agent(
        name="desk",
        instructions="You are the front desk.",
        tools=[room, nights],
        handoffs=[cashier],  # The desk sees this as one more tool, `transfer_to_cashier`.
    )
