"""Real replies, each with its reference and the reward that it should get."""

import gzip
import json
from pathlib import Path
from typing import Any

from rlvr.data.sources import read_part

Case = tuple[str, Any, bool]


def labelled_solutions(path: Path) -> list[dict[str, Any]]:
    """Read the model answers that GSM8K's authors published, with their labels, as rows for `rlvr score`."""
    rows = map(json.loads, path.read_bytes().splitlines())
    return [
        {
            "prompt": row["question"],
            "response": answer["solution"],
            "reference": row["ground_truth"].rpartition("A: ")[2],
            "correct": answer["is_correct"],
        }
        for row in rows
        for answer in row.values()
        if isinstance(answer, dict)
    ]


def model_solutions(path: Path) -> list[Case]:
    """Read the same answers without their questions."""
    return [(row["response"], row["reference"], row["correct"]) for row in labelled_solutions(path)]


def humaneval(path: Path) -> list[Case]:
    """Pair HumanEval's own solutions with the tests of its tasks."""
    rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    return _with_tests(path, [row["prompt"] + row["canonical_solution"] for row in rows])


def mbpp(path: Path) -> list[Case]:
    """Pair MBPP's own solutions with the tests of its tasks."""
    return _with_tests(path, [row["code"] for row in json.loads(path.read_bytes())])


def _with_tests(path: Path, programs: list[str]) -> list[Case]:
    """Put each program in a fence, beside the reference that a run would read."""
    tasks = read_part("data.train", {"file": str(path)}).tasks
    return [
        (f"```python\n{code}\n```", task.reference, True) for code, task in zip(programs, tasks, strict=True)
    ]
