"""The findings at the top of the report: what a run's metrics say, in plain words, and what to try.

A user's own loop decides what a step does, so a line may lack any metric. A check without its metrics is
skipped.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from rlvr.tracking.terminal import no_signal_advice
from rlvr.types import Metrics

RECENT_STEPS = 10
"""Problems are judged on the means over so many of the last steps."""

LARGEST_GAP = 0.1
"""bf16 rounding stays well under this `logprob_gap`; weights that were not reloaded, or mixed up, do not."""
SOLVED_PASS_RATE = 0.9
"""Above this, groups without spread and a low entropy mean success, and are no problem."""
MAX_NO_SIGNAL_SHARE = 0.8
MAX_TRUNCATED_SHARE = 0.5
MAX_FAILED_SHARE = 0.05
MAX_OVERRULED_SHARE = 0.2
MAX_IDLE_SHARE = 1 / 3
MAX_LOSS_OVER_BEST = 1.05
# Entropy has collapsed when it is under this value, and has fallen by this factor too.
COLLAPSED_ENTROPY = 0.1
COLLAPSE_FACTOR = 10


class Finding(NamedTuple):
    """A title, and the evidence with what to try."""

    kind: Literal["good", "note", "problem"]
    title: str
    text: str


def findings(lines: Sequence[Metrics], config: dict[str, Any], *, on_gpus: bool) -> list[Finding]:
    """Return a run's problems, and then how its evaluation has moved.

    Args:
        lines: The lines of `metrics.jsonl`.
        config: The run's stored config.
        on_gpus: Whether the run had GPUs, without which idle time is no finding.
    """
    if config.get("eval", {}).get("only") and lines:
        return list(_standalone_results(lines[-1]))
    if not any(line["step"] > 0 for line in lines):  # Step 0 has only the first evaluation.
        return [Finding("note", "No step has finished", "There is nothing to judge yet.")]

    found = []
    rl_steps = [line for line in lines if "reward" in line]
    if rl_steps:
        found += _problems(rl_steps, config, on_gpus=on_gpus)
    found += _accuracy_trends(lines)
    found += _held_out_loss(lines)
    return found or [Finding("good", "Nothing stands out", "No check found a problem.")]


def _problems(steps: Sequence[Metrics], config: dict[str, Any], *, on_gpus: bool) -> Iterator[Finding]:
    """Yield what is wrong with the last steps of an RL run."""
    recent = steps[-RECENT_STEPS:]
    period = f"In the last {len(recent)} steps" if len(recent) > 1 else "In the first step"
    means = {}
    for name in {name for step in recent for name in step}:
        means[name] = fmean(step[name] for step in recent if name in step)
    first_entropy = next((step["entropy"] for step in steps if "entropy" in step), None)

    yield from _learning_problems(means, first_entropy, period)
    yield from _grading_problems(means, config, period)
    if on_gpus:
        yield from _idle_gpus(means, config["rollout"])


def _learning_problems(means: Metrics, first_entropy: float | None, period: str) -> Iterator[Finding]:
    """Yield what keeps the policy from learning. `period` says which steps the means are of."""
    pass_rate = means.get("pass_rate", 0)
    truncated_share = means.get("truncated_share", 0)
    is_solved = pass_rate > SOLVED_PASS_RATE

    if means.get("no_signal_share", 0) > MAX_NO_SIGNAL_SHARE:
        advice = no_signal_advice({"pass_rate": pass_rate, "truncated_share": truncated_share})
        text = f"{period}, {means['no_signal_share']:.0%} of the groups had no spread in reward. {advice}"
        yield Finding("note" if is_solved else "problem", "No learning signal", text)

    if truncated_share > MAX_TRUNCATED_SHARE:
        text = f"{period}, {truncated_share:.0%} ran out of tokens. Raise rollout.max_new_tokens."
        yield Finding("problem", "Most answers are truncated", text)

    if _has_collapsed(first_entropy, means.get("entropy")) and not is_solved:
        text = f"It fell from {first_entropy:.2f} to {means['entropy']:.3f}"
        if "pass_rate" in means:
            text += f", with {pass_rate:.0%} right"
        advice = "Lower train.lr, or raise algorithm.clip_high or algorithm.kl_coef."
        yield Finding("problem", "Entropy has collapsed", f"{text}. {advice}")

    if means.get("logprob_gap", 0) > LARGEST_GAP:
        is_off_policy = bool(means.get("staleness"))
        advice = "Lower rollout.max_staleness or train.lr." if is_off_policy else "Run `rlvr doctor --job`."
        text = f"{period}, their log-probabilities were {means['logprob_gap']:.2f} apart. {advice}"
        yield Finding("problem", "The sampler and the trainer disagree", text)


def _has_collapsed(first_entropy: float | None, entropy: float | None) -> bool:
    """Tell whether the entropy is both low and far under that of the first step, if both are known."""
    if first_entropy is None or entropy is None:
        return False
    return entropy < min(COLLAPSED_ENTROPY, first_entropy / COLLAPSE_FACTOR)


def _grading_problems(means: Metrics, config: dict[str, Any], period: str) -> Iterator[Finding]:
    """Yield what is wrong with the rewards. `period` says which steps the means are of."""
    failed_share = _share(means, "failed_episodes", of="episodes")
    if failed_share > MAX_FAILED_SHARE:
        grader = "judge" if config["judge"]["model"] else "reward"
        text = (
            f"{period}, {failed_share:.0%} of the episodes got no score. The tracebacks are in logs/run.log."
        )
        yield Finding("problem", f"The {grader} or the agent is failing", text)

    disagreements = [name for name in means if name.startswith("reward/") and "judge_disagrees" in name]
    overruled_share = max((means[name] for name in disagreements), default=0)
    if overruled_share > MAX_OVERRULED_SHARE:
        text = f"{period}, it overruled {overruled_share:.0%} of the verifier's noes. Read some of those."
        yield Finding("problem", "The judge and the verifier disagree", text)


def _idle_gpus(means: Metrics, rollout_config: dict[str, Any]) -> Iterator[Finding]:
    """Yield a finding if some GPUs wait for too much of a step."""
    engine_idle = _share(means, "engine_idle_seconds", of="seconds")
    trainer_idle = _share(means, "trainer_idle_seconds", of="seconds")
    both_idle = engine_idle + trainer_idle - 1  # They must overlap by at least this much.

    if both_idle > MAX_IDLE_SHARE:
        advice = (
            "They wait for agents or grading. Make those faster, or overlap them with rollout.max_staleness."
        )
        yield _idle_finding("All GPUs", both_idle, advice)
    elif trainer_idle > MAX_IDLE_SHARE and not rollout_config["colocate"]:  # Colocated ones roll out then.
        yield _idle_finding(
            "The trainer's GPUs", trainer_idle, "Raise rollout.replicas or rollout.max_staleness."
        )
    elif engine_idle > MAX_IDLE_SHARE and rollout_config["replicas"]:
        yield _idle_finding(
            "The replicas", engine_idle, "Lower rollout.replicas, or raise rollout.max_staleness."
        )


def _share(means: Metrics, part: str, *, of: str) -> float:
    """Return one metric as a share of another, or 0 if either is missing."""
    if not means.get(of):
        return 0.0
    return means.get(part, 0) / means[of]


def _idle_finding(gpus: str, share: float, advice: str) -> Finding:
    """Say that some GPUs had no work."""
    return Finding("problem", "GPUs are idle", f"{gpus} had no work for {share:.0%} of each step. {advice}")


def _standalone_results(line: Metrics) -> Iterator[Finding]:
    """Yield what an evaluation without training found on each set."""
    prefixes = [name.removesuffix("accuracy_low") for name in line if name.endswith("accuracy_low")]
    for prefix in prefixes:
        metrics = {
            name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)
        }
        text = (
            f"The 95% interval is {metrics['accuracy_low']:.1%} to {metrics['accuracy_high']:.1%}, "
            f"on {metrics['episodes']} episodes, of which {metrics['truncated_share']:.0%} were cut off."
        )
        for name, value in metrics.items():
            if "@" in name:  # such as pass@8
                text += f" {name}: {value:.1%}."
        kind = "problem" if metrics["truncated_share"] > MAX_TRUNCATED_SHARE else "note"
        yield Finding(kind, f"{_accuracy_title(prefix)} is {metrics['accuracy']:.1%}", text)


def _held_out_loss(lines: Sequence[Metrics]) -> Iterator[Finding]:
    """Compare a supervised run's last evaluation with its first and its best."""
    evaluated = [line for line in lines if "eval_loss" in line]
    if len(evaluated) < 2:
        return
    first = evaluated[0]["eval_loss"]
    last = evaluated[-1]["eval_loss"]
    best, best_step = min((line["eval_loss"], line["step"]) for line in evaluated)

    if last > MAX_LOSS_OVER_BEST * best:
        text = f"It is {last:.3f}, and was {best:.3f} at step {best_step}. Lower train.steps or train.lr."
        yield Finding("problem", "Held-out loss is rising", text)
    elif last < first:
        yield Finding("good", "Held-out loss fell", f"From {first:.3f} to {last:.3f}.")
    else:
        yield Finding("note", "Held-out loss has not fallen", f"From {first:.3f} to {last:.3f}.")


