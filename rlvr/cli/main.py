"""Read the command line, and call the command."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from rlvr.cli.doctor import doctor
from rlvr.cli.new import new, templates
from rlvr.cli.status import status, stop
from rlvr.errors import RunError
from rlvr.tracking.terminal import logging_to


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `rlvr`, and return the exit status."""
    parser = argparse.ArgumentParser(prog="rlvr", description="Reinforcement learning from templates.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("new", help="copy a template to edit")
    command.add_argument("template", choices=sorted(templates()))
    command.add_argument("folder", type=Path, help="a new folder; `python -m FOLDER.launch` then runs it")
    command.set_defaults(function=new)

    command = commands.add_parser("doctor", help="check SLURM, GPUs and wrappers")
    command.add_argument("overrides", nargs="*", help="as for a launch, such as compute=killarney/l40s_1x")
    command.add_argument("--job", action="store_true", help="also train for three steps, and wait for that")
    command.set_defaults(function=doctor)

    command = commands.add_parser("status", help="show the jobs and progress of a run or sweep")
    command.add_argument("run", type=Path, help="its directory")
    command.set_defaults(function=status)

    command = commands.add_parser("stop", help="save and end a run or sweep")
    command.add_argument("run", type=Path, help="its directory")
    command.add_argument("--wait", type=float, default=900, help="seconds to allow for saving (default: 900)")
    command.set_defaults(function=stop)

    options = vars(parser.parse_args(arguments))
    try:
        with logging_to():
            options.pop("function")(**options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    return 0
