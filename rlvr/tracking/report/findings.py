"""The findings at the top of the report: what a run's metrics say, in plain words, and what to try.

A user's own loop decides what a step does, so a line may lack any metric. A check without its metrics is
skipped.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from rlvr.tracking.report.changes import Change, in_evaluation, in_training, share_in_evaluation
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
# Changes through a run that are smaller than these are no findings, however clear they are.
LEAST_CHANGE_OF_SHARE = 0.1
LEAST_LENGTH_FACTOR = 1.5

ENDINGS = {
    "truncated_share": ("More replies are cut off", "raise rollout.max_new_tokens"),
    "outcome/turn_limit": ("More episodes run out of turns", "raise rollout.max_turns"),
    "outcome/token_limit": ("More episodes run out of tokens", "raise rollout.max_episode_tokens"),
    "outcome/malformed": ("More replies are malformed", "lower train.lr"),
}
"""The shares of episodes that should not rise. Each has a title, and a cure if the reward is not at fault."""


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
        found += _drifts(rl_steps, lines, config)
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


def _drifts(steps: Sequence[Metrics], lines: Sequence[Metrics], config: dict[str, Any]) -> Iterator[Finding]:
    """Yield the changes through an RL run which suggest that it learns something other than its task."""
    yield from _rising_endings(steps, lines)
    yield from _length_drift(steps, lines)

    # Accuracy counts the rewards above a threshold, which says little about a reward model's.
    reward = config.get("reward") or {}
    if reward.get("_target_") != "model":
        yield from _reward_without_accuracy(steps, lines)


def _rising_endings(steps: Sequence[Metrics], lines: Sequence[Metrics]) -> Iterator[Finding]:
    """Yield a finding for each way not to finish that has become commoner, in training or in evaluation."""
    for name, (title, cure) in ENDINGS.items():
        changes = [in_training(steps, name)]
        changes += [share_in_evaluation(lines, prefix, name) for prefix in _set_prefixes(lines)]
        risen = [change for change in changes if change and change.rose_by(LEAST_CHANGE_OF_SHARE)]
        if risen:
            evidence = " ".join(change.describe(".0%") for change in risen)
            advice = f"See that the reward gives such episodes less than finished ones. If it does, {cure}."
            yield Finding("problem", title, f"{evidence} {advice}")


def _length_drift(steps: Sequence[Metrics], lines: Sequence[Metrics]) -> Iterator[Finding]:
    """Yield a finding if replies have grown much longer. It is only a note if more of them are right too."""
    changes = [in_training(steps, "response_length")]
    changes += [in_evaluation(lines, prefix, "response_length") for prefix in _set_prefixes(lines)]
    grown = [
        change for change in changes if change and change.rose_by((LEAST_LENGTH_FACTOR - 1) * change.before)
    ]
    if not grown:
        return

    evidence = " ".join(change.describe(".0f", " tokens") for change in grown)
    accuracies = [in_training(steps, "pass_rate")]
    accuracies += [share_in_evaluation(lines, prefix, "accuracy") for prefix in _set_prefixes(lines)]
    if any(change and change.rose_by(0) for change in accuracies):
        yield Finding("note", "Replies have grown longer", f"{evidence} More of them are right, too.")
    else:
        advice = "Read some. If they ramble, set algorithm.overlong_tokens, or add the reward `length`."
        yield Finding("problem", "Replies have grown longer, and no better", f"{evidence} {advice}")


def _reward_without_accuracy(steps: Sequence[Metrics], lines: Sequence[Metrics]) -> Iterator[Finding]:
    """Yield a finding if the reward has risen, and the accuracy in training or in evaluation has not."""
    reward = in_training(steps, "reward")
    pass_rate = in_training(steps, "pass_rate")
    if not reward or not pass_rate or not reward.rose_by(0):
        return

    # If noise alone keeps the accuracy's rise from being clear, it still explains that of the reward.
    if _has_stalled(pass_rate) and pass_rate.gain < reward.gain / 2:
        text = (
            f"The reward went from {reward.before:.3f} to {reward.after:.3f}, and the share of right answers "
            f"from {pass_rate.before:.0%} to {pass_rate.after:.0%}. "
            "The curves reward/NAME and the best episodes show what else is paid for."
        )
        yield Finding("problem", "The reward rises, and accuracy does not", text)
        return

    # An evaluation that is older than the last steps cannot show what they have learned.
    if not any("eval_accuracy" in line for line in lines[-RECENT_STEPS:]):
        return
    held_out = share_in_evaluation(lines, "eval_", "accuracy")
    if not held_out or not _has_stalled(held_out):
        return
    if pass_rate.gain - held_out.gain > max(held_out.noise, LEAST_CHANGE_OF_SHARE):
        advice = "The model may be learning the training tasks by heart, or a flaw of their reward."
        text = f"{pass_rate.describe('.0%')} {held_out.describe('.0%')} {advice}"
        yield Finding("problem", "Accuracy rises only in training", text)


def _has_stalled(accuracy: Change) -> bool:
    """Tell whether an accuracy has not clearly risen, although it had room to."""
    return not accuracy.rose_by(0) and accuracy.after <= SOLVED_PASS_RATE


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
    for prefix in _set_prefixes(lines):
        accuracy = share_in_evaluation(lines, prefix, "accuracy")
        if not accuracy:
            continue

        evaluated = [line for line in lines if f"{prefix}accuracy" in line]
        title = _accuracy_title(prefix)
        text = (
            f"From {accuracy.before:.1%} at step {evaluated[0]['step']} to {accuracy.after:.1%} "
            f"at step {evaluated[-1]['step']}, on {evaluated[-1][f'{prefix}episodes']} episodes."
        )
        if abs(accuracy.gain) <= accuracy.noise:
            yield Finding("note", f"{title} has not clearly moved", text)
        elif accuracy.gain > 0:
            yield Finding("good", f"{title} rose", text)
        else:
            yield Finding("problem", f"{title} fell", text)


def _set_prefixes(lines: Sequence[Metrics]) -> list[str]:
    """Return the prefix of each evaluation set's metrics: `eval_`, or `eval/NAME/`."""
    all_names = dict.fromkeys(name for line in lines for name in line)
    return [name.removesuffix("accuracy") for name in all_names if _is_accuracy(name)]


def _is_accuracy(name: str) -> bool:
    """Tell whether a metric is the accuracy on the main evaluation set, or on a named one."""
    return name == "eval_accuracy" or (name.startswith("eval/") and name.endswith("/accuracy"))


def _accuracy_title(prefix: str) -> str:
    """Name the accuracy of a set, given the prefix of its metrics: `eval_`, or `eval/NAME/`."""
    if "/" not in prefix:
        return "Accuracy"
    set_name = prefix.removeprefix("eval/").removesuffix("/")
    return f"Accuracy on {set_name}"
