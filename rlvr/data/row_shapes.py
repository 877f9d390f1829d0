"""Where well-known data sets keep their prompts and references.

A shape is recognised by its columns. To support another data set, add a `RowShape` to `SHAPES`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from rlvr.data.columns import PROMPTS, REFERENCES, RowColumns, as_text, column_name, parse_json_cell

_FINAL_ANSWER_MARK = re.compile(r"(?<!#)####(?!#)[^\n]*\s*$")
"""Exactly four hashes, on the last line. On an earlier line they are a Markdown heading."""
_OPTION_NUMBER = re.compile(r"\d\d?")
_OPTION_LETTER = re.compile(r"\(?[A-Ja-j]\)?")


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
    """Take the question, with the input, starter code, options and context that are needed to answer it."""
    prompt = as_text(row.take(*PROMPTS))
    if not isinstance(prompt, str) or not prompt.strip():
        return prompt

    if row.used[-1].lower() == "instruction":  # Alpaca
        instruction_input = row.take("input")
        if instruction_input:
            prompt += f"\n\n{instruction_input}"

    starter_code = row.take("starter_code")
    if starter_code:
        prompt += f"\n\nStart from this code:\n\n```python\n{starter_code}\n```"

    options = _options(row)
    if options:
        prompt += "\n\n" + "\n".join(f"({letter}) {text}" for letter, text in options.items())

    context = row.peek("context") or row.peek("passage")
    if not context:
        return prompt
    if isinstance(context, list | dict):
        return f"{_numbered_passages(row)}Question: {prompt}"
    return f"{row.take('context', 'passage')}\n\n{prompt}"


def _plain_reference(row: RowColumns) -> Any:
    """Take the answer with its aliases. The number of a multiple-choice option becomes its letter."""
    if "answers" in row.available and "answer" not in row.available:
        reference = parse_json_cell(row.take_and_keep("answers"))
    else:
        reference = row.take_and_keep(*REFERENCES)

    if isinstance(reference, dict) and "text" in reference:  # SQuAD
        return reference["text"]

    choices = row.peek("choices")
    if isinstance(choices, dict) and reference in choices.get("label", ()):  # ARC
        return ascii_uppercase[choices["label"].index(reference)]

    if _OPTION_NUMBER.fullmatch(str(reference)):
        options = _options(row)
        if options:
            return _option_letter(reference, options)

    aliases = parse_json_cell(row.take("answer_aliases"))
    if aliases and reference:
        return [reference, *aliases]
    return final_answer(reference)


def _verl_reference(row: RowColumns) -> Any:
    """Take the reference from where verl's data sets keep it."""
    return row.take_path("reward_model.ground_truth")


def final_answer(reference: Any) -> Any:
    """Return what follows `####` in a worked solution like GSM8K's, and any other reference as it is."""
    if isinstance(reference, str) and _FINAL_ANSWER_MARK.search(reference):
        return reference.rpartition("####")[2].strip()
    return reference


# Multiple choice.


def _options(row: RowColumns) -> dict[str, Any]:
    """Return the options of a multiple-choice row by their letters. Any other row has none."""
    options = row.peek("choices") or row.peek("options")
    if options is None and _has_option_columns(row):
        options = []
        for letter in ascii_lowercase:
            if letter not in row.available:
                break
            options.append(row.metadata[row.available[letter]])

    if isinstance(options, dict):
        # ARC and CommonsenseQA list them under `text`. Others have a key for each letter.
        options = options.get("text") or list(options.values())
    if not isinstance(options, list):
        return {}
    return dict(zip(ascii_uppercase, options, strict=False))


def _has_option_columns(row: RowColumns) -> bool:
    """Tell whether a row has options in columns A, B, C. Unless the answer is a letter, they are operands."""
    if not row.available.keys() >= {"a", "b", "c"}:
        return False
    answers = [value for header, value in row.metadata.items() if column_name(header) in REFERENCES]
    return any(_OPTION_LETTER.fullmatch(str(answer)) for answer in answers)


def _option_letter(answer: Any, options: dict[str, Any]) -> str:
    """Return the letter of the option that a number stands for, as its index from 0 or as its value."""
    candidates = {letter for letter, option in options.items() if option == answer}
    index = int(answer)
    if index < len(options):
        candidates.add(ascii_uppercase[index])

    if len(candidates) != 1:
        raise ValueError(f"the answer {answer} may be any of {len(candidates)} options; write its letter")
    return candidates.pop()


# Questions about passages.


def _multi_hop_prompt(row: RowColumns) -> Any:
    """Put a row's passages before its question."""
    question = row.take("question")
    if not question:
        return question
    return f"{_numbered_passages(row)}Question: {question}"


def listed_passages(passages: Any) -> Any:
    """Turn the hub's export of passages, which has a list for each field, into (title, sentences) pairs."""
    if not isinstance(passages, dict):
        return passages
    titles = passages["title"]
    sentences = passages.get("sentences") or passages["content"]
    return list(zip(titles, sentences, strict=True))


def _numbered_passages(row: RowColumns) -> str:
    """Take a row's passages, and write each under a heading "Passage N:"."""
    passages = listed_passages(parse_json_cell(row.take("paragraphs", "context", "passage")))
    texts = [_passage_text(passage) for passage in passages]
    return "".join(f"Passage {number}:\n{text}\n\n" for number, text in enumerate(texts, 1))


def _passage_text(passage: Any) -> str:
    """Write a passage as its title and its text. Plain text stays as it is."""
    if isinstance(passage, str):
        return passage

    if isinstance(passage, dict):  # MuSiQue
        title = passage["title"]
        sentences = [passage.get("paragraph_text") or passage["text"]]
    else:  # HotpotQA and 2Wiki
        title = passage[0]
        sentences = passage[1]
    body = " ".join(map(str.strip, sentences))
    return f"{title}\n{body}"


# Programs with tests.


def _code_tests(row: RowColumns) -> Any:
    """Take the tests of APPS, TACO or DeepCoder. If they are JSON text, they stay so until they are run."""
    tests = row.take("input_output", "tests")
    metadata = row.peek("metadata")
    if tests and isinstance(metadata, dict) and metadata.get("func_name"):
        return {"tests": tests, "fn_name": metadata["func_name"]}
    return tests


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
    RowShape("HumanEval", {"test", "entry_point"}, _humaneval_prompt, _humaneval_tests),
    RowShape("MBPP", {"test_list"}, _mbpp_prompt, _mbpp_tests),
    RowShape("APPS", {"input_output"}, _plain_prompt, _code_tests),
    RowShape("DeepCoder", {"tests"}, _plain_prompt, _code_tests),
    RowShape("HotpotQA", {"context", "supporting_facts"}, _multi_hop_prompt, _plain_reference),
    RowShape("MuSiQue", {"paragraphs", "question"}, _multi_hop_prompt, _plain_reference),
    RowShape("usual columns", set(), _plain_prompt, _plain_reference),
]
"""In order of precedence. The last needs no columns, so every row has a shape."""
