"""`rlvr score`: grade replies that are already in a file."""

import asyncio
import json
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

from rlvr.cli.options import settings
from rlvr.config.schema import validate
from rlvr.data.config import Columns
from rlvr.data.files import file_rows
from rlvr.data.formats import KNOWN_COLUMNS, as_text, column_name, to_task
from rlvr.errors import RunError, first_line
from rlvr.rewards.base import Attempt, Peers, UnusableError
from rlvr.rewards.config import RewardConfig
from rlvr.rewards.grader import Grader
from rlvr.types import Episode, Task

log = logging.getLogger(__name__)

AHEAD = 1024
"""Rows that are graded while an earlier one is still waited for."""

Row = tuple[str, Task, Episode]


def score(file: Path, reward: str, overrides: Sequence[str]) -> None:
    """Print a line of JSON for each row, in order. All else goes to standard error."""
    output = sys.stdout
    sys.path.append(str(Path.cwd()))
    with redirect_stdout(sys.stderr):
        config = validate(settings(reward, "_target_", overrides, "reward"), RewardConfig)
        grader, rows = Grader(config), _read(file)
        grader.check([task for _, task, _ in rows])
        asyncio.run(_score(config, grader, rows, output))


def _read(file: Path) -> list[Row]:
    """Read every row first, so that a broken file prints no result."""
    rows, answered = list[Row](), False
    for place, values in file_rows(file, KNOWN_COLUMNS | {"response"}):
        names = {column_name(name): name for name in values}
        response = as_text(values.pop(names["response"])) if "response" in names else None
        if not isinstance(response, str | None):
            raise RunError(f"{place}: the response is not text. Give the reply as one string.")
        columns = Columns(reference="reference") if "reference" in names else Columns()
        rows.append(
            (place, to_task(place, values, columns, prompted=False)[0], Episode(response=response or ""))
        )
        answered |= "response" in names
    if not answered:
        raise RunError(f"{file} has no row with a `response`. Write rows of {{response, reference}}.")
    return rows


async def _score(config: RewardConfig, grader: Grader, rows: list[Row], output: TextIO) -> None:
    """Grade, print and sum up."""
    rewards, problems = list[float](), list[str]()
    try:
        await grader.start()
        if grader.needs_served_judge:
            await _serve_judge(config, grader)
        async with aclosing(_results(grader, rows)) as results:
            async for place, result in results:
                print(json.dumps(result), file=output)
                if "error" in result:
                    problems.append(f"{place}: {result['error']}")
                elif result["reward"] is not None:
                    rewards.append(result["reward"])
    finally:
        await grader.close()
    if rewards:
        log.info(f"The mean reward of {len(rewards)} rows is {sum(rewards) / len(rewards):.4f}.")
    if problems:
        log.warning(f"{len(problems)} of {len(rows)} rows could not be graded. The first is {problems[0]}")


async def _serve_judge(config: RewardConfig, grader: Grader) -> None:
    """Load the judge into this process."""
    if config.judge.needs_vllm:
        raise RunError("Only a run starts vLLM servers. Set judge.engine=embedded, or give judge.url.")
    from rlvr.engines.embedded import EmbeddedEngine
    from rlvr.models.hardware import Hardware
    from rlvr.rewards.judge.fetch import fetch_judge
    from rlvr.rewards.judge.served import ServedJudge

    model = fetch_judge(config.judge)
    engine = EmbeddedEngine(model.folder, Hardware.choose(), config.judge.embedded)
    judge = grader.tools.judge_client.judge = ServedJudge(model, config.judge, lambda _: engine)
    await judge.wake()


async def _results(grader: Grader, rows: list[Row]) -> AsyncGenerator[tuple[str, dict[str, Any]]]:
    """Yield each row's place and result."""
    pending = deque[asyncio.Task[tuple[str, dict[str, Any]]]]()
    try:
        for place, attempt in _attempts(rows):
            pending.append(asyncio.create_task(_grade(grader, place, attempt)))
            if len(pending) > AHEAD:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


def _attempts(rows: list[Row]) -> Iterator[tuple[str, Attempt]]:
    """Make a group of consecutive rows with the same prompt and reference."""
    for _, same in groupby(rows, lambda row: (row[1].prompt, row[1].reference)):
        peers = Peers(len(group := list(same)))
        for number, (_, _, episode) in enumerate(group):
            peers.add(number, episode)
        yield from ((place, Attempt(task, episode, peers)) for place, task, episode in group)


async def _grade(grader: Grader, place: str, attempt: Attempt) -> tuple[str, dict[str, Any]]:
    """Grade a row. One that no reply could get right earns 0; a grader's failure gives null."""
    try:
        result = await grader.grade(attempt)
    except RunError:
        raise
    except UnusableError as error:
        return place, {"reward": 0.0, "error": f"unusable: {error}"}
    except Exception as error:
        return place, {"reward": None, "error": first_line(error)}
    return place, vars(result) if result else {"reward": None}
