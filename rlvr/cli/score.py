"""`rlvr score`: grade replies that are already in a file.

Standard output gets exactly one line of JSON for each row, in the file's order, so that it can be piped.
"""

import asyncio
import json
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rlvr.cli.agreement import Agreement
from rlvr.cli.options import settings
from rlvr.config.schema import validate
from rlvr.data.config import Columns
from rlvr.data.files import file_rows
from rlvr.data.formats import KNOWN_COLUMNS, as_text, column_name, to_task
from rlvr.data.row_images import RowImages
from rlvr.errors import RunError, first_line
from rlvr.rewards.base import Attempt, Peers, UnusableError
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.types import Episode, Task

log = logging.getLogger(__name__)

MAX_PENDING_ROWS = 1024
"""So many rows are graded while an earlier one is still waited for."""


class Row(NamedTuple):
    """A row of the file, as the task and the episode that a reward takes."""

    place: str
    """Where it is in the file, in words for a message."""
    task: Task
    episode: Episode
    label: Any
    """Its cell in the column `correct`, or None."""


Result = tuple[Row, dict[str, Any]]
"""A row, and what is printed for it."""


def score(file: Path, reward: str, overrides: Sequence[str]) -> None:
    """Print a line of JSON for each row, in order. All else goes to standard error."""
    output = sys.stdout
    sys.path.append(str(Path.cwd()))  # The reward may be a function in the working folder.
    with redirect_stdout(sys.stderr):
        config = validate(settings(reward, "_target_", overrides, "reward"), RewardConfig)
        grader = Grader(config)
        rows = _read(file)
        grader.check([row.task for row in rows])
        asyncio.run(_score(config, grader, rows, output))


def _read(file: Path) -> list[Row]:
    """Read all the rows before any is graded, so that a broken file prints no result."""
    rows = []
    has_responses = False
    images = RowImages(file.parent, Columns())
    no_images = RowImages(file.parent, Columns(images=None))
    without_images = []
    for place, values in file_rows(file, KNOWN_COLUMNS | {"response"}):
        spellings = {column_name(name): name for name in values}

        response = None
        if "response" in spellings:
            has_responses = True
            response = as_text(values.pop(spellings["response"]))
        if not isinstance(response, str | None):
            raise RunError(f"{place}: the response is not text. Give the reply as one string.")

        columns = Columns(reference="reference") if "reference" in spellings else Columns()
        try:
            task = _task_of(place, values, columns, images)
        except RunError as error:  # Most rewards can grade a stored reply without the images.
            task = _task_of(place, values, columns, no_images)
            without_images.append(error)
        label = values[spellings["correct"]] if "correct" in spellings else None
        rows.append(Row(place, task, Episode(response=response or ""), label))

    if not has_responses:
        raise RunError(f"{file} has no row with a `response`. Write rows of {{response, reference}}.")
    if without_images:
        log.warning(f"{len(without_images)} row(s) are graded without their images. {without_images[0]}")
    return rows


def _task_of(place: str, values: dict[str, Any], columns: Columns, images: RowImages) -> Task:
    """Make the task of a row, which need not have a prompt."""
    task, _ = to_task(place, images.take_out(place, values), columns, prompted=False)
    return images.put_back(task, is_example=False)


async def _score(config: RewardConfig, grader: Grader, rows: list[Row], output: TextIO) -> None:
    """Print each row's result to `output`, and then log a summary."""
    rewards: list[float] = []
    problems: list[str] = []
    agreement = Agreement()
    async with started(config, grader), aclosing(_results(grader, rows)) as results:
        async for row, result in results:
            print(json.dumps(result), file=output)
            agreement.add(row.place, row.label, result.get("correct"))
            if "error" in result:
                problems.append(f"{row.place}: {result['error']}")
            elif result["reward"] is not None:
                rewards.append(result["reward"])

    if rewards:
        log.info(f"The mean reward of {len(rewards)} rows is {sum(rewards) / len(rewards):.4f}.")
    agreement.report()
    if problems:
        log.warning(f"{len(problems)} of {len(rows)} rows could not be graded. The first is {problems[0]}")


@asynccontextmanager
async def started(config: RewardConfig, grader: Grader) -> AsyncIterator[None]:
    """Start the sandbox and the judge that a grader needs outside a run, and close them afterwards."""
    try:
        await grader.start()
        if grader.needs_served_judge:
            await _serve_judge(config, grader)
        yield
    finally:
        await grader.close()


async def _serve_judge(config: RewardConfig, grader: Grader) -> None:
    """Load the judge's model into this process, and have the grader use it."""
    if config.judge.needs_servers:
        raise RunError("Only a run starts servers. Set judge.engine=embedded, or give judge.url.")

    # These bring in torch, which most rewards do without.
    from rlvr.engines.embedded import EmbeddedEngine
    from rlvr.models.hardware import Hardware
    from rlvr.rewards.judge.fetch import fetch_judge
    from rlvr.rewards.judge.served import ServedJudge

    model = fetch_judge(config.judge)
    engine = EmbeddedEngine(model.folder, Hardware.choose(), config.judge.embedded, model.vision)
    judge = ServedJudge(model, config.judge, lambda _: engine)
    grader.tools.judge_client.judge = judge
    await judge.wake()


async def _results(grader: Grader, rows: list[Row]) -> AsyncGenerator[Result]:
    """Grade many rows at once, and yield their results in the order of the rows."""
    pending: deque[asyncio.Task[Result]] = deque()
    try:
        for row, attempt in _attempts(rows):
            pending.append(asyncio.create_task(_grade(grader, row, attempt)))
            if len(pending) > MAX_PENDING_ROWS:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


def _attempts(rows: list[Row]) -> Iterator[tuple[Row, Attempt]]:
    """Yield each row, and the attempt to grade.

    Consecutive rows with the same prompt and reference are one group, for rewards that compare episodes.
    """
    for _, same_task in groupby(rows, lambda row: (row.task.prompt, row.task.reference)):
        group = list(same_task)
        peers = Peers(len(group))
        for number, row in enumerate(group):
            peers.add(number, row.episode)
        for row in group:
            yield row, Attempt(row.task, row.episode, peers)


async def _grade(grader: Grader, row: Row, attempt: Attempt) -> Result:
    """Grade a row. One that no reply could get right earns 0, and a grader's failure gives null."""
    try:
        result = await grader.grade(attempt)
    except RunError:
        raise
    except UnusableError as error:
        return row, {"reward": 0.0, "error": f"unusable: {error}"}
    except Exception as error:
        return row, {"reward": None, "error": first_line(error)}

    if not result:
        return row, {"reward": None}
    return row, vars(result)
