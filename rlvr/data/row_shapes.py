"""Where well-known data sets keep their prompts and references.

A shape is recognised by its columns. To support another data set, add a `RowShape` to `SHAPES`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from rlvr.data.columns import (
    PROMPTS,
    REFERENCES,
    RowColumns,
    as_text,
    column_name,
    is_error_cell,
    parse_json_cell,
)
from rlvr.data.messages import parse_messages_cell
from rlvr.data.options import option_letter
from rlvr.data.prompts import numbered_passages, whole_question

_FINAL_ANSWER_MARK = re.compile(r"(?<!#)####(?!#)[^\n]*\s*$")
"""Exactly four hashes, on the last line. On an earlier line they are a Markdown heading."""


@dataclass(frozen=True)
class RowShape:
    """A layout of rows: the columns that mark it, and how to read its prompt and its reference."""

    name: str
    columns: set[str]
    read_prompt: Callable[[RowColumns], Any]
    read_reference: Callable[[RowColumns], Any]


def shape_of(row: RowColumns) -> RowShape:
    """Return the first of `SHAPES` whose columns a row has."""
    return next(shape for shape in SHAPES if row.available.keys() >= shape.columns)


# Questions with short answers.


def _plain_prompt(row: RowColumns) -> Any:
    """Take the messages, or the question with what is needed to answer it."""
    prompt = parse_messages_cell(as_text(row.take(*PROMPTS)))
    if not isinstance(prompt, str) or not prompt.strip() or is_error_cell(prompt):
        return prompt
    return whole_question(prompt, column_name(row.used[-1]), row)


def _plain_reference(row: RowColumns) -> Any:
    """Take the answer with its aliases. The number of a multiple-choice option becomes its letter."""
    if "answers" in row.available and "answer" not in row.available:
        reference = parse_json_cell(row.take_and_keep("answers"))
    else:
        reference = row.take_and_keep(*REFERENCES)

    if reference is None:
        reference = _reference_in_last_turn(row)

    if isinstance(reference, dict) and "text" in reference:  # SQuAD
        return reference["text"]

    choices = row.peek("choices")
    if isinstance(choices, dict) and reference in choices.get("label", ()):  # ARC
        return ascii_uppercase[choices["label"].index(reference)]

    letter = option_letter(reference, row)
    if letter:
        return letter

    aliases = parse_json_cell(row.take("answer_aliases"))
    if aliases and reference and not is_error_cell(reference):
        return [reference, *aliases]
    return final_answer(reference)


def _reference_in_last_turn(row: RowColumns) -> Any:
    """Return the reference that Open-Reasoner-Zero keeps in the assistant's turn, or None."""
    turns = next((row.peek(name) for name in PROMPTS if name in row.available), None)
    if not turns or not isinstance(turns, list) or not isinstance(turns[-1], dict):
        return None
    truth = turns[-1].get("ground_truth")
    return truth["value"] if isinstance(truth, dict) and "value" in truth else truth


def _verl_reference(row: RowColumns) -> Any:
    """Take the reference from where verl's data sets keep it."""
    return row.take_path("reward_model.ground_truth")


def final_answer(reference: Any) -> Any:
    """Return what follows `####` in a worked solution like GSM8K's, and any other reference as it is."""
    if isinstance(reference, str) and _FINAL_ANSWER_MARK.search(reference):
        return reference.rpartition("####")[2].strip()
    return reference


# Questions about passages.


def _multi_hop_prompt(row: RowColumns) -> Any:
    """Put a row's passages before its question."""
    question = row.take("question")
    if not question:
        return question
    passages = numbered_passages(row.take("paragraphs", "context"))
    return f"{passages}Question: {question}"


# Programs with tests.


def _code_tests(row: RowColumns) -> Any:
    """Take the tests of APPS, TACO or DeepCoder. If they are JSON text, they stay so until they are run."""
    tests = row.take("input_output", "tests")
    metadata = row.peek("metadata")
    if tests and isinstance(metadata, dict) and metadata.get("func_name"):
        return {"tests": tests, "fn_name": metadata["func_name"]}
    return tests


def _livecodebench_tests(row: RowColumns) -> dict[str, Any]:
    """Take LiveCodeBench's tests. The private ones stay compressed until they are run: they are gigabytes."""
    tests = {name: row.take(name) for name in ("public_test_cases", "private_test_cases")}
    metadata = row.peek("metadata") or {}
    return tests | {"fn_name": metadata.get("func_name")}


def _livecodebench_prompt(row: RowColumns) -> Any:
    """Take a prompt that was added under one of the usual names, or else LiveCodeBench's problem."""
    return _plain_prompt(row) or _problem_in(row, "question_content")


