"""The command line of a benchmark that makes one launch for each of its cases."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Case = TypeVar("Case")
Figures = dict[str, Any]


def run_chosen_case(
    module: str,
    description: str | None,
    cases: Mapping[str, Case],
    launch: Callable[[Case, Path, list[str]], Figures],
) -> tuple[Case, Figures]:
    """Launch the case that `--case` names, print its figures, and return both.

    Without that flag, run `module` for each case in a process of its own, and exit.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", choices=list(cases), help="default: all")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    parser.add_argument("overrides", nargs="*", help="more settings for each launch")
    arguments = parser.parse_args()

    if not arguments.case:
        command = [sys.executable, "-m", module, *sys.argv[1:], "--case"]
        exit_codes = [subprocess.run([*command, name], check=False).returncode for name in cases]
        sys.exit(any(exit_codes))

    case = cases[arguments.case]
    with tempfile.TemporaryDirectory() as temporary:
        figures = launch(case, Path(arguments.keep or temporary, arguments.case), arguments.overrides)
    print(json.dumps({arguments.case: figures}))
    return case, figures
