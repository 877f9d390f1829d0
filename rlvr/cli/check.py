"""`rlvr check`: find the tasks whose own solution fails, or on which doing nothing is correct."""

import asyncio
import json
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rlvr.cli.data import read_source
from rlvr.cli.evaluate import find_template
from rlvr.cli.options import settings
from rlvr.cli.score import started
from rlvr.cli.solutions import Replies, replies_to, solutions_of
from rlvr.config.functions import Functions
from rlvr.config.schema import validate
from rlvr.content import text_of
from rlvr.data.tasks import Tasks
from rlvr.errors import RunError, first_line
from rlvr.rewards.base import Attempt, Peers, UnusableError, as_score
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.runs.checkpoints import seed_random
from rlvr.runtime.plan import load_data
from rlvr.types import Call, Episode, Score, Task
from rlvr.utils.concurrency import all_of

log = logging.getLogger(__name__)

TASKS_AT_ONCE = 64
"""Enough to keep the sandboxes or a judge busy. Each task may hold large tests, or a repository's copy."""
PROGRESS_SECONDS = 30
CAUSE_CHARACTERS = 300
PROMPT_CHARACTERS = 80

Grade = Callable[[str], Awaitable[Score | None]]
"""Grades a reply to one task."""


class Subject(NamedTuple):
    """Tasks, and how they are graded."""

    config: RewardConfig
    grader: Grader
    tasks: Tasks
    environment: Callable[[Task], Any] | None = None
    """Makes a task's environment, if that grades solutions in place of the reward."""


class Finding(NamedTuple):
    """What was found of one task. These are the keys of its line of JSON."""

    place: str
    id: str
    prompt: str
    """Its first words. The place alone does not tell generated tasks apart, or JSON rows on one line."""
    has_solution: bool
    problems: list[str]


def check(target: str, overrides: Sequence[str], reward: str | None, as_json: bool) -> None:
    """List the bad tasks, and raise a `RunError` if there are any.

    Args:
        target: A template, or with `reward`, a file or a data source in braces.
        overrides: For a template, as for a launch. For a file, the keys of grading and of the source.
        reward: As for `rlvr score`.
        as_json: Whether to print a line of JSON for each task. All else then goes to standard error.
    """
    output = sys.stdout
    with redirect_stdout(sys.stderr if as_json else output):
        subject = _read_file(target, overrides, reward) if reward else _read_template(target, overrides)
        report = Report(len(subject.tasks), output if as_json else None)
        asyncio.run(_check_all(subject, report))
        report.finish()


def _read_file(file: str, overrides: Sequence[str], reward: str) -> Subject:
    """Build a reward as `rlvr score` does, and read a source as `rlvr data` does."""
    sys.path.append(str(Path.cwd()))  # The reward may be a function in the working folder.
    of_grading = []
    of_source = []
    for override in overrides:
        section = override.partition("=")[0].partition(".")[0]
        (of_grading if section in RewardConfig.model_fields else of_source).append(override)

    config = validate(settings(reward, "_target_", of_grading, "reward"), RewardConfig)
    grader = Grader(config)
    tasks = Tasks.joined(part.tasks for part in read_source(file, of_source, "tasks"))
    grader.check(tasks)
    return Subject(config, grader, tasks)


def _read_template(name: str, overrides: Sequence[str]) -> Subject:
    """Read the tasks that a launch would train and evaluate on. No policy is fetched."""
    if name.startswith("{") or Path(name).is_file():
        raise RunError(
            f"{name} is data, and nothing says how to grade it. Add --reward, as in --reward code."
        )
    template = find_template(name)
    config = validate(template.compose(overrides))
    if config.supervised or not config.reward:
        raise RunError(f"{name} trains without a reward. `rlvr data --form` shows how its data is read.")

    functions = Functions.load(config, template)
    environment = None
    if hasattr(getattr(functions.agent, "func", None), "grade_solution"):
        environment = functions.agent
    elif config.reward["_target_"] == "turns":
        raise RunError(
            "reward=turns needs a policy to play. To check the tasks without one, give the environment's "
            "class a method `grade_solution`; see docs/rewards.md."
        )

    seed_random(config.seed)  # As at a launch, for a function that makes tasks.
    splits, stage_splits = load_data(config, template, functions.grader)
    tasks = Tasks.joined([splits.everything, *(stage.train for stage in stage_splits.values())])
    return Subject(config, functions.grader, tasks, environment)


