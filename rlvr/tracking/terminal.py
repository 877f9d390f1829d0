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

RL_FIGURES = {
    "reward": "reward {:.3f}",
    "reward/cost": "cost {:.3f}",
    "multiplier": "multiplier {:.3f}",
    "loss": "loss {:+.4f}",
    "logprob_gap": "gap {:.1e}",
}
"""The metrics in a step's line, each with its form."""
SUPERVISED_FIGURES = {"loss": "loss {:.4f}", "accuracy": "accuracy {:.1%}"}


class _ConsoleHandler(logging.Handler):
    """Prints messages above the progress bars, as text and never as control codes."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one message."""
        text = "".join(map(_printable, record.getMessage()))
        with suppress(OSError):  # In a job the console is a file, and its disk may be full.
            console.print(text, style="yellow" if record.levelno >= logging.WARNING else None)


def _printable(character: str) -> str:
    """Return a character as it is, or its escape if a terminal would act on it."""
    if character.isprintable() or character == "\n":
        return character
    return repr(character)[1:-1]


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
        self._steps = steps
        self._ended = ended
        self._run_bar = self.bars.add_task("run", total=steps, completed=first_step, visible=bool(steps))
        self._seconds: types.Metrics = {}
        self._advised = False

    @contextmanager
    def phase(self, name: str) -> Iterator[types.Progress]:
        """Show and time one phase."""
        bar = self.bars.add_task(name, total=None)
        start = time.perf_counter()

        def progress(done: int, total: int) -> None:
            with suppress(KeyError):  # A thread may report after the phase has been abandoned.
                self.bars.update(bar, completed=done, total=total)

        try:
            yield progress
        finally:
            seconds = time.perf_counter() - start
            self._seconds[name] = self._seconds.get(name, 0.0) + seconds
            self.bars.remove_task(bar)
            self._ended(name, seconds)

    def seconds(self, *phases: str) -> types.Metrics:
        """Return the time that the phases have taken since they were last asked for."""
        return {f"{name}_seconds": self._seconds.pop(name, 0.0) for name in phases}

    def show_step(self, step: int, metrics: types.Metrics, own: types.Metrics | None = None) -> None:
        """Print a training step, and anything about it that needs the user's eye.

        Args:
            step: Its number.
            metrics: The library's. A loop decides which there are, as by updating only a critic.
            own: What the loop has logged.
        """
        self.bars.update(self._run_bar, completed=step)
        is_rl = "rollout_seconds" in metrics
        has_no_signal = metrics.get("no_signal_share") == 1
        has_no_scores = "episodes" in metrics and metrics.get("unscored_episodes") == metrics["episodes"]

        parts = [f"step {step:{len(str(self._steps))}}/{self._steps}"]
        for key, form in (RL_FIGURES if is_rl else SUPERVISED_FIGURES).items():
            if key == "reward" and has_no_scores:
                parts.append("no scores")
            elif key in metrics:
                parts.append(form.format(metrics[key]))
        parts += [f"{name} {value:.4g}" for name, value in (own or {}).items()]
        parts.append(_times(metrics) if is_rl else f"{metrics['seconds']:.1f} s")
        if has_no_signal:
            parts.append("no signal")
        log.info("  ".join(parts))

        too_long = metrics.get("prompts_too_long")
        if too_long:
            log.warning(
                f"{too_long} prompts grew past rollout.max_prompt_tokens, which ended their episodes."
            )
        if has_no_signal and "pass_rate" in metrics and not self._advised:
            self._advised = True
            log.warning(
                "No group had any spread in reward, so this step had no learning signal. "
                + no_signal_advice(metrics)
            )

    def show_eval(self, step: int, metrics: types.Metrics, name: str = "") -> None:
        """Print an evaluation. `name` is that of its set, unless it is the main one."""
        title = f"eval of {name}" if name else "eval"
        if self._steps:  # An evaluation without training has no step.
            title += f" at step {step}"
        result = _eval_loss(metrics) if "eval_loss" in metrics else _eval_accuracy(metrics)
        text = f"{title}: {result}  {metrics['eval_seconds']:.1f} s"

        at_k = [f"{key.removeprefix('eval_')} {value:.1%}" for key, value in metrics.items() if "@" in key]
        if at_k:
            text += "\n  " + "  ".join(at_k)
        log.info(text)


def _times(metrics: types.Metrics) -> str:
    """Show the seconds of an RL step, and of its phases."""
    phases = [f"{name} {metrics[f'{name}_seconds']:.1f}" for name in ("rollout", "update", "sync")]
    return f"{metrics['seconds']:.1f} s ({', '.join(phases)})"


def _eval_loss(metrics: types.Metrics) -> str:
    """Show a supervised evaluation. With preferences, it has the share that the model gets right."""
    text = f"loss {metrics['eval_loss']:.4f}"
    if "eval_accuracy" in metrics:
        text += f"  accuracy {metrics['eval_accuracy']:.1%}"
    return text


def _eval_accuracy(metrics: types.Metrics) -> str:
    """Show an evaluation by rollouts."""
    text = (
        f"accuracy {metrics['eval_accuracy']:.1%} "
        f"({metrics['eval_accuracy_low']:.1%} to {metrics['eval_accuracy_high']:.1%}) "
        f"on {metrics['eval_episodes']} episodes"
    )
    if metrics["eval_unscored_episodes"]:
        text += f" ({metrics['eval_unscored_episodes']} more got no score)"
    if metrics["eval_truncated_share"]:
        text += f", {metrics['eval_truncated_share']:.0%} cut off"
    if metrics["eval_reward"] != metrics["eval_accuracy"]:
        text += f", reward {metrics['eval_reward']:.3f}"
    return text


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