def _accuracy_trends(lines: Sequence[Metrics]) -> Iterator[Finding]:
    """Compare each evaluation set's last accuracy with its first."""
    all_names = dict.fromkeys(name for line in lines for name in line)
    for name in filter(_is_accuracy, all_names):
        evaluated = [line for line in lines if name in line]
        episodes_name = name.removesuffix("accuracy") + "episodes"
        if len(evaluated) > 1 and episodes_name in evaluated[-1]:
            yield _accuracy_trend(name, evaluated[0], evaluated[-1])


def _accuracy_trend(name: str, first: Metrics, last: Metrics) -> Finding:
    """Say how the accuracy `name` moved between two lines. A change must be over two standard errors."""
    prefix = name.removesuffix("accuracy")
    before = first[name]
    after = last[name]
    episodes = last[f"{prefix}episodes"]
    standard_error = ((before * (1 - before) + after * (1 - after)) / max(1, episodes)) ** 0.5

    title = _accuracy_title(prefix)
    text = (
        f"From {before:.1%} at step {first['step']} to {after:.1%} at step {last['step']}, "
        f"on {episodes} episodes."
    )
    if abs(after - before) <= 2 * standard_error:
        return Finding("note", f"{title} has not clearly moved", text)
    if after > before:
        return Finding("good", f"{title} rose", text)
    return Finding("problem", f"{title} fell", text)


def _is_accuracy(name: str) -> bool:
    """Tell whether a metric is the accuracy on the main evaluation set, or on a named one."""
    return name == "eval_accuracy" or (name.startswith("eval/") and name.endswith("/accuracy"))


def _accuracy_title(prefix: str) -> str:
    """Name the accuracy of a set, given the prefix of its metrics: `eval_`, or `eval/NAME/`."""
    if "/" not in prefix:
        return "Accuracy"
    set_name = prefix.removeprefix("eval/").removesuffix("/")
    return f"Accuracy on {set_name}"
