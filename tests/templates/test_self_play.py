"""The self-play template. A tiny model writes no sums, so its tokens are read as one."""

import json
import statistics

import pytest

from rlvr.cli.main import main
from rlvr.types import Episode, Task
from templates.rl.rlvr.self_play import roles
from tests.launching import assert_a_kill_changes_nothing, groups, metrics, train

SELF_PLAY = "templates.rl.rlvr.self_play"
FROM_TOKENS = """

def proposed_task(prompt, episode):
    token = episode.calls[0].sampled_ids[0]
    return solver_task(token % 5, 100) if token % 4 else None
"""
OPTIONS = [f"reward={__name__}.graded", "rollout.prompts_per_step=8", "data.train.count=50"]


def graded(task, episode):
    token = episode.calls[0].sampled_ids[0]
    if task.metadata["data_source"] == "solver":
        return float(token % 2)
    return 0.0 if token % 4 else roles.INVALID


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["new", "self_play", "duel"]) == 0
        patch.syspath_prepend(folder)
        with (folder / "duel/roles.py").open("a") as file:
            file.write(FROM_TOKENS)
        yield "duel"


@pytest.mark.parametrize(
    ("reply", "outcome", "answer"),
    [
        ("11 + 4", "finished", "15"),
        ("Here is one: 20+22 = 43.", "finished", "42"),
        ("11 + 4", "truncated", None),
        ("17 + 5", "finished", None),
        ("1.5 + 4", "finished", None),
        ("1 + 4.5", "finished", None),
        ("1 + 2 + 3", "finished", None),
        ("I like sums.", "finished", None),
    ],
)
def test_what_counts_as_a_proposal(reply, outcome, answer):
    task = roles.proposed_task(Task("", metadata={"example": "17 + 5"}), Episode([], reply, outcome))
    assert (task and task.reference) == answer


def test_proposals_are_paid_by_the_solvers_pass_rate_and_compared_only_with_each_other(tiny, tmp_path, copy):
    held_out = tmp_path / "held.jsonl"
    held_out.write_text(json.dumps({"prompt": roles.solver_task(0, 100).prompt, "answer": 100}))
    options = [*OPTIONS, f"data.eval={held_out}", "eval.limit=0", "rollout.max_staleness=1"]
    run = train(tiny(), tmp_path / "run", *options, "algorithm=dr_grpo", template=copy)

    seen = set()
    for step in range(1, 5):
        of_step = [group for group in groups(run) if group["step"] == step]
        proposals = [episode for group in of_step[:2] for episode in group["episodes"]]
        solutions = {int(group["task"]["reference"]) - 100: group["episodes"] for group in of_step[2:]}
        assert len(solutions) == len(of_step) - 2 and 0 not in solutions

        tokens = [episode["calls"][0]["sampled_ids"][0] for episode in proposals]
        for episode, token in zip(proposals, tokens, strict=True):
            if not token % 4:
                kind, expected = "invalid", -0.5
            elif not token % 5:
                kind, expected = "held out", None
            else:
                rate = statistics.fmean(each["score"]["reward"] for each in solutions[token % 5])
                copies = sum(other % 5 == token % 5 for other in tokens if other % 4)
                kind, expected = "valid", pytest.approx(4 * rate * (1 - rate) / copies)
            seen.add(kind)
            assert (episode["score"] and episode["score"]["reward"]) == expected

        for group in of_step:
            scored = [episode for episode in group["episodes"] if episode["score"]]
            mean = statistics.fmean(episode["score"]["reward"] for episode in scored)
            for episode in scored:
                assert episode["advantage"] == pytest.approx(episode["score"]["reward"] - mean)
    assert seen == {"invalid", "held out", "valid"}


def test_a_step_without_any_valid_proposal_goes_through(tiny, tmp_path):
    reward = "reward={_target_:route,routes:{proposer:.roles.unrated_proposal,solver:gsm8k}}"
    lines = metrics(train(tiny(), tmp_path / "run", reward, "train.steps=2", template=SELF_PLAY))
    assert [(line["proposer/new_tasks"], line["proposer/reward"]) for line in lines[1:]] == [(0, -0.5)] * 2
    assert lines[-1]["eval_episodes"] == 4


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tiny, tmp_path, copy):
    run = assert_a_kill_changes_nothing(tiny(), tmp_path, *OPTIONS, "train.lora.rank=4", template=copy)
    assert all(line["proposer/new_tasks"] and line["grad_norm"] for line in metrics(run)[1:])
