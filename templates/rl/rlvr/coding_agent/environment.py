"""One episode of repair: the agent acts in a workspace, its work is tested, and it earns what it gained.

Start reading here. The run makes a `Repair` for each episode, calls `reset`, then `step` with each reply, and
`close` at the end. What is repaired is a `Problem` or a `Repository`, and each of them can `open` a workspace
and `test` the changes to it. Held-back tests count in the reward, and affect nothing that the agent sees.
"""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from rlvr import Sandbox, Score, Task, Turn, Workspace

from . import tags
from .data_sets import repository_of
from .problems import Problem
from .reports import Changes, Report
from .repositories import Repository
from .tools import TOOL_NAMES, TOOLS, Toolbox

PYTEST = re.compile(r"\s*(python3? -m )?pytest( -\w+)*\s*")
"""A problem's tests are not in the workspace, so this command is answered from outside."""
NO_CHANGES: Changes = {}
SUCCESS_REWARD = 1.0
"""For work that passes every test at the end."""


class Repair:
    """The environment of a coding agent.

    The run supplies `task` and `sandbox`. Each other argument is a key under `agent` in config.yaml, which
    explains it, and the launch checks its value against the type given here.
    """

    def __init__(
        self,
        task: Task,
        sandbox: Sandbox,
        style: Literal["tags", "tools"] = "tags",
        instructions: str | None = None,
        needs_thought: bool = False,
        test_edits: bool = True,
        progress_reward: Annotated[float, Field(ge=0, lt=1)] = 0.15,
        hold_back: Annotated[float, Field(ge=0, le=1)] = 0.5,
        max_tests: PositiveInt | None = 64,
        min_turns: int = 1,
        command_seconds: PositiveFloat = 90,
        test_seconds: PositiveFloat = 300,
        max_characters: PositiveInt = 4000,
        images: str = ".",
    ) -> None:
        spec = repository_of(task.reference)
        if spec:
            self.work = Repository(spec, sandbox, images, test_seconds)
        else:
            self.work = Problem(task, sandbox, hold_back, max_tests)

        self.tools = TOOLS if style == "tools" else None  # The run offers these to the model.
        self.needs_thought = needs_thought
        self.test_edits = test_edits
        self.progress_reward = progress_reward
        self.min_turns = min_turns
        self.command_seconds = command_seconds
        self.max_characters = max_characters
        self.opening = opening(task, instructions or self._default_instructions(), self.work.note)

        self.workspace: Workspace | None = None
        self.state = _hash_of(NO_CHANGES)  # GiGPO compares the turns that start from the same state.
        self.reports: dict[str, Report] = {}  # By state.
        self.best_share = 0.0  # Of the tests that have passed at once.
        self.turns = 0
        self.edited = False  # In this turn.
        self.finished = False

    async def reset(self) -> Turn:
        """Open the workspace, and return the first messages."""
        self.workspace = await self.work.open()
        self.toolbox = Toolbox(self.workspace, self.command_seconds, self.work.setup)
        if self.test_edits or self.progress_reward:
            untouched = await self._test(NO_CHANGES)
            self.best_share = untouched.share  # What passes already will earn nothing.
        elif isinstance(self.work, Repository):
            await self.work.check_once()  # Or an episode that never finishes would earn 0 in a broken image.
        return Turn(self.opening, state=self.state)

    async def step(self, reply: str, tool_calls: list[dict[str, Any]] | None = None) -> Turn:
        """Carry out a reply's actions, and run the tests after an edit and at the end."""
        self.turns += 1
        self.edited = False

        results = []
        valid = not self.needs_thought or tags.has_thought(reply)
        for action in self._actions(reply, tool_calls):
            result, well_formed = await self._act(action)
            results.append(result)
            valid = valid and well_formed

        try:
            changes = await self.toolbox.workspace.changes()
        except ValueError as error:  # The agent has filled the disk, or locked a folder.
            return Turn(str(error), done=True, valid=valid)

        state_before = self.state
        self.state = _hash_of(changes)
        has_edited = self.edited or self.state != state_before  # A command can change files too.

        reward = 0.0
        if self.finished or (self.test_edits and has_edited):
            report = await self._test(changes)
            self.finished = self.finished or await self._has_fixed_shown_tests(report)
            reward = self._reward(report)
            results[-1] = f"{results[-1]}\n{report.text}".strip()

        results = [_clipped(result, self.max_characters) for result in results]
        observation = results if tool_calls else results[0]  # Each tool call gets a result of its own.
        return Turn(observation, reward=reward, done=self.finished, state=self.state, valid=valid)

    async def close(self) -> None:
        """Delete the workspace."""
        if self.workspace:
            await self.workspace.close()

    async def grade_solution(self, solution: str) -> Score:
        """For `rlvr check`: test a problem's program, a repository's diff, or with "" no change."""
        changes = await self.work.changes_of(solution) if solution else NO_CHANGES
        report = await self.work.test(changes)
        return Score(report.share, explanation=f"{report.share:.0%} of the tests pass. {report.details}")

    def _default_instructions(self) -> str:
        """Write a system prompt that explains every action."""
        sentences = ["Change the files to do what is asked. Some of the tests are held back."]
        if isinstance(self.work, Problem):
            sentences.append("The command `pytest` runs the others.")
        if self.needs_thought:
            sentences.append("Think first, in <think></think>.")
        if self.tools:
            sentences.append("Use a tool in each reply, and call finish at the end.")
        else:
            sentences.append(tags.GUIDE)
        return " ".join(sentences)

    def _actions(self, reply: str, tool_calls: list[dict[str, Any]] | None) -> list[dict[str, Any] | None]:
        """Return a reply's actions, each with a `name` and `arguments`, or `[None]` if it has none."""
        if not self.tools:
            return [tags.read_action(reply)]
        if not tool_calls:
            return [None]
        return [call["function"] for call in tool_calls]

    async def _act(self, action: dict[str, Any] | None) -> tuple[str, bool]:
        """Carry out an action. Return what the agent is told, and whether the action was well formed."""
        if not action or action["name"] not in TOOL_NAMES:
            reminder = "Call one of the tools." if self.tools else "Reply with one action."
            return reminder, False

        name = action["name"]
        arguments = action["arguments"]
        if name == "finish":
            self.finished = self.turns >= self.min_turns
            result = "" if self.finished else "It is too early to finish. Check your work."
            return result, True

        try:
            if isinstance(self.work, Problem) and PYTEST.fullmatch(str(arguments.get("cmd"))):
                report = await self._test(await self.toolbox.workspace.changes())
                return report.text, True
            tool = getattr(self.toolbox, name)
            result = await tool(**arguments)
        except ValidationError as error:  # An argument is missing, or has the wrong type.
            problems = [f"{problem['loc'][0]}: {problem['msg']}." for problem in error.errors()]
            return " ".join(problems), False
        except ValueError as error:  # The action was well formed, but could not be done.
            return str(error), True

        if name == "file_editor" and arguments["command"] != "view":
            self.edited = True
        return result, True

    async def _test(self, changes: Changes) -> Report:
        """Run the tests on the changed files, unless the files have been in this state before."""
        state = _hash_of(changes)
        if state not in self.reports:
            self.reports[state] = await self.work.test(changes)
        return self.reports[state]

    async def _has_fixed_shown_tests(self, report: Report) -> bool:
        """Tell whether the shown tests have gone from failing to passing, which ends the episode.

        If the held-back tests ended it, an episode that went on would give their verdict away.
        """
        if not report.shown_pass:
            return False
        untouched = await self._test(NO_CHANGES)
        return not untouched.shown_pass

    def _reward(self, report: Report) -> float:
        """Return what a test run earns, and remember its share of passing tests if that is a new best."""
        # Only a new best counts, or the agent could earn by breaking the code and mending it again.
        gain = max(0.0, report.share - self.best_share)
        self.best_share = max(self.best_share, report.share)

        reward = self.progress_reward * gain
        if self.finished and report.share == 1:
            reward += SUCCESS_REWARD
        return reward


def opening(task: Task, instructions: str, note: str) -> list[dict[str, Any]]:
    """Return an episode's first messages: the instructions, and then the task with a note on its files."""
    messages = [dict(message) for message in task.messages]  # Copies, since other episodes share the task.
    if len(messages) > 1 and messages[0]["role"] == "system":
        own_system = messages.pop(0)
        instructions = f"{own_system['content']}\n\n{instructions}"

    messages[-1]["content"] += f"\n\n{note}"
    return [{"role": "system", "content": instructions}, *messages]


def _hash_of(changes: Changes) -> str:
    """Return a hash that is equal whenever the workspace's files are."""
    return hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()


def _clipped(text: str, limit: int) -> str:
    """Leave out the middle of a text that has more than `limit` characters."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[...]\n{text[len(text) - half :]}"