class Report:
    """Prints the findings in the order of the tasks, each as soon as those before it are known."""

    def __init__(self, total: int, json_output: TextIO | None) -> None:
        self._total = total
        self._json_output = json_output
        self._waiting: dict[int, Finding] = {}
        self._printed = 0
        self._bad = 0
        self._without_solution = 0
        self._next_progress = time.monotonic() + PROGRESS_SECONDS

    def add(self, index: int, finding: Finding) -> None:
        """Take the finding of task number `index`."""
        self._bad += bool(finding.problems)
        self._without_solution += not finding.has_solution
        self._waiting[index] = finding
        while self._printed in self._waiting:
            self._print(self._waiting.pop(self._printed))
            self._printed += 1

        if time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + PROGRESS_SECONDS
            log.info(f"Checked {self._printed + len(self._waiting)} of {self._total} tasks.")

    def finish(self) -> None:
        """Sum up, and raise a `RunError` if any task is bad."""
        summary = f"{self._total - self._bad} of {self._total} tasks pass the check."
        if self._without_solution:
            summary += f" {self._without_solution} have no solution to check, only that doing nothing fails."
        log.info(summary)
        if self._bad:
            raise RunError(
                f"{self._bad} of {self._total} tasks are bad. Mend or remove them, or change how they are "
                "graded."
            )

    def _print(self, finding: Finding) -> None:
        """Print a line of JSON, or else a line for each problem."""
        if self._json_output:
            print(json.dumps(finding._asdict()), file=self._json_output, flush=True)
            return
        for problem in finding.problems:
            # A program's error may hold escape codes, which must not reach the terminal.
            text = "".join(letter if letter.isprintable() else " " for letter in problem)
            log.info(f"{finding.place} ({finding.prompt!r}): {text}")


async def _check_all(subject: Subject, report: Report) -> None:
    """Check many tasks at a time. The grader's own limits say how many programs run."""
    unchecked = enumerate(subject.tasks)

    async def work() -> None:
        for index, task in unchecked:
            report.add(index, await _check_task(subject, subject.tasks.places[index], task))
            await asyncio.sleep(0)  # A reward that never waits would keep Ctrl-C from being noticed.

    async with started(subject.config, subject.grader):
        await all_of(work() for _ in range(max(TASKS_AT_ONCE, subject.config.grading.workers or 0)))


async def _check_task(subject: Subject, place: str, task: Task) -> Finding:
    """Grade a task's solutions and its empty replies."""
    if subject.environment:
        replies = Replies(solutions_of(task), {"changing nothing": ""})
        grade = partial(_grade_in_environment, subject.environment, task)
    else:
        replies = replies_to(task)
        grade = partial(_grade_reply, subject.grader, task)

    try:
        problems = await _solution_problems(grade, replies.right)
        problems += await _empty_problems(grade, replies.empty)
    except RunError:
        raise
    except UnusableError as error:
        problems = [f"it is unusable: {error}"]
    except Exception as error:
        problems = [f"grading raised {first_line(error)}"]

    prompt = text_of(task.messages[-1]["content"]).strip()[:PROMPT_CHARACTERS]
    problems = [problem[:CAUSE_CHARACTERS] for problem in problems]
    return Finding(place, task.id, prompt, bool(replies.right), problems)


async def _solution_problems(grade: Grade, replies: list[str]) -> list[str]:
    """Say why the first of a task's solutions fails, unless any is correct."""
    causes = []
    for reply in replies:
        score = await grade(reply)
        if score and score.correct:
            return []
        if score:
            causes.append(score.explanation or f"its reward is {score.reward:g}")
        else:
            causes.append("the reward returned None")
    return [f"its solution fails: {cause}" for cause in causes[:1]]


async def _empty_problems(grade: Grade, replies: dict[str, str]) -> list[str]:
    """Name the first of the empty replies that is correct, if any."""
    for description, reply in replies.items():
        score = await grade(reply)
        if score and score.correct:
            return [f"{description} is correct"]
    return []


async def _grade_reply(grader: Grader, task: Task, reply: str) -> Score | None:
    """Grade a reply as an episode of one call, which has no tokens, in a group of its own."""
    message = {"role": "assistant", "content": reply}
    episode = Episode([Call(task.messages, reply, [], [], [], [], truncated=False, reply=message)], reply)
    peers = Peers(1)
    peers.add(0, episode)
    return await grader.grade(Attempt(task, episode, peers))


async def _grade_in_environment(make: Callable[[Task], Any], task: Task, solution: str) -> Score | None:
    """Have a new environment grade a solution."""
    return as_score(await make(task).grade_solution(solution))
