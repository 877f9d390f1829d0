import json

import pytest

from rlvr import Episode, Task
from templates.rl.rlvr.grpo.reward import correct_number
from templates.rl.rlvr.grpo.tasks import number_lookup


@pytest.mark.parametrize(
    ("response", "reference", "reward"),
    [
        ("Jack's number is 72.", "72", 1),
        ("72, or 61", "72", 0),
        ("61 or 72", "72", 0),
        ("43, 75, 61, and 72.", "72", 0),
        ("43\n75\n72", "72", 0),
        ("48 + 24 = 72\n72", "72", 1),
        ("", "72", 0),
        ("The total is $12,450.", "12450", 1),
        ("It is 36, all told, I think.", 36, 1),
        ("#### -7", "7", 0),
        ("-$7", "-7", 1),
        ("pages 3-7", "7", 1),
        (r"\boxed{1{,}080.00}", "1,080", 1),
        ("0.00001", 1e-05, 1),
        ("about .5", "5", 0),
    ],
)
def test_reward(response, reference, reward):
    assert correct_number(Task("?", reference), Episode(response=response)) == reward


@pytest.mark.parametrize("reference", [r"\frac{1}{2}", "3/2", "two"])
@pytest.mark.parametrize("outcome", ["finished", "truncated"])
def test_reward_does_not_guess_at_a_reference_that_is_no_plain_number(reference, outcome):
    with pytest.raises(ValueError, match="no plain number"):
        correct_number(Task("?", reference), Episode(response="2", outcome=outcome))


def test_reward_accepts_every_gsm8k_solution(gsm8k):
    for line in (gsm8k / "test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        assert correct_number(Task("?", solution.split("#### ")[1]), Episode(response=solution)) == 1


def test_generated_tasks_are_distinct_and_right():
    tasks = list(number_lookup())
    assert len({task.id for task in tasks}) == 2000
    assert all(f"{task.prompt.split()[-2][:-2]}={task.reference}" in task.prompt for task in tasks)
