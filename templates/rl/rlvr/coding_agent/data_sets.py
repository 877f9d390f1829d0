"""Describe the rows of R2E-Gym and SWE-bench as repositories, each inside its own image."""

import shlex
from typing import Any

from pydantic import ValidationError

from .outputs import COLOUR
from .repositories import NOT_FOUND, Spec, patched_files

R2E_SECRETS = [
    "/r2e_tests",
    "r2e_tests",
    "run_tests.sh",
    "expected_test_output.json",
    "execution_result.json",
    "parsed_commit.json",
    "modified_files.json",
    "modified_entities.json",
    "syn_issue.json",
]
"""The files in R2E-Gym's images that would give the tests or the fix away."""


def repository_of(reference: Any) -> Spec | None:
    """Return the repository that a task's reference describes, or None if it is a problem's tests."""
    if not isinstance(reference, dict):
        return None
    if "expected_output_json" in reference:
        return _r2e_gym(reference)
    if "fail_to_pass" in reference:
        return _swe_bench(reference)
    if "test_command" not in reference:
        return None

    try:
        return Spec(**reference)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"a task's `{first['loc'][0]}` is wrong ({first['msg']}). See README.md") from None


def _r2e_gym(row: dict[str, Any]) -> Spec:
    """Describe a row of R2E-Gym, whose tests and their script are in the image."""
    passing = [name for name, status in row["expected_output_json"].items() if status == "PASSED"]
    return Spec(
        image=_pulled(row["docker_image"]),
        setup="export PATH=/testbed/.venv/bin:$PATH",
        test_command=f"cp -R /r2e_tests . || exit {NOT_FOUND}; bash run_tests.sh",
        tests=[COLOUR.sub("", name).partition(" - ")[0] for name in passing],
        shown_command=row.get("shown_command", ""),
        hidden=R2E_SECRETS,
    )


def _swe_bench(row: dict[str, Any]) -> Spec:
    """Describe a row of SWE-bench, whose tests come as a patch."""
    name = row["instance_id"].lower()
    targets = [file for file in patched_files(row["test_patch"]) if file.endswith(".py")]

    if name.startswith("django__"):
        runner = "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1"
        # Django's runner takes modules, not files.
        targets = [file.removeprefix("tests/").removesuffix(".py").replace("/", ".") for file in targets]
    elif name.startswith("sympy__"):
        runner = "python bin/test -C --verbose"
    else:
        runner = "python -m pytest -rA"

    published_image = f"sweb.eval.x86_64.{name.replace('__', '_1776_')}"  # SWE-bench names its images so.
    return Spec(
        image=_pulled(row.get("docker_image") or published_image),
        setup="source /opt/miniconda3/bin/activate testbed",
        test_patch=row["test_patch"],
        test_command=f"{runner} {shlex.join(targets)}",
        tests=[*row["fail_to_pass"], *row.get("pass_to_pass", [])],
        passing_at_first=row.get("pass_to_pass", []),
        shown_command=row.get("shown_command", ""),
    )


def _pulled(image: str) -> str:
    """Name the file that `apptainer pull` makes of a Docker image."""
    name, _, tag = image.rpartition("/")[2].partition(":")
    return f"{name}_{tag or 'latest'}.sif"
