"""`rlvr status`: say how a run or a sweep is doing. It only reads, so it is safe on a live run."""

import logging
from pathlib import Path

from rlvr.cluster import slurm
from rlvr.cluster.logs import log_tail
from rlvr.runs.checkpoints import saved_steps
from rlvr.runs.directory import RunDirectory, find_runs
from rlvr.runs.status import Status
from rlvr.tracking.reading import read_metrics, whole_lines

log = logging.getLogger(__name__)

POLL_SECONDS = 2
"""How often a command that waits for a run looks at it."""
SHOWN_METRICS = {
    "reward": "reward {:.3f}",
    "eval_loss": "held-out loss {:.3f}",
    "eval_accuracy": "accuracy {:.1%}",
    "seconds": "{:.0f} s a step",
}


def status(run: Path) -> None:
    """Print each run's state, job and progress."""
    for directory in find_runs(run):
        log.info(describe(directory, Status.observe(directory)))


def describe(directory: RunDirectory, status: Status) -> str:
    """Describe a run: a line with its state, and the details indented under it."""
    headline = f"{directory.path}: {status.state}"
    if status.job:
        headline += f", job {status.job.id}"
    parts = [headline, status.detail, *status.warnings]

    if status.state != "new":
        parts.append(_progress(directory))

    if status.is_live and status.children and slurm.available():
        for job, entry in slurm.queue(status.children).items():
            if entry.where not in ("Dependency", "BeginTime"):  # Those are the reaper and the shrinker.
                parts.append(f"its job {job}: {entry}")

    if status.state == "died":
        parts.append("It was killed or cancelled before it could say why. The same command resumes it.")
        if status.job:
            parts.append(log_tail(Path(status.job.log)))
    elif status.job:
        parts.append(f"log: {status.job.log}")

    text = "\n".join(part for part in parts if part)
    return text.replace("\n", "\n  ")


def _progress(directory: RunDirectory) -> str:
    """Say in one line how far the run is, with its newest metrics and its newest checkpoint."""
    # Not every line has every metric, so each is taken from the last line that has it.
    latest = {}
    for line in read_metrics(directory):
        latest.update(line)
    metrics = [text.format(latest[name]) for name, text in SHOWN_METRICS.items() if name in latest]

    config = directory.stored_config()
    if config["eval"]["only"]:
        evaluated = sum(1 for _ in whole_lines(directory.path / "episodes" / "eval.jsonl.gz"))
        return ", ".join([f"{evaluated} tasks evaluated", *metrics])

    step = f"step {latest.get('step', 0)} of {config['train']['steps']}"
    saved = saved_steps(directory.checkpoints)
    checkpoint = f"saved at step {saved[-1]}" if saved else "not saved yet"
    return ", ".join([step, *metrics, checkpoint])
