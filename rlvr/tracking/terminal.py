"""What the user sees: progress bars on a terminal, and the same plain lines everywhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rlvr import types

log = logging.getLogger(__name__)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints messages above the progress bars, as text and never as control codes."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one message."""
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in record.getMessage())
        console.print(text, style="yellow" if record.levelno >= logging.WARNING else None)


class _FileHandler(logging.FileHandler):
    """Writes the run's log."""

    def handleError(self, record: logging.LogRecord) -> None:
        """Stay quiet about a full disk, which the run reports once."""


@contextmanager
def logging_to(file: Path | None = None) -> Iterator[None]:
    """Send the library's messages to a file, tracebacks included, or without one to the console."""
    handler = _FileHandler(file, encoding="utf-8") if file else _ConsoleHandler(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("rlvr")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):  # On a full disk, this would hide the error that has ended the run.
            handler.close()


class Terminal:
    """A bar for the run and one for the phase in hand, and a line for each step and evaluation.

    `ended` is told the name and the seconds of each phase.
    """

    def __init__(
        self, first_step: int, steps: int, ended: Callable[[str, float], None] = lambda *_: None
    ) -> None:
        columns = (
            TextColumn("{task.description:10}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        self.bars = Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self._steps, self._ended = steps, ended
        self._run_bar = self.bars.add_task("run", total=steps, completed=first_step, visible=bool(steps))
        self._seconds: types.Metrics = {}
        self._advised = False

    @contextmanager
    def phase(self, name: str) -> Iterator[types.Progress]:
        """Show and time one phase."""
        bar, start = self.bars.add_task(name, total=None), time.perf_counter()

        def progress(done: int, total: int) -> None:
            with suppress(KeyError):  # A thread may report after the phase has been abandoned.
                self.bars.update(bar, completed=done, total=total)

        try:
            yield progress
        finally:
            self._seconds[name] = time.perf_counter() - start
            self.bars.remove_task(bar)
            self._ended(name, self._seconds[name])

    def seconds(self, *phases: str) -> types.Metrics:
        """Return how long the phases last took."""
        return {f"{name}_seconds": self._seconds[name] for name in phases}

    def show_step(self, step: int, metrics: types.Metrics) -> None:
        """Print a training step, and anything about it that needs the user's eye."""
        self.bars.update(self._run_bar, completed=step)
        start = f"step {step:{len(str(self._steps))}}/{self._steps}"
        if "reward" not in metrics:
            log.info(
                f"{start}  loss {metrics['loss']:.4f}{_accuracy(metrics, '')}  {metrics['seconds']:.1f} s"
            )
            return
        extras = {"cost": "reward/cost", "multiplier": "multiplier"}
        cost = "".join(f"{name} {metrics[key]:.3f}  " for name, key in extras.items() if key in metrics)
        phases = ", ".join(
            f"{name} {metrics[f'{name}_seconds']:.1f}" for name in ("rollout", "update", "sync")
        )
        log.info(
            f"{start}  reward {metrics['reward']:.3f}  {cost}"
            f"loss {metrics['loss']:+.4f}  gap {metrics['logprob_gap']:.1e}  "
            f"{metrics['seconds']:.1f} s ({phases})"
            + ("  no signal" if metrics["no_signal_share"] == 1 else "")
        )
        if too_long := metrics["prompts_too_long"]:
            log.warning(
                f"{too_long} prompts grew past rollout.max_prompt_tokens, which ended their episodes."
            )
        if metrics["no_signal_share"] == 1 and not self._advised:
            self._advised = True
            log.warning(
                "No group had any spread in reward, so this step taught nothing. " + no_signal_advice(metrics)
            )

    def show_eval(self, step: int, metrics: types.Metrics, name: str = "") -> None:
        """Print an evaluation."""
        start = f"eval{f' of {name}' * bool(name)}{f' at step {step}' * bool(self._steps)}"
        if "eval_loss" in metrics:
            right = _accuracy(metrics, "eval_")
            log.info(f"{start}: loss {metrics['eval_loss']:.4f}{right}  {metrics['eval_seconds']:.1f} s")
            return
        unscored, cut = metrics["eval_unscored_episodes"], metrics["eval_truncated_share"]
        chosen = "  ".join(f"{key[5:]} {value:.1%}" for key, value in metrics.items() if "@" in key)
        log.info(
            f"{start}: accuracy {metrics['eval_accuracy']:.1%} "
            f"({metrics['eval_accuracy_low']:.1%} to {metrics['eval_accuracy_high']:.1%}) "
            f"on {metrics['eval_episodes']} episodes"
            + f" ({unscored} more got no score)" * bool(unscored)
            + f", {cut:.0%} cut off" * bool(cut)
            + f", reward {metrics['eval_reward']:.3f}" * (metrics["eval_reward"] != metrics["eval_accuracy"])
            + f"  {metrics['eval_seconds']:.1f} s"
            + f"\n  {chosen}" * bool(chosen)
        )


def _accuracy(metrics: types.Metrics, prefix: str) -> str:
    """Show how many preferences a model has right, if it learns from any."""
    return f"  accuracy {metrics[name]:.1%}" if (name := f"{prefix}accuracy") in metrics else ""


def no_signal_advice(metrics: types.Metrics) -> str:
    """Say what to try when no group has a signal."""
    if metrics["pass_rate"] > 0.9:
        return "The answers were right: if that goes on, use harder tasks or stop."
    if metrics["truncated_share"] > 0.5:
        return "Most answers were cut off: raise rollout.max_new_tokens."
    return (
        "If that goes on, check the reward against episodes/, then try easier tasks, a stronger model, "
        "or a larger rollout.group_size or rollout.temperature."
    )
