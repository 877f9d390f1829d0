"""Copy Eurus-2's rows without duplicates, and without the problems of APPS's test set.

Usage: python -m templates.rl.rlvr.coding_agent.apps ROWS.parquet APPS_TEST.jsonl OUTPUT.parquet
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet

OPENING_CHARACTERS = 300
"""Eurus-2 adds a request to the end of each problem, so only their starts can be compared."""
COMPARED_TESTS = 3


def remove_overlap(source: str, test_set: str, output: str) -> None:
    """Write the rows that remain. A test problem is known by its opening words, or by its first tests."""
    test_marks = set()
    with Path(test_set).open(encoding="utf-8") as lines:
        for problem in map(json.loads, lines):
            test_marks |= _marks(problem["question"], problem["input_output"])

    table = pyarrow.parquet.read_table(source)
    questions = set()
    kept = []
    overlap = 0
    for index, row in enumerate(table.to_pylist()):
        question = _plain(row["prompt"][-1]["content"])
        if test_marks & _marks(question, row["reward_model"]["ground_truth"]):
            overlap += 1
        elif question not in questions:
            questions.add(question)
            kept.append(index)

    pyarrow.parquet.write_table(table.take(pyarrow.array(kept, "int64")), output)
    duplicates = len(table) - len(kept) - overlap
    print(f"Kept {len(kept)} of {len(table)} rows. Test problems: {overlap}. Duplicates: {duplicates}.")


def _marks(question: str, tests_json: str) -> set[str]:
    """Return the texts by which a problem is recognised."""
    marks = {_plain(question)[:OPENING_CHARACTERS]}
    tests = json.loads(tests_json or "{}", parse_int=str)  # Some have more digits than `int` takes.
    if tests.get("inputs"):
        marks.add(repr([tests["inputs"][:COMPARED_TESTS], tests["outputs"][:COMPARED_TESTS]]))
    return marks


def _plain(text: str) -> str:
    """Remove differences of case and spacing."""
    return " ".join(text.lower().split())


if __name__ == "__main__":
    try:
        source, test_set, output = sys.argv[1:]
    except ValueError:
        sys.exit(__doc__)
    remove_overlap(source, test_set, output)
