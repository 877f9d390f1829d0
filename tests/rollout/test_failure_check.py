"""`grading.max_failure_share`, where groups are handed over as they finish."""

import asyncio
from types import SimpleNamespace

import pytest

from rlvr.errors import RunError
from rlvr.rollout.collector import Collector
from rlvr.rollout.failure_check import FailureCheck
from rlvr.rollout.session import Sampling
from rlvr.rollout.survey import survey
from rlvr.types import Episode, Group, Task
from tests.engines.simulated import now, simulate

FAILED = Episode(outcome="failed", error="the agent raised")


class Timed(Collector):
    """A group fails at once, or takes a minute."""

    def __init__(self, fails=lambda draw: False):
        super().__init__(None, None, SimpleNamespace(max_failure_share=0.5))
        self.fails = fails

    async def group(self, draw, task, size, *_):
        await asyncio.sleep(0 if self.fails(draw) else 60)
        return Group(task, [FAILED if self.fails(draw) else Episode()] * size, draw)


def test_failures_count_among_their_own_rollout_and_are_told_once(warnings_log):
    failures = FailureCheck(Timed())
    failures.expect(range(4), 4)
    failures.expect(range(4, 8), 4)
    for draw in (0, 1, 4, 5):
        failures.note(draw, [FAILED])
    failures.check()

    failures.note(6, [FAILED])
    with pytest.raises(RunError, match="3 of 4 episodes failed: the agent raised"):
        failures.check()

    for draw in (2, 3, 7):
        failures.note(draw, [Episode()])
    failures.check()
    failures.check()
    assert warnings_log().count("episodes failed") == 1 and "2 of 4 episodes failed" in warnings_log()


def test_five_rollouts_in_a_row_are_counted_in_the_order_of_their_start():
    def finish(has_calls):
        failures = FailureCheck(Timed())
        for draw in range(10):
            failures.expect([draw], 1)
        for draw in sorted(range(10), key=has_calls):
            failures.note(draw, [Episode() if has_calls(draw) else Episode(outcome="no_calls", error="none")])
            failures.check()

    finish(lambda draw: draw % 2)
    with pytest.raises(RunError, match="No episode of 5 rollouts in a row"):
        finish(lambda draw: draw < 5)


async def survey_of(fails, got):
    tasks = SimpleNamespace(tasks=[Task("q")] * 101, samples=2, sampling=Sampling(1))
    await survey(Timed(fails), tasks, (), 0, 40, got.append, lambda *_: None)


def test_a_survey_goes_on_if_the_first_to_finish_have_failed():
    got = []
    simulate(survey_of(lambda draw: draw % 5 < 2, got))
    assert sorted(group.draw for group in got) == list(range(101))


def test_a_survey_with_too_many_failures_stops_without_waiting_for_the_others():
    async def main():
        with pytest.raises(RunError, match="of 40 episodes failed"):
            await survey_of(lambda draw: draw % 5 < 3, [])
        assert now() == 0

    simulate(main())


def test_a_few_groups_that_are_sampled_again_count_among_their_whole_step():
    def collect(number):
        tasks = dict.fromkeys(range(number), Task("q"))
        return simulate(Timed(lambda _: True).collect(tasks, 2, Sampling(1), 0, lambda *_: None, out_of=4))

    assert len(collect(2)) == 2
    with pytest.raises(RunError, match="6 of 8 episodes failed"):
        collect(3)
