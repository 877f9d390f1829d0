"""Read the command line, and call the command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr.cli.new import new, templates
from rlvr.errors import RunError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `rlvr`, and return the exit status."""
    parser = argparse.ArgumentParser(prog="rlvr", description="Reinforcement learning from templates.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("new", help="copy a template to edit")
    command.add_argument("template", choices=sorted(templates()))
    command.add_argument("folder", type=Path, help="a new folder; `python -m FOLDER.launch` then runs it")
    command.set_defaults(function=new)

    options = vars(parser.parse_args(arguments))
    try:
        options.pop("function")(**options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
