"""Import and check the functions that a config names, so that a mistake in one is found before the queue."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlvr.algorithms.advantages import Advantages
from rlvr.config.schema import Config
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.rewards.grader import Grader
from rlvr.rollout.command import Command
from rlvr.rollout.signatures import takes_client, wants_is_eval
from rlvr.types import Episode, Task
from rlvr.utils.settings import Target, bound, checked_arguments, load_target


@dataclass(frozen=True)
class Functions:
    """The functions that roll out and grade a run's episodes. Loading them starts nothing."""

    agent: Callable[..., Any] | None
    """None if the task's prompt is simply sent once."""
    grader: Grader
    """Applies the config's `reward`."""
    parser: Callable[..., Any] | None
    """The config's `model.reply_parser`, if it has one."""

    @classmethod
    def load(cls, config: Config, template: Template) -> "Functions":
        """Import the functions. Each stage's estimator and loss are checked too, though not kept."""
        package = template.package
        graded = config
        if not config.reward and not config.supervised:
            # Only the estimator `zero` allows that. Episodes without a score would be left out of batches.
            graded = config.model_copy(update={"reward": {"_target_": f"{__name__}.no_reward"}})
        grader = Grader(graded, package, config.eval.best_by)

        for stage in config.by_stage:
            make_advantages(stage, template)
            loss = stage.algorithm.loss
            if "." in loss["_target_"]:  # An import path, and not the name of a built-in loss.
                load_target("algorithm.loss", loss, package, "logprobs", "old", "advantages")

        agent = None
        if config.agent:
            agent = _load_agent(config.agent, package, grader)

        parser = None
        if config.model.reply_parser:
            parser = load_target("model.reply_parser", config.model.reply_parser, package, "text", "tools")
        return cls(agent, grader, parser)


async def no_reward(task: Task, episode: Episode) -> float:
    """Grade the episodes of a run that has no `reward`."""
    return 0.0


def make_advantages(config: Config, template: Template) -> Advantages:
    """Make the config's advantage estimator, which turns a step's graded groups into samples."""
    return Advantages(config.algorithm, template.package, config.rollout.max_new_tokens, config.train.agents)


def _load_agent(target: Target, template: str, grader: Grader) -> Callable[..., Any]:
    """Import what `agent` names. It is given the run's sandbox if it has a parameter of that name."""
    arguments = dict(target)
    path = arguments.pop("_target_")
    if path == "command":
        return Command(**checked_arguments("agent", path, Command, arguments))

    wants_sandbox = "sandbox" in inspect.signature(bound("agent", path, template, {})).parameters
    if wants_sandbox:
        grader.needs_sandbox = True  # The grader starts the sandbox, whether or not the reward uses it.
        arguments["sandbox"] = grader.tools.sandbox
    agent = bound("agent", path, template, arguments)

    parameters = ["client", "task"] if takes_client(agent) else ["task"]
    for_each_episode = {"is_eval": False} if wants_is_eval(agent) else {}
    load_target("agent", target | arguments | for_each_episode, template, *parameters)  # It checks the call.

    if wants_sandbox and "client" in parameters and not inspect.iscoroutinefunction(agent):
        raise RunError(f"agent: {path} takes the sandbox, whose methods are async. Make it an `async def`.")
    return agent