def _leetcode_prompt(row: RowColumns) -> Any:
    """Take LeetCodeDataset's problem. Its `prompt` is only imports, and early versions have just `query`."""
    return _problem_in(row, "problem_description") or _problem_in(row, "query")


def _problem_in(row: RowColumns, column: str) -> Any:
    """Take the problem in a column, with its starter code."""
    problem = row.take(column)
    return whole_question(problem, column, row, once=True) if problem else problem


def _humaneval_prompt(row: RowColumns) -> str:
    """Ask for the function whose signature and docstring the row gives."""
    return f"Complete this Python function.\n\n```python\n{row.take('prompt')}```"


def _humaneval_tests(row: RowColumns) -> dict[str, Any]:
    """Take the tests, together with the prompt, because it defines helpers that some tests use."""
    return {"test": row.take("test"), "entry_point": row.take("entry_point"), "prompt": row.peek("prompt")}


def _mbpp_prompt(row: RowColumns) -> Any:
    """Take the task and add its first test, because only the tests name the function to write."""
    text = row.take("prompt", "text")
    if not text:
        return text
    first_test = row.peek("test_list")[0]
    return f"{text}\n\nYour code must pass this test:\n\n{first_test}"


def _mbpp_tests(row: RowColumns) -> dict[str, Any]:
    """Return the asserts and their setup."""
    tests = {name: row.peek(name) for name in ("test_list", "test_imports", "test_setup_code")}
    return {name: value for name, value in tests.items() if value}


# Issues in repositories.


def _issue(row: RowColumns) -> Any:
    """Take the text of the issue. R2E-Gym's `prompt` column is not used, because it holds the solution."""
    issue = row.take("problem_statement")
    if not issue:
        return issue
    return issue.strip().removeprefix("[ISSUE]").removesuffix("[/ISSUE]").strip()


def _issue_or_plain_prompt(row: RowColumns) -> Any:
    """Take the text of the issue, or else a prompt under one of the usual names."""
    return _issue(row) or _plain_prompt(row)


def _r2e_gym_repository(row: RowColumns) -> dict[str, Any]:
    """Take the image and the expected test results of an R2E-Gym row."""
    return _take_all(row, "docker_image", "expected_output_json", "shown_command")


def _swe_bench_repository(row: RowColumns) -> dict[str, Any]:
    """Take the image and the tests of a SWE-bench row."""
    return _take_all(
        row, "instance_id", "docker_image", "test_patch", "fail_to_pass", "pass_to_pass", "shown_command"
    )


def _own_repository(row: RowColumns) -> dict[str, Any]:
    """Take the columns that say where a user's own repository is, and how it is tested."""
    how_tested = _take_all(row, "test_command", "tests", "test_patch", "shown_command")
    how_set_up = _take_all(row, "folder", "image", "path", "setup", "hidden", "protected")
    return how_tested | how_set_up


def _take_all(row: RowColumns, *names: str) -> dict[str, Any]:
    """Take each of these columns, and return those that are not empty, with JSON text parsed."""
    values = {}
    for name in names:
        value = row.take(name)
        if value not in (None, ""):
            values[name] = parse_json_cell(value)
    return values


SHAPES = [
    RowShape("verl", {"reward_model"}, _plain_prompt, _verl_reference),
    RowShape("R2E-Gym", {"docker_image", "expected_output_json"}, _issue, _r2e_gym_repository),
    RowShape("SWE-bench", {"instance_id", "test_patch", "fail_to_pass"}, _issue, _swe_bench_repository),
    RowShape("repository", {"test_command"}, _issue_or_plain_prompt, _own_repository),
    RowShape(
        "LeetCodeDataset", {"test", "entry_point", "problem_description"}, _leetcode_prompt, _humaneval_tests
    ),
    RowShape("LeetCodeDataset", {"test", "entry_point", "query", "meta"}, _leetcode_prompt, _humaneval_tests),
    RowShape("HumanEval", {"test", "entry_point"}, _humaneval_prompt, _humaneval_tests),
    RowShape("MBPP", {"test_list"}, _mbpp_prompt, _mbpp_tests),
    RowShape("APPS", {"input_output"}, _plain_prompt, _code_tests),
    RowShape("DeepCoder", {"tests"}, _plain_prompt, _code_tests),
    RowShape(
        "LiveCodeBench",
        {"question_content", "public_test_cases", "private_test_cases"},
        _livecodebench_prompt,
        _livecodebench_tests,
    ),
    RowShape("HotpotQA", {"context", "supporting_facts"}, _multi_hop_prompt, _plain_reference),
    RowShape("MuSiQue", {"paragraphs", "question"}, _multi_hop_prompt, _plain_reference),
    RowShape("usual columns", set(), _plain_prompt, _plain_reference),
]
"""In order of precedence. The last needs no columns, so every row has a shape."""
