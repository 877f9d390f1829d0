"""Strike runs with faults at random moments, and note what came of each. Nobody helps the runs."""

import random
import time
from itertools import pairwise
from typing import NamedTuple

from tests.faults.faults import FAULTS, RESTARTING
from tests.faults.subject import subject
from tests.tiny import SERVABLE, save_model

AT_ONCE = "two at once"
IN_RECOVERY = "one during recovery from another"
OUTCOMES = ("went on", "started again in place", "was requeued")
STEPS_PER_STRIKE = 8
PAUSE_SECONDS = 7
"""A step takes between 1 and 2 s, and up to 4 s more if the router has to move a straggler."""


class Strike(NamedTuple):
    kind: str
    """The fault's name, or how two are combined."""
    faults: tuple[str, ...]


class Result(NamedTuple):
    strike: Strike
    outcome: str
    seconds: float
    """From the first fault to the first step that the run finishes after any restart or pause."""


def one_round(rng):
    """Every fault alone, three pairs at once, and three pairs of which the second hits the recovery."""
    strikes = [Strike(name, (name,)) for name in FAULTS]
    for _ in range(3):
        # In the order of FAULTS, which aims last those that wait for a certain moment.
        pair = sorted(rng.sample(list(FAULTS), 2), key=list(FAULTS).index)
        strikes.append(Strike(AT_ONCE, tuple(pair)))

        first = rng.choice(RESTARTING)
        # A run keeps two checkpoints, so it outlasts the loss of one.
        second = rng.choice([name for name in FAULTS if not name == first == "damage checkpoint"])
        strikes.append(Strike(IN_RECOVERY, (first, second)))
    rng.shuffle(strikes)
    return strikes


def hit(run, strike, rng):
    """Carry a strike out. Return when it began, and for each of its faults what tells that it is over."""
    if strike.kind != IN_RECOVERY:
        hits = [FAULTS[name](run, rng) for name in strike.faults]
        if not all(hits):
            return None
        return time.monotonic(), [each() for each in hits]

    first, second = (Strike(name, (name,)) for name in strike.faults)
    drivers = run.processes("driver")
    first_hit = hit(run, first, rng)
    run.until(lambda: set(run.processes("driver")) - set(drivers))
    time.sleep(rng.uniform(0, 4))
    run.is_recovering = True
    second_hit = hit(run, second, rng)
    run.is_recovering = False
    return first_hit and second_hit and (first_hit[0], first_hit[1] + second_hit[1])


def suffer(run, strike, rng):
    """Strike a run, and wait until it has saved new steps. Return None if it finishes first."""
    time.sleep(rng.uniform(0, 3))
    run.check_nothing_saved_is_lost()
    before = run.attempt()
    struck = hit(run, strike, rng)
    if not struck:
        return None

    began, endings = struck
    if not run.until(lambda: all(is_over() for is_over in endings)) or not run.go_on():
        return None
    run.check_nothing_saved_is_lost()

    after = run.attempt()
    outcome = OUTCOMES[2] if after.restart > before.restart else OUTCOMES[after > before]
    return Result(strike, outcome, back_at(run.step_ends, began, after) - began)


def back_at(step_ends, began, last_attempt):
    """Return when the run finished its next step. Those before a restart or a long pause do not count."""
    back = min(seen for seen, attempt in step_ends if seen > began and attempt == last_attempt)
    for (earlier, _), (seen, _) in pairwise(step_ends):
        if seen - earlier > PAUSE_SECONDS:
            back = max(back, seen)
    return back


def campaign(folder, strikes, seed, real_vllm=False):
    """Yield each strike's result. A broken promise raises, and leaves its run in `folder`."""
    model, judge = (save_model(folder / name, **SERVABLE) for name in ("model", "judge"))
    rng = random.Random(seed)
    strikes = list(strikes)
    number = 0
    while strikes:
        number += 1
        planned = strikes[:20]
        nfs = any("stall files" in strike.faults for strike in planned) or rng.random() < 0.5
        setting = {"nodes": rng.choice([1, 2]), "staleness": rng.choice([0, 1]), "nfs": nfs}
        steps = 5 * (len(planned) * STEPS_PER_STRIKE // 5 + 8)  # whole epochs
        print(f"{folder.name}, run {number}: {setting}", flush=True)

        with subject(folder / str(number), model, judge, steps, **setting, real_vllm=real_vllm) as run:
            run.go_on()
            for strike in planned:
                result = suffer(run, strike, rng) if run.saved()[-1] < steps - 25 else None
                if not result:  # The next run gets it.
                    break
                strikes.pop(0)
                yield result
            run.finish()
