"""Build the tree of rewards that the config describes, and own the processes and models that it runs on."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import Field, FiniteFloat

from rlvr.data.tasks import Tasks
from rlvr.errors import RunError
from rlvr.rewards import adapters, references
from rlvr.rewards.base import Attempt, Reward
from rlvr.rewards.combinations import Cascade, Hybrid, Route, Sum, WithCost
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.functions import FunctionReward, turns, wrap_built_in, wrap_user_function
from rlvr.rewards.judge.reward import judge
from rlvr.rewards.reward_model import RewardModel
from rlvr.rewards.sandbox.remote import CodeJudge
from rlvr.rewards.sandbox.reward import code
from rlvr.rewards.tools import Tools
from rlvr.rewards.unfinished import FinishedOnly
from rlvr.rewards.verifiers import choice, maths, shape, text
from rlvr.types import Score, Task
from rlvr.utils.settings import Target, bound, checked, checked_arguments, load_target

BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": maths.math,
    "gsm8k": maths.gsm8k,
    "docmath": maths.docmath,
    "format": shape.format,
    "length": shape.length,
    "exact": text.exact,
    "f1": text.f1,
    "substring": text.substring,
    "two_way_substring": text.two_way_substring,
    "choice": choice.choice,
    "needles": text.needles,
    "code": code,
    "judge": judge,
    "turns": turns,
}
"""The rewards that are one function. Its parameters after the task and the episode are its config keys."""

GRADED_AS_THEY_STAND = ("code", "turns", "length")
"""The built-in rewards that measure what was done, which holds however an episode ended."""

BUILDERS = ("sum", "route", "cascade", "hybrid", "model", "verl", "trl")
"""The rewards that `Grader._build_NAME` makes. Its parameters after `key` are their config keys."""

BLIND_RUBRIC = "The more likely it is that the answer is right, the higher its score."
"""The default rubric of a judge in `eval.best_by`, which must choose without seeing the reference."""

Targets = Annotated[dict[str, Target], Field(min_length=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


class Grader:
    """Scores episodes with the config's reward.

    Making one checks the config and imports the user's functions. It starts no process and loads no model,
    so a launch can make one just to find mistakes.

    Attributes:
        tools: What the rewards run on.
        needs_sandbox: Whether `start` must find a working sandbox.
        needs_served_judge: Whether the run must serve a judge, and set it in `tools.judge_client`.
        max_failure_share: The share of a rollout's episodes that may fail before the run stops.
    """

    def __init__(self, config: RewardConfig, template: str = "", best_by: Target | None = None) -> None:
        """Build the rewards.

        Args:
            config: A run's whole config, or only the sections that grading needs.
            template: The package in which import paths that start with a dot are looked up.
            best_by: The value of `eval.best_by`, which `select` scores by.
        """
        self._config = config.grading
        self._limits = config.sandbox
        self._template = template
        self.tools = Tools(config)
        self.max_failure_share = config.grading.max_failure_share

        # Only a run's whole config has these keys. That of `rlvr score` does not.
        algorithms = [stage.algorithm for stage in getattr(config, "by_stage", [])]
        self._algorithm_handles_limits = bool(algorithms) and all(
            algorithm.overlong_tokens or algorithm.mask_truncated for algorithm in algorithms
        )
        self._device = getattr(config, "device", "auto")
        self._precision = getattr(config, "precision", "auto")
        compute = getattr(config, "compute", None)
        self._model_folder = getattr(compute, "model_folder", None)

        # Building the rewards sets these three.
        self._negated_keys = ["cost"]  # The places in the config under which a higher score is worse.
        self._needs_judge = False
        self.needs_sandbox = False

        self._reward = self._build("reward", config.reward) if config.reward else None
        if self._reward and config.cost:
            self._reward = WithCost(self._reward, self._build("cost", config.cost))
        self._selector = self._build("eval.best_by", best_by) if best_by else None

        if self._needs_judge and not config.judge.model:
            raise RunError(
                "The reward asks a judge, and there is none. Set judge.model, and perhaps judge.url."
            )
        self.needs_served_judge = self._needs_judge and not config.judge.url

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuse tasks that the reward has no way to grade."""
        if self._reward:
            self._reward.check(tasks)

    def report_unreadable(self, tasks: Tasks) -> None:
        """Warn of the references that the reward cannot read, each with its row.

        The tasks stay in the data, since a stored run is resumed by their order.
        """
        if self._reward:
            references.report_unreadable(self._reward, tasks)

    async def start(self) -> None:
        """Make sure that there is a sandbox, if one is needed, and measure any code-judge server's limits."""
        if self.needs_sandbox:
            await self.tools.sandbox.start()
        for server in self.tools.code_judges.values():
            await server.probe(self._limits)

    async def grade(self, attempt: Attempt) -> Score | None:
        """Score an episode. A `RunError` must stop the run; any other error fails only this episode."""
        return await self._reward(attempt) if self._reward else None

    async def select(self, attempt: Attempt) -> Score | None:
        """Score an episode by `eval.best_by`, which picks the best of a task's episodes."""
        return await self._selector(attempt) if self._selector else None

    async def close(self) -> None:
        """End the processes and free the models that grading has started."""
        await self.tools.close()

    def _build(self, key: str, target: Target) -> Reward:
        """Build the reward that `target` describes. `key` is its place in the config, for error messages."""
        name = target["_target_"]
        arguments = _without(target, "_target_")

        if name in BUILDERS:
            builder = partial(getattr(self, f"_build_{name}"), key)
            return builder(**checked_arguments(key, name, builder, arguments))
        if name in BUILT_IN:
            return self._built_in_reward(key, name, arguments)
        if "." not in name:
            raise RunError(
                f"{key}: there is no reward {name!r}. "
                f"Give an import path, or one of: {', '.join(sorted([*BUILT_IN, *BUILDERS]))}."
            )

        function = load_target(key, target, self._template, "task", "episode")
        parameters = list(inspect.signature(function).parameters)
        per_group = len(parameters) > 1 and parameters[1] == "episodes"
        return self._user_reward(function, isolate="math_verify" in sys.modules, per_group=per_group)

    def _built_in_reward(self, key: str, name: str, arguments: dict[str, Any]) -> Reward:
        """Bind a built-in function to its config keys, and note whether it needs a judge or a sandbox."""
        if name == "judge":
            self._needs_judge = True
            if key.startswith("eval.best_by"):
                arguments = {"rubric": BLIND_RUBRIC, "show_reference": False} | arguments
        if name == "code" and not arguments.get("url"):
            self.needs_sandbox = True

        function = BUILT_IN[name]
        if "tools" in inspect.signature(function).parameters:
            function = partial(function, self.tools)

        # With the task and the episode bound, the parameters that are left are the config keys.
        arguments = checked_arguments(key, name, partial(function, None, None), arguments)
        if name == "code" and arguments.get("url"):
            self.tools.code_judges[arguments["url"]] = CodeJudge(arguments["url"])
        call = wrap_built_in(partial(function, **arguments))
        reward = FunctionReward(call, self._config, reader=partial(references.read, name))

        # A rubric rates the text that there is. And a cost of 0 would be a prize for running into a limit.
        if name in GRADED_AS_THEY_STAND or arguments.get("rubric") or key.startswith("cost"):
            return reward
        return FinishedOnly(reward, pays_marked_answers=self._algorithm_handles_limits)

    def _user_reward(self, function: Callable[..., Any], *, isolate: bool, per_group: bool = False) -> Reward:
        """Wrap a user's function. `isolate` is the default for when `grading.isolate` is left out.

        math-verify refuses to run in a thread, and rewards from verl and TRL often use it.
        """
        if self._config.isolate is not None:
            isolate = self._config.isolate
        call = wrap_user_function(function, self._config, self.tools, isolate=isolate)
        return FunctionReward(call, self._config, per_group=per_group)

    def _build_sum(self, key: str, parts: Targets) -> Reward:
        """Build a weighted sum. A part's `weight` is not passed on to that part."""
        weights = {}
        for name, part in parts.items():
            weights[name] = checked(f"{key}.parts.{name}.weight", FiniteFloat, part.get("weight", 1))
            if weights[name] < 0:
                self._negated_keys.append(f"{key}.parts.{name}")

        rewards = {}
        for name, part in parts.items():
            rewards[name] = self._build(f"{key}.parts.{name}", _without(part, "weight"))
        return Sum(rewards, weights)

    def _build_route(self, key: str, routes: Targets, by: str = "data_source") -> Reward:
        """Build a choice among rewards by a column of the task."""
        rewards = {name: self._build(f"{key}.routes.{name}", route) for name, route in routes.items()}
        return Route(key, by, rewards)

    def _build_cascade(self, key: str, verifier: Target | None = None, judge: Target | None = None) -> Reward:
        """Build a cascade, by default from `math` to `judge`."""
        return Cascade(
            self._build(f"{key}.verifier", verifier or {"_target_": "math"}),
            self._build(f"{key}.judge", judge or {"_target_": "judge"}),
        )

    def _build_hybrid(self, key: str, verifier: Target, tests: list[Target]) -> Reward:
        """Build DeepSWE's choice of a group's best episode."""
        test_rewards = [self._build(f"{key}.tests.{index}", test) for index, test in enumerate(tests)]
        return Hybrid(self._build(f"{key}.verifier", verifier), test_rewards)

    def _build_model(
        self,
        key: str,
        name: str,
        revision: str | None = None,
        label: str | None = None,
        device: Device = "auto",
    ) -> Reward:
        """Build a reward model, by default on the run's device."""
        if device == "auto":
            device = self._device
        negations = sum(f"{key}.".startswith(f"{negated}.") for negated in self._negated_keys)
        model = RewardModel(
            key,
            name,
            revision,
            label,
            device,
            self._precision,
            self._model_folder,
            is_penalty=negations % 2 == 1,
        )
        self.tools.models.append(model)
        return model

    def _build_verl(self, key: str, function: str, **arguments: Any) -> Reward:
        """Build an adapter for a verl `compute_score`."""
        compute_score = bound(f"{key}.function", function, self._template, arguments)
        return self._user_reward(partial(adapters.verl, compute_score), isolate=True)

    def _build_trl(self, key: str, function: str, chat: bool = True, **arguments: Any) -> Reward:
        """Build an adapter for a TRL reward. Without `chat`, prompts and completions are plain text."""
        reward_function = bound(f"{key}.function", function, self._template, arguments)
        return self._user_reward(partial(adapters.trl, reward_function, chat), isolate=True, per_group=True)


def _without(target: Target, unwanted: str) -> dict[str, Any]:
    """Copy a mapping without one of its keys."""
    return {name: value for name, value in target.items() if name != unwanted}
