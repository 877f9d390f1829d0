"""From a command line to a finished run."""

import asyncio
import logging
import os
import shlex
import sys
from collections.abc import Sequence

import yaml

from rlvr.config import Config, validate
from rlvr.errors import RunError
from rlvr.plan import Plan
from rlvr.runs.changes import without_secrets
from rlvr.template import Template
from rlvr.tracking.terminal import logging_to

log = logging.getLogger(__name__)

DISK_FULL = ("No space left on device", "Disk quota exceeded")


def launch(package: str | None, arguments: Sequence[str] | None = None) -> int:
    """Run a template, and return the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with logging_to():
            template = Template.find(package)
            overrides = [argument for argument in arguments if argument not in ("-h", "--help")]
            config = validate(template.compose(overrides))
            if len(overrides) < len(arguments):
                print(_help(template, config))
            else:
                _run_here(Plan.make(config, template))
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        command = shlex.join(["python", "-m", f"{package}.launch", *arguments])
        print(f"Stopped. To resume, run the same command again:\n  {command}", file=sys.stderr)
        return 130
    return 0


def _run_here(plan: Plan) -> None:
    """Train in this process."""
    from rlvr.loop import train
    from rlvr.run import Run

    run = Run(plan)
    try:
        with plan.claim(), logging_to(plan.directory.logs / "run.log"):
            asyncio.run(train(run))
    except Exception as error:
        if not _is_disk_full(error):
            raise
        raise RunError(
            f"The disk of {plan.directory.path} is full. Its checkpoints are whole: "
            "free some space or lower checkpoint.keep_last, and run the same command again."
        ) from error


def _is_disk_full(error: BaseException | None) -> bool:
    """Look for a full disk among an error's causes; torch and safetensors wrap it in errors of their own."""
    return error is not None and (
        any(text in str(error) for text in DISK_FULL) or _is_disk_full(error.__cause__ or error.__context__)
    )


def _help(template: Template, config: Config) -> str:
    """Return the usage, with every key at the value that it would have."""
    experiments = ", ".join(sorted(path.stem for path in template.folder.glob("experiment/*.yaml")))
    return (
        f"usage: python -m {template.package}.launch [experiment=NAME] [key=value ...]\n\n"
        f"Experiments: {experiments or 'none'}\n\n"
        + yaml.safe_dump(without_secrets(config.model_dump()), sort_keys=False, allow_unicode=True)
    )
