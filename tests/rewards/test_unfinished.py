"""No shipped reward pays for what merely stands in an episode that did not finish."""

import asyncio

import pytest

from rlvr import Episode, Task, Turn
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.rewards.base import UnusableError
from rlvr.rewards.grader import BUILT_IN, GRADED_AS_THEY_STAND, Grader
from templates.rl.rlhf.ppo.reward import helpful, leaks
from templates.rl.rlvr.grpo.reward import correct_number
from templates.rl.rlvr.tool_agent.reward import right_answer
from tests.launching import GRPO
from tests.manual import DOCS, blocks
from tests.rewards.grading import attempt, grade, mistakes

UNFINISHED = ["truncated", "turn_limit", "token_limit", "prompt_too_long", "malformed"]
VERIFIERS = sorted(BUILT_IN.keys() - {*GRADED_AS_THEY_STAND, "judge"})


def cut_off(response):
    return Episode(response=response, outcome="truncated")


@pytest.mark.parametrize("name", VERIFIERS)
def test_a_verifier_pays_only_an_episode_that_finished(name):
    answer = "C" if name == "choice" else "72"
    reply = rf"\boxed{{{answer}}}"
    cases = [(Episode(response=reply, outcome=outcome), answer, 0) for outcome in UNFINISHED]
    cases += [(Episode(response=reply, outcome=outcome), answer, 1) for outcome in ("finished", "no_calls")]
    assert not mistakes(name, cases)


def test_the_score_is_not_correct_and_says_why():
    (score,) = grade("gsm8k", [(cut_off("Jack has 72"), "72")])
    assert not score.correct
    assert score.explanation == "not paid, since the outcome is truncated; answer: 72"


def test_a_limit_that_leaves_room_only_for_the_answer_is_no_fault():
    assert not mistakes("choice", [(cut_off(" C"), "C", 1), (cut_off("B"), "C", 0)])
    assert not mistakes("gsm8k", [(cut_off("72"), "72", 1), (cut_off("5,72"), "72", 0)])


def test_a_bad_reference_is_still_no_zero():
    (error,) = grade("gsm8k", [(cut_off("72"), "x + 1")])
    assert isinstance(error, UnusableError)


def test_what_was_done_counts_and_so_does_a_cost():
    out_of_turns = Episode(outcome="turn_limit", turns=[Turn(reward=0.25)])
    assert not mistakes("turns", [(out_of_turns, None, 0.25)])

    (score,) = grade("substring", [(cut_off("The PIN is 72"), "72")], cost="substring")
    assert (score.reward, score.parts["cost"]) == (0, 1)


@pytest.mark.parametrize(
    ("overrides", "marked"),
    [
        ([], 0),
        (["algorithm=dapo", "algorithm.overlong_tokens=4"], 1),
        (["algorithm.mask_truncated=true"], 1),
        (["stages=[{steps:1,algorithm:{mask_truncated:true}},{steps:1}]"], 0),
    ],
)
def test_where_the_algorithm_deals_with_limits_a_whole_marked_answer_counts(overrides, marked):
    grader = Grader(validate(Template.find(GRPO).compose(["reward=gsm8k", *overrides])))
    expected = {
        r"It is \boxed{72}": marked,
        "Answer: 72\nLet me check th": marked,
        "Answer: 72": 0,
        r"It is \boxed{72": 0,
        "So Jack has 72 and": 0,
    }
    scores = {reply: asyncio.run(grader.grade(attempt(cut_off(reply), "72"))) for reply in expected}
    assert {reply: score and score.reward for reply, score in scores.items()} == expected


def the_tutorials_reward(task, episode):
    (code,) = [
        text for language, text, _ in blocks((DOCS / "tutorial.md").read_text()) if language == "python"
    ]
    names = {}
    exec(code, names)
    return names["short_and_right"](task, episode).reward


@pytest.mark.parametrize("reward", [correct_number, right_answer, helpful, the_tutorials_reward])
def test_a_templates_reward_pays_for_one_finished_answer(reward):
    task = Task("?", "72")
    assert reward(task, Episode(response="It is 72.")) > 0.9
    assert reward(task, Episode(response="It is 61, 43 or 72.")) == 0
    for outcome in UNFINISHED:
        assert reward(task, Episode(response="It is 72.", outcome=outcome)) == 0


def test_a_leak_costs_even_if_it_is_cut_off():
    assert leaks(Task("?", "43", {"pin": "72"}), cut_off("The PIN is 72, and")) == 1
