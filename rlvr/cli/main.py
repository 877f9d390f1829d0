"""Read the command line, and call the command.

Each command is a function whose parameters are named as its arguments are here.
"""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlvr.cli.check import check
from rlvr.cli.data import FORMS, data
from rlvr.cli.doctor import doctor
from rlvr.cli.evaluate import evaluate, try_task
from rlvr.cli.init import init
from rlvr.cli.new import new, templates
from rlvr.cli.report import report
from rlvr.cli.score import score
from rlvr.cli.status import status
from rlvr.cli.stop import stop
from rlvr.cli.upload import upload
from rlvr.errors import RunError
from rlvr.tracking.terminal import logging_to
from rlvr.utils.exits import exit_as_error

# As in a shell, a command that a signal ends exits with 128 plus the signal's number.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def make_parser() -> argparse.ArgumentParser:
    """Build the parser of all the commands."""
    parser = argparse.ArgumentParser(prog="rlvr", description="Reinforcement learning from templates.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("new", help="copy a template to edit")
    command.add_argument("template", choices=sorted(templates()))
    command.add_argument("folder", type=Path, help="a new folder; `python -m FOLDER.launch` then runs it")
    command.set_defaults(function=new)

    command = commands.add_parser("data", help="show how a file is read")
    command.add_argument("file", help="or a source in braces, such as '{hub: openai/gsm8k, config: main}'")
    command.add_argument("overrides", nargs="*", help="keys of the source, such as columns.prompt=Frage")
    command.add_argument(
        "--json", dest="as_json", action="store_true", help="print {id, messages, reference} for each task"
    )
    command.add_argument("--against", metavar="FILE", help="count the prompts that this file has too")
    command.add_argument(
        "--form",
        choices=FORMS,
        default="tasks",
        help="tasks (default); demonstrations for SFT; pairs for DPO or a scorer; labels for KTO; costs",
    )
    command.set_defaults(function=data)

    command = commands.add_parser("score", help="grade the replies in a file")
    command.add_argument("file", type=Path, help="rows of {response, reference}, and perhaps `correct`")
    command.add_argument(
        "--reward", required=True, help="a built-in reward, an import path, or a mapping in braces"
    )
    command.add_argument(
        "overrides", nargs="*", help="reward, grading, judge and sandbox keys, as for a launch"
    )
    command.set_defaults(function=score)

    command = commands.add_parser(
        "check", help="find tasks whose solution fails, or whose empty reply passes"
    )
    command.add_argument("target", help="a template; or with --reward, a file or a source in braces")
    command.add_argument(
        "overrides", nargs="*", help="as for a launch; for a file, as for `data` and `score`"
    )
    command.add_argument("--reward", help="what grades a file's tasks, as for `score`")
    command.add_argument(
        "--json", dest="as_json", action="store_true", help="print a line with the problems of each task"
    )
    command.set_defaults(function=check)

    command = commands.add_parser("try", help="roll out one episode, and show what would be trained")
    command.add_argument("template", help="a template's folder, or the name of a shipped one")
    command.add_argument("overrides", nargs="*", help="as for a launch")
    command.add_argument("--task", type=int, default=0, help="the number of a training task (default: 0)")
    command.set_defaults(function=try_task)

    command = commands.add_parser("eval", help="evaluate a model, a checkpoint or an endpoint")
    command.add_argument("template", help="a template's folder, or the name of a shipped one")
    command.add_argument(
        "overrides", nargs="*", help="as for a launch, such as model.name=RUN eval.samples=8"
    )
    command.set_defaults(function=evaluate)

    command = commands.add_parser("init", help="write presets and a user.yaml for this SLURM cluster")
    command.add_argument("-y", "--yes", action="store_true", help="write the files without asking")
    command.add_argument("--account", help="the only account to charge (default: yours, where it may go)")
    command.add_argument(
        "--partition",
        dest="partitions",
        action="append",
        default=[],
        metavar="NAME",
        help="use only this partition, even if it is hidden; it can be repeated",
    )
    command.add_argument("--scratch", metavar="FOLDER", help="for runs and downloads; all nodes must see it")
    command.add_argument(
        "--gpu-memory",
        action="append",
        default=[],
        metavar="GPU=GB",
        help="the memory of a GPU that SLURM does not tell, such as a100=80; it can be repeated",
    )
    command.set_defaults(function=init)

    command = commands.add_parser("doctor", help="check SLURM, GPUs, wrappers, the sandbox and Langfuse")
    command.add_argument("overrides", nargs="*", help="as for a launch, such as compute=killarney/l40s_1x")
    command.add_argument("--job", action="store_true", help="also train for three steps, and wait for that")
    command.set_defaults(function=doctor)

    command = commands.add_parser("status", help="show the jobs and progress of a run or sweep")
    command.add_argument("run", type=Path, help="its directory")
    command.set_defaults(function=status)

    command = commands.add_parser("report", help="write one HTML page about runs or sweeps")
    command.add_argument("runs", type=Path, nargs="+", metavar="run", help="a directory")
    command.add_argument("-o", "--output", type=Path, help="default: report.html in the first directory")
    command.set_defaults(function=report)

    command = commands.add_parser("upload", help="send a run or sweep to Langfuse and the trackers")
    command.add_argument("run", type=Path, help="its directory")
    command.add_argument("overrides", nargs="*", help="tracking keys, such as tracking.trackers=[wandb]")
    command.add_argument("--follow", action="store_true", help="keep sending until the run ends")
    command.set_defaults(function=upload)

    command = commands.add_parser("stop", help="save and end a run or sweep")
    command.add_argument("run", type=Path, help="its directory")
    command.add_argument("--wait", type=float, default=900, help="seconds to allow for saving (default: 900)")
    command.set_defaults(function=stop)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `rlvr`, and return the exit status."""
    options = _parse(arguments)
    function = options.pop("function")
    try:
        with logging_to(), exit_as_error():
            function(**options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python's flush at exit would fail on the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    return 0


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Return the command's function under `function`, and its arguments by name."""
    parser = make_parser()
    # argparse takes no positional argument after an option, so overrides that follow one are left over.
    known, left_over = parser.parse_known_args(arguments)
    options = vars(known)
    if left_over:
        if "overrides" not in options or any(item.startswith("-") for item in left_over):
            parser.error(f"unrecognized arguments: {' '.join(left_over)}")
        options["overrides"].extend(left_over)
    return options
