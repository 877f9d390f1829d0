"""From a command line to a run: here, on SLURM, or one for each point of a sweep."""

import asyncio
import gc
import json
import logging
import os
import shlex
import sys
from collections.abc import Sequence

from rlvr.cluster.config import expand_path
from rlvr.config.schema import Config, config_keys, validate
from rlvr.config.template import Template
from rlvr.errors import RunError
from rlvr.launch.driver import run_here
from rlvr.launch.estimate import Presets
from rlvr.launch.sizes import at_size, usable_sizes
from rlvr.launch.submit import check_fit, dry_run, rlvr_command, submit
from rlvr.launch.sweep import Sweep
from rlvr.runs.changes import without_secrets
from rlvr.runs.status import Status
from rlvr.runtime.plan import Plan
from rlvr.runtime.run_paths import directory_of
from rlvr.tracking.terminal import logging_to
from rlvr.utils.exits import exit_as_error

log = logging.getLogger(__name__)

HELP_FLAGS = {"-h", "--help"}
MULTIRUN_FLAGS = {"-m", "--multirun"}
EXIT_INTERRUPTED = 130
"""What a shell reports after Ctrl-C."""
CACHE_FOLDERS = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets", "HF_XET_CACHE": "xet"}
"""The variables that place Hugging Face's caches, each with its folder on scratch."""


def launch(package: str | None, arguments: Sequence[str] | None = None) -> int:
    """Run a template as its `launch.py` does.

    Args:
        package: The template's package, such as `templates.sft`.
        arguments: Hydra overrides, `--help` or `--multirun`. Left out, those of this process.

    Returns:
        The exit status. A `RunError` is printed without a traceback, and gives 1.
    """
    if arguments is None:
        arguments = sys.argv[1:]
    overrides = [argument for argument in arguments if argument not in HELP_FLAGS | MULTIRUN_FLAGS]

    try:
        with logging_to(), exit_as_error():
            template = Template.find(package)
            if HELP_FLAGS.intersection(arguments):
                print(_help(template, validate(template.compose(overrides))))
            elif MULTIRUN_FLAGS.intersection(arguments):
                _start_sweep(Sweep.expand(template, overrides), template)
            else:
                start(validate(template.compose(overrides)), template, overrides=overrides)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        command = shlex.join(["python", "-m", f"{package}.launch", *arguments])
        print(f"Stopped. To resume, run the same command again:\n  {command}", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0


def start(
    config: Config, template: Template, lane: str | None = None, *, overrides: Sequence[str] | None = None
) -> None:
    """Start one run: in this process, as a SLURM job, or as a dry run.

    Args:
        config: The run's validated config.
        template: The template that it was composed from.
        lane: In a sweep, the SLURM job name. Jobs that share one run one after another.
        overrides: The command line. With it, a run that does not fit is told which other preset would.
    """
    _set_up_downloads(config)
    presets = Presets(template, overrides)
    if config.dry_run:
        dry_run(config, template, presets, lane)
        _check_smallest_size(config, template)
        return

    check_fit(config, template, presets)
    _check_smallest_size(config, template)
    if config.compute.scheduler == "slurm":
        submit(config, template, lane)
    else:
        run_here(Plan.make(config, template))


def _check_smallest_size(config: Config, template: Template) -> None:
    """Refuse a `compute.min_gpus` on which the run would not fit."""
    sizes = usable_sizes(config)
    if not sizes:
        return
    try:
        check_fit(at_size(config, sizes[-1]), template, Presets(template, None))
    except RunError as error:
        raise RunError(
            f"Raise compute.min_gpus, which allows {sizes[-1].ranks} GPU(s). With those: {error}"
        ) from error


def _start_sweep(sweep: Sweep, template: Template) -> None:
    """Start each run that is not under way. One that cannot start does not hold the others back."""
    if not any(config.dry_run for config in sweep.runs.values()):
        sweep.record()

    failed = []
    for number, (name, config) in enumerate(sweep.runs.items()):
        log.info(f"Run {number + 1} of {len(sweep.runs)}: {name}")
        try:
            if not config.dry_run:
                status = Status.observe(directory_of(config, template))
                if status.is_live:
                    log.info(f"It is already {status.state}.")
                    continue
            start(config, template, sweep.lane(number, config), overrides=sweep.overrides[name])
        except RunError as error:
            log.warning(f"error: {error}")
            failed.append(name)
        gc.collect()  # A local run's models are in reference cycles, and the next run needs their memory.

    log.info(f"Follow the sweep with: {rlvr_command()} status {shlex.quote(str(sweep.folder))}")
    if failed:
        raise RunError(f"{len(failed)} of {len(sweep.runs)} runs failed, as shown above: {', '.join(failed)}")


def _set_up_downloads(config: Config) -> None:
    """Turn the hub's telemetry off, and put its caches on scratch unless the user has chosen a place."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not config.compute.scratch:
        return

    scratch = expand_path(config.compute.scratch)
    if scratch.is_dir() and "HF_HOME" not in os.environ:
        # The caches move one by one, since moving HF_HOME would hide the user's token.
        for variable, folder in CACHE_FOLDERS.items():
            os.environ.setdefault(variable, str(scratch / "rlvr" / "cache" / folder))


def _help(template: Template, config: Config) -> str:
    """Return the usage, and every key with its meaning and the value that it would have."""
    lines = [
        f"usage: python -m {template.package}.launch [experiment=NAME] [compute=PRESET] [key=value ...]\n",
        f"Experiments: {', '.join(template.choices('experiment')) or 'none'}",
        f"Benchmarks: {', '.join(template.choices('benchmark'))}",
        f"Algorithms: {', '.join(template.choices('algorithm'))}",
        f"Presets: {', '.join(template.choices('compute'))}",
        "-m or --multirun makes a run for each combination of values, as in seed=0,1 train.lr=1e-6,3e-6.\n",
    ]

    values = without_secrets(config.model_dump())
    for key, field in config_keys().items():
        value = values
        for name in key.split("."):
            value = value[name]
        lines.append(f"{key}: {json.dumps(value, ensure_ascii=False)}\n    {field.description}")
    return "\n".join(lines)
