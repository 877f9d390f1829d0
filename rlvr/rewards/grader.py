"""Build the reward that the config describes, and own what it runs on."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import Field, FiniteFloat

from rlvr.errors import RunError
from rlvr.rewards import adapters
from rlvr.rewards.base import Attempt, Reward
from rlvr.rewards.combinations import Cascade, Costed, Hybrid, Route, Sum
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.functions import Function, built_in, turns, users_own
from rlvr.rewards.judge.reward import judge
from rlvr.rewards.reward_model import RewardModel
from rlvr.rewards.sandbox.reward import code
from rlvr.rewards.tools import Tools
from rlvr.rewards.verifiers import choice, maths, shape, text
from rlvr.types import Score, Task
from rlvr.utils.settings import Target, bound, checked, checked_arguments, load_target

VERIFIERS: list[Callable[..., Any]] = [maths.math, maths.gsm8k, maths.docmath, shape.format, shape.length]
VERIFIERS += [text.exact, text.f1, text.substring, text.two_way_substring, choice.choice, text.needles]
BUILT_IN = {function.__name__: function for function in [*VERIFIERS, code, judge, turns]}
BUILDERS = ("sum", "route", "cascade", "hybrid", "model", "verl", "trl")
BLIND_RUBRIC = "The more likely it is that the answer is right, the higher its score."

Targets = Annotated[dict[str, Target], Field(min_length=1)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]


class Grader:
    """Making one checks the config and imports the user's functions, and starts nothing."""

    def __init__(self, config: RewardConfig, template: str = "", best_by: Target | None = None) -> None:
        self._config, self._template = config.grading, template
        self.tools, self._needs_judge, self.needs_sandbox = Tools(config), False, False
        self._device, self._precision = (getattr(config, key, "auto") for key in ("device", "precision"))
        self._site = getattr(getattr(config, "compute", None), "model_folder", None)
        self.max_failure_share = config.grading.max_failure_share
        self._reward = self._build("reward", config.reward) if config.reward else None
        if self._reward and config.cost:
            self._reward = Costed(self._reward, self._build("cost", config.cost))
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

    async def start(self) -> None:
        """Make sure that there is a sandbox, if one is needed."""
        if self.needs_sandbox:
            await self.tools.sandbox.start()

    async def grade(self, attempt: Attempt) -> Score | None:
        """Score an episode. A `RunError` must stop the run; any other error is the episode's alone."""
        return await self._reward(attempt) if self._reward else None

    async def select(self, attempt: Attempt) -> Score | None:
        """Score an episode by `eval.best_by`."""
        return await self._selector(attempt) if self._selector else None

    async def close(self) -> None:
        """End all that grading has started."""
        await self.tools.close()

    def _build(self, key: str, target: Target) -> Reward:
        """Build the reward at one key."""
        name, arguments = target["_target_"], {k: v for k, v in target.items() if k != "_target_"}
        if name in BUILDERS:
            builder = partial(getattr(self, f"_{name}"), key)
            return builder(**checked_arguments(key, name, builder, arguments))
        if name in BUILT_IN:
            self._needs_judge |= name == "judge"
            if name == "judge" and key.startswith("eval.best_by"):
                arguments = {"rubric": BLIND_RUBRIC, "show_reference": False} | arguments
            self.needs_sandbox |= name == "code" and not arguments.get("url")
            function = BUILT_IN[name]
            function = (
                partial(function, self.tools)
                if "tools" in inspect.signature(function).parameters
                else function
            )
            arguments = checked_arguments(key, name, partial(function, None, None), arguments)
            return Function(built_in(partial(function, **arguments)), self._config)
        if "." not in name:
            raise RunError(
                f"{key}: there is no reward {name!r}. "
                f"Give an import path, or one of: {', '.join(sorted([*BUILT_IN, *BUILDERS]))}."
            )
        function = load_target(key, target, self._template, "task", "episode")
        of_group = list(inspect.signature(function).parameters)[1:2] == ["episodes"]
        return self._own(function, isolate="math_verify" in sys.modules, of_group=of_group)

    def _own(self, function: Callable[..., Any], *, isolate: bool, of_group: bool = False) -> Reward:
        """Wrap a user's function. math-verify refuses threads, and verl's and TRL's rewards often use it."""
        isolate = isolate if self._config.isolate is None else self._config.isolate
        call = users_own(function, self._config, self.tools, isolate=isolate)
        return Function(call, self._config, of_group=of_group)

    def _sum(self, key: str, parts: Targets) -> Reward:
        """Build a sum. A part's `weight` is not passed on to it."""
        weights = {
            n: checked(f"{key}.parts.{n}.weight", FiniteFloat, p.get("weight", 1)) for n, p in parts.items()
        }
        targets = {name: {k: v for k, v in part.items() if k != "weight"} for name, part in parts.items()}
        return Sum(
            {name: self._build(f"{key}.parts.{name}", part) for name, part in targets.items()}, weights
        )

    def _route(self, key: str, routes: Targets, by: str = "data_source") -> Reward:
        """Build a choice by a column."""
        return Route(key, by, {name: self._build(f"{key}.routes.{name}", r) for name, r in routes.items()})

    def _cascade(self, key: str, verifier: Target | None = None, judge: Target | None = None) -> Reward:
        """Build a cascade, by default from `math` to `judge`."""
        return Cascade(
            self._build(f"{key}.verifier", verifier or {"_target_": "math"}),
            self._build(f"{key}.judge", judge or {"_target_": "judge"}),
        )

    def _hybrid(self, key: str, verifier: Target, tests: list[Target]) -> Reward:
        """Build DeepSWE's choice of the best episode."""
        built = [self._build(f"{key}.tests.{place}", test) for place, test in enumerate(tests)]
        return Hybrid(self._build(f"{key}.verifier", verifier), built)

    def _model(
        self,
        key: str,
        name: str,
        revision: str | None = None,
        label: str | None = None,
        device: Device = "auto",
    ) -> Reward:
        """Build a reward model, by default on the run's device."""
        device = self._device if device == "auto" else device
        self.tools.models.append(RewardModel(key, name, revision, label, device, self._precision, self._site))
        return self.tools.models[-1]

    def _verl(self, key: str, function: str, **arguments: Any) -> Reward:
        """Build an adapter for a `compute_score`."""
        foreign = bound(f"{key}.function", function, self._template, arguments)
        return self._own(partial(adapters.verl, foreign), isolate=True)

    def _trl(self, key: str, function: str, chat: bool = True, **arguments: Any) -> Reward:
        """Build an adapter for a TRL reward. Without `chat`, prompts and completions are plain text."""
        foreign = bound(f"{key}.function", function, self._template, arguments)
        return self._own(partial(adapters.trl, foreign, chat), isolate=True, of_group=True)
