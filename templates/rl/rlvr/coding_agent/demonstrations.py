"""Write demonstrations of small repairs, for the `sft` template."""

import argparse
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from .environment import opening
from .problems import SOLUTION, listing
from .reports import Report
from .tasks import KINDS, TASKS, Bug, bugs, function_of


def demonstrations(kinds: int = 4) -> Iterator[tuple[Bug, list[dict[str, Any]]]]:
    """Yield bugs of the first `kinds` kinds, each with a conversation that mends it. RL gets the other kinds.

    In one of four, the first edit keeps the bug. That edit's weight is 0, so only the recovery is learnt.
    """
    config = OmegaConf.load(Path(__file__).with_name("config.yaml"))
    unused_by_rl = islice(bugs(), TASKS, None)
    chosen = (bug for bug in unused_by_rl if bug.kind < kinds)

    for number, bug in enumerate(chosen, start=1):
        files = bug.task.metadata["files"]
        messages = opening(bug.task, config.agent.instructions, listing(files))
        if number % 4 == 0:
            messages.append(_edit(files[SOLUTION]) | {"weight": 0})
            messages.append({"role": "user", "content": f"Edited {SOLUTION}.\n{_report(bug)}"})
        messages.append(_edit(bug.mended))
        yield bug, messages


def _edit(program: str) -> dict[str, Any]:
    """Make the reply that writes a program."""
    return {"role": "assistant", "content": f'<edit path="{SOLUTION}"><code>{program.rstrip()}</code></edit>'}


def _report(bug: Bug) -> str:
    """Say what the environment would of the broken program, with half of the tests held back."""
    tests = bug.task.reference
    name = tests["fn_name"]
    broken = function_of(bug.task.metadata["files"][SOLUTION], name)
    shown = len(tests["inputs"]) // 2

    failures = []
    for (argument,), expected in zip(tests["inputs"][:shown], tests["outputs"][:shown], strict=True):
        result = broken(argument)
        if result != expected:
            failures.append(f"{name}({argument}) gave {result}, expected {expected}")
    return Report(share=0, shown_pass=False, shown_count=shown - len(failures), details=failures[0]).text


def main() -> None:
    """Write a JSONL file with a row of `messages` for each demonstration."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the JSONL file to write")
    parser.add_argument(
        "--kinds", type=int, default=4, choices=range(1, len(KINDS) + 1), help="of bug to show"
    )
    options = parser.parse_args()

    rows = [json.dumps({"messages": messages}) + "\n" for _, messages in demonstrations(options.kinds)]
    try:
        options.file.write_text("".join(rows))
    except OSError as error:
        parser.error(f"cannot write {options.file} ({error.strerror}). Choose another place.")
    print(f"Wrote {len(rows)} demonstrations to {options.file}.")


if __name__ == "__main__":
    main()
