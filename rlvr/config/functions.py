"""Import and check the functions that a config names."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlvr.algorithms.advantages import Advantages
from rlvr.config.schema import Config
from rlvr.config.template import Template
from rlvr.rewards.grader import Grader
from rlvr.utils.settings import Target, bound, load_target


@dataclass(frozen=True)
class Functions:
    """What plays and grades. Loading them starts nothing."""

    agent: Callable[..., Any] | None
    grader: Grader
    parser: Callable[..., Any] | None

    @classmethod
    def load(cls, config: Config, template: Template) -> "Functions":
        """Import them, and check each stage's estimator and loss too."""
        package, parser = template.package, config.model.reply_parser
        grader = Grader(config, package, config.eval.best_by)
        for stage in config.by_stage:
            make_advantages(stage, template)
            if "." in (loss := stage.algorithm.loss)["_target_"]:
                load_target("algorithm.loss", loss, package, "logprobs", "old", "advantages")
        return cls(
            _agent(config.agent, package, grader) if config.agent else None,
            grader,
            load_target("model.reply_parser", parser, package, "text", "tools") if parser else None,
        )


def make_advantages(config: Config, template: Template) -> Advantages:
    """Make what turns a step's groups into samples."""
    return Advantages(config.algorithm, template.package, config.rollout.max_new_tokens, config.train.agents)


def _agent(target: Target, template: str, grader: Grader) -> Callable[..., Any]:
    """Import what `agent` names. It is given the run's sandbox if it has a parameter of that name."""
    function = bound("agent", target["_target_"], template, {})
    parameters = ["client", "task"] if inspect.iscoroutinefunction(function) else ["task"]
    if "sandbox" in inspect.signature(function).parameters:
        grader.needs_sandbox, target = True, target | {"sandbox": grader.tools.sandbox}
    return load_target("agent", target, template, *parameters)
