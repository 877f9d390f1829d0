"""Langfuse gets each surviving step and episode once, whatever happens to the run or the upload."""

import gzip
import json
import math
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from langfuse import LangfuseOtelSpanAttributes as Key

from rlvr.cli.main import main
from rlvr.runs.directory import RunDirectory
from rlvr.runs.ownership import owned
from rlvr.tracking import reading
from rlvr.tracking.langfuse import sender
from rlvr.tracking.langfuse.ledger import Ledger
from rlvr.tracking.records import FILES, Records
from rlvr.types import Call, Episode, Group, JudgeCall, Score, Task, Turn
from tests.launching import wait_for
from tests.tracking.recorded import group, new_run, set_state, upload, write_steps

T = 1_700_000_000
INPUT = Key.OBSERVATION_INPUT
OUTPUT = Key.OBSERVATION_OUTPUT


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def history(project):
    """Return each step's reward, having checked that its two episodes are there once and agree with it."""
    steps = sorted((root.metadata["step"], root.metadata["reward"]) for root in project.roots("step"))
    episodes = [
        (root.metadata["step"], float(root.values[OUTPUT])) for root in project.roots("train episode")
    ]
    assert sorted(episodes) == sorted(steps * 2)
    assert len(project.spans) == 5 * len(steps) and len(project.scores) == 8 * len(steps)
    return steps


def test_an_episode_has_its_generations_tools_judge_and_scores(langfuse, run):
    def asking(*ids):
        calls = [{"id": i, "type": "function", "function": {"name": i, "arguments": {"x": 1}}} for i in ids]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    task = Task("Add.", "3")
    tools = [{"type": "function", "function": {"name": "add"}}]
    first = Call(task.messages, "", [1, 2], [3, 4, 5], [], [6, 6, 7], False, asking("add"), tools, "solver")
    result = {"role": "tool", "tool_call_id": "add", "content": "three"}
    aside = replace(first, reply={"content": "hm"}, agent="", start=T + 3, end=T + 4)
    last = replace(first, messages=[*task.messages, first.reply, result], reply=asking("look", "unanswered"))
    episode = Episode(
        [replace(first, start=T + 1, end=T + 2), aside, replace(last, start=T + 5, end=T + 6)],
        "3",
        score=Score(0.5, True, "close", {"format": 1.0}),
        advantage=-0.25,
        turns=[Turn(["three"]), Turn(), Turn(["seen"], 2.0)],
        judge_calls=[JudgeCall("org/judge", task.messages, True, "fine", T + 7, T + 8)],
        start=T,
        end=T + 9,
    )
    failed = Episode(outcome="failed", error="the agent raised")
    new_run(run, sample_rate=1).add_groups("train", 8, [Group(task, [episode, failed])])
    assert upload(run) == 0
    project = langfuse.project
    root, other = project.roots("train episode")
    assert (root.type, root.start, root.end) == ("AGENT", T, T + 9)
    assert (root.values[INPUT], root.values[OUTPUT]) == ("Add.", "3")
    assert root.metadata == {
        "step": 8,
        "task_id": task.id,
        "sample": 0,
        "outcome": "finished",
        "reference": "3",
    }
    children = project.children(root)
    assert [(span.name, span.type, span.start - T, span.end - T) for span in children] == [
        ("solver", "GENERATION", 1, 2),
        ("add", "TOOL", 2, 5),
        ("policy", "GENERATION", 3, 4),
        ("solver", "GENERATION", 5, 6),
        ("look", "TOOL", 6, 6),
        ("unanswered", "TOOL", 6, 6),
        ("judge", "GENERATION", 7, 8),
    ]

    call = children[0].values
    judge = children[-1].values
    assert (call[Key.OBSERVATION_MODEL], call[Key.VERSION]) == ("org/policy", "6-7")
    assert json.loads(call[Key.OBSERVATION_USAGE_DETAILS]) == {"input": 2, "output": 3}
    assert json.loads(call[INPUT]) == {"messages": task.messages, "tools": tools}
    assert json.loads(call[OUTPUT]) == first.reply
    assert [span.values.get(OUTPUT) for span in children if span.type == "TOOL"] == ["three", "seen", None]
    assert judge[Key.OBSERVATION_MODEL] == "org/judge" and "fine" in judge[OUTPUT]
    scores = {(s["name"], s.get("observationId")): s for s in project.scores.values()}
    assert {key: score["value"] for key, score in scores.items()} == {
        ("reward", None): 0.5,
        ("correct", None): 1,
        ("advantage", None): -0.25,
        ("reward/format", None): 1,
        **{("turn_reward", children[index].id): value for index, value in [(0, 0), (2, 0), (3, 2)]},
    }
    assert scores["reward", None]["comment"] == "close" and scores["correct", None]["dataType"] == "BOOLEAN"
    assert other.values[Key.OBSERVATION_LEVEL] == "ERROR" and not project.scores_of(other)
    assert len({span.values[Key.TRACE_SESSION_ID] for span in project.spans}) == 1


def test_evaluations_are_experiments_on_data_sets_that_runs_share(langfuse, tmp_path):
    for name in ("a", "b"):
        records = new_run(tmp_path / name, sample_rate=0)
        for step, evaluation, question in [(0, "", "q1"), (0, "", "q2"), (0, "hard", "q1"), (5, "", "q1")]:
            bare = group(question)  # as from an endpoint, which gives no ids
            bare.episodes[0].calls = [Call(bare.task.messages, "42", [], [], [], [], False)]
            records.add_groups("eval", step, [bare], evaluation)
    (tmp_path / "sweep.json").write_text(json.dumps({"runs": ["a", "b", "unstarted"]}))
    assert upload(tmp_path) == 0
    project = langfuse.project
    assert sorted(name.split("-")[0] for name in project.datasets) == ["eval", "hard"]
    assert sorted(item["input"] for item in project.items.values()) == ["q1", "q1", "q2"]
    roots = project.roots("eval episode")
    for root in roots:
        item = project.items[root.values[Key.EXPERIMENT_ITEM_ID]]
        assert (item["input"], item["expectedOutput"]) == (root.values[INPUT], "42")
        assert root.values[Key.EXPERIMENT_NAME].endswith(f"step {root.metadata['step']}")
        for span in [root, *project.children(root)]:
            assert span.values[Key.EXPERIMENT_DATASET_ID] == item["datasetId"]
            assert span.values[Key.EXPERIMENT_ITEM_ROOT_OBSERVATION_ID] == root.id
    assert {score["observationId"] for score in project.scores.values()} == {root.id for root in roots}
    assert sorted(Counter(root.values[Key.EXPERIMENT_ID] for root in roots).values()) == [2, 2, 2, 2, 4, 4]
    assert len({root.values[Key.TRACE_SESSION_ID] for root in roots}) == 2


def test_a_resumed_evaluation_of_the_training_tasks(langfuse, run):
    records = new_run(run)
    with (run / "config.yaml").open("a") as file:
        file.write("eval: {only: true, split: train}")
    for question in ("kept", "failed"):
        records.add_groups("eval", 0, [group(question, 1)])
    assert upload(run) == 0
    path = run / "episodes" / "eval.jsonl.gz"  # A resume writes it anew, without the groups that failed.
    path.write_bytes(gzip.compress(next(reading.whole_lines(path)) + b"\n", compresslevel=0))
    records.add_groups("eval", 0, [group("again", 1)])
    assert upload(run) == 0
    assert [root.values[INPUT] for root in langfuse.project.roots("eval episode")] == ["kept", "again"]
    assert [name.split("-")[0] for name in langfuse.project.datasets] == ["train"]


def test_odd_values_arrive_in_a_form_that_the_server_takes(langfuse, run):
    records = new_run(run, sample_rate=1)
    odd = group("half \ud83d and \0", text="语" * 3_000_000 + "end")
    odd.episodes[0].score = Score(math.nan, parts={"\ud83d": math.inf, "fine": 1})
    long = group("long", 1)
    messages = [{"role": "user", "content": "x" * 300}] * 1000
    long.episodes[0].calls = [replace(long.episodes[0].calls[0], messages=messages)] * 20
    records.add_groups("eval", 0, [replace(odd, task=replace(odd.task, metadata={"x": math.nan})), long])
    records.add_metrics(1, {"loss": math.nan})  # A supervised step has no reward.
    assert upload(run) == 0
    first, _, last = langfuse.project.roots("eval episode")
    assert first.values[INPUT] == "half ? and ?" and langfuse.project.scores_of(first) == {"reward/fine": 1}
    assert "characters left out" in first.values[OUTPUT] and first.values[OUTPUT].endswith("语end")
    assert len(langfuse.project.children(last)) == 20
    assert langfuse.project.roots("step")[0].metadata == {"step": 1, "loss": "nan"}


def test_groups_are_sampled_whole_and_a_higher_rate_adds_the_rest(langfuse, run, monkeypatch):
    new_run(run).add_groups("train", 1, [group(f"q{number}") for number in range(300)])

    def tasks(project):
        return Counter(root.values[INPUT] for root in langfuse.projects[project].roots("train episode"))

    assert upload(run) == 0
    sampled = tasks("pk-one")
    assert 15 < len(sampled) < 50 and set(sampled.values()) == {2}
    assert upload(run, "tracking.sample_rate=1") == 0 and list(tasks("pk-one").values()) == [2] * 300
    monkeypatch.setenv("LANGFUSE_PUBLIC_KEY", "pk-two")
    assert upload(run) == 0 and tasks("pk-two") == sampled


def test_a_resume_replaces_the_lost_steps_and_a_new_run_is_new(langfuse, run):
    records = new_run(run, sample_rate=1)
    write_steps(records, [1, 2])
    saved = records.lengths()
    write_steps(records, [3, 4])
    for name, half in [
        ("metrics.jsonl", b'{"step": 5'),
        ("episodes/train.jsonl.gz", gzip.compress(b"{}")[:-3]),
    ]:
        with (run / name).open("ab") as file:
            file.write(half)
    assert upload(run) == upload(run) == 0
    assert history(langfuse.project) == [(1, 0), (2, 0), (3, 0), (4, 0)]

    write_steps(Records(run, saved), [3, 4, 5], reward=1.0)
    survivors = [(1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]
    assert upload(run) == 0 and history(langfuse.project) == survivors

    shutil.rmtree(run / "episodes")  # to free the disk
    assert upload(run) == 0 and history(langfuse.project) == survivors
    write_steps(Records(run, {"metrics.jsonl": 10**6}), [6], reward=1.0)
    survivors.append((6, 1))
    assert upload(run) == 0 and history(langfuse.project) == survivors

    shutil.rmtree(run)
    write_steps(new_run(run, sample_rate=1), [1], reward=2.0)
    assert upload(run) == 0 and history(langfuse.project) == sorted([*survivors, (1, 2)])
    assert len({span.values[Key.TRACE_SESSION_ID] for span in langfuse.project.spans}) == 2


@pytest.mark.parametrize("looked_at", FILES)
def test_a_resume_may_come_between_any_two_looks_at_the_files(langfuse, run, monkeypatch, looked_at):
    records = new_run(run, sample_rate=1)
    write_steps(records, [1])
    saved = records.lengths()
    write_steps(records, [2, 3])
    assert upload(run) == 0
    look = Ledger.lost

    def look_and_resume(ledger, folder, file):
        lost = look(ledger, folder, file)
        if file == looked_at:
            monkeypatch.setattr(Ledger, "lost", look)
            write_steps(Records(run, saved), [2], reward=1.0)
        return lost

    monkeypatch.setattr(Ledger, "lost", look_and_resume)
    assert upload(run) == upload(run) == 0
    assert history(langfuse.project) == [(1, 0), (2, 1)]


def test_two_followers_send_each_step_once_and_read_it_once(langfuse, run, monkeypatch):
    records = new_run(run, sample_rate=1)
    read_member = reading._read_member
    members = []

    def noted_read(file):
        data = read_member(file)
        if data:
            members.append(data)
        return data

    def answer_slowly(name, route, request):
        time.sleep(0.1)
        return route()

    monkeypatch.setattr(reading, "_read_member", noted_read)
    langfuse.intercept = answer_slowly
    with ThreadPoolExecutor() as pool:
        with owned(RunDirectory(run)):
            set_state(run, "running")
            followers = [pool.submit(upload, run, "--follow") for _ in range(2)]
            write_steps(records, [1])
            saved = records.lengths()
            write_steps(records, [2, 3])
            wait_for(lambda: len(langfuse.project.scores) == 24, 60, 0.05)
            write_steps(Records(run, saved), [2], reward=1.0)
            assert not any(follower.done() for follower in followers)
        assert [follower.result() for follower in followers] == [0, 0]
    assert history(langfuse.project) == [(1, 0), (2, 1)] and len(members) == 4


def test_spans_that_the_server_stores_late_are_not_sent_again(langfuse, run, monkeypatch):
    write_steps(new_run(run, sample_rate=1), [1, 2])
    queue = []

    def store_the_first_spans_later(name, route, request):
        if name == "post_traces" and langfuse.requests[name] == 1:
            queue.append(route)
            return None
        return route()

    langfuse.intercept = store_the_first_spans_later
    monkeypatch.setattr(sender, "SETTLE_SECONDS", 600)
    monkeypatch.setattr(sender, "time", SimpleNamespace(time=time.time, sleep=lambda _: queue.pop()()))
    assert (upload(run), upload(run), queue) == (1, 0, [])
    assert history(langfuse.project) == [(1, 0), (2, 0)]


def test_a_supervised_run_has_steps_and_no_episodes(langfuse, run):
    records = new_run(run)
    shutil.rmtree(run / "episodes")
    records.add_metrics(0, {"eval_loss": 3.0})
    records.add_metrics(1, {"loss": 2.0})
    assert upload(run) == 0
    scores = [langfuse.project.scores_of(span) for span in langfuse.project.spans]
    assert scores == [{"step/eval_loss": 3}, {"step/loss": 2}]


def store_and_time_out(route):
    route()
    return 504, {}


@pytest.mark.parametrize(
    ("where", "fault", "status"),
    [
        ("post_traces", lambda route: (429, {}), 0),
        ("post_scores", lambda route: (429, {}), 0),
        ("post_traces", lambda route: (413, {}), 0),
        ("post_traces", lambda route: (503, {}), 1),
        ("post_traces", store_and_time_out, 1),
        ("post_traces", lambda route: (200, {"partialSuccess": {"rejectedSpans": "1"}}), 1),
        ("post_scores", lambda route: None, 1),
        (
            "post_scores",
            lambda route: (207, {"accepted": 0, "rejected": 1, "errors": [{"message": "no"}]}),
            1,
        ),
    ],
)
def test_after_one_bad_answer_nothing_is_lost_or_doubled(langfuse, run, where, fault, status):
    write_steps(new_run(run, sample_rate=1), [1, 2])

    def fail_once(name, route, request):
        if name == where and langfuse.requests[name] == 1:
            return fault(route)
        return route()

    langfuse.intercept = fail_once
    assert (upload(run), upload(run)) == (status, 0)
    assert history(langfuse.project) == [(1, 0), (2, 0)]


def test_ten_thousand_episodes_across_a_killed_upload(langfuse, run):
    records = new_run(run, sample_rate=1)
    for step in range(1, 51):
        records.add_groups("train", step, [group(f"q{number}", 8, "word " * 200) for number in range(25)])
        records.add_metrics(step, {"reward": 0.5})

    def kill_before_the_answer(name, route, request):
        answer = route()
        if name == "post_traces" and langfuse.requests[name] == 4:
            process.kill()
        return answer

    langfuse.intercept = kill_before_the_answer
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "rlvr", "upload", run])
    assert process.wait() == -9 and 0 < len(langfuse.project.roots("train episode")) < 10_000
    assert upload(run) == 0
    print(f"10,000 episodes: {time.monotonic() - start:.1f} s, {dict(langfuse.requests)}")
    roots = langfuse.project.roots("train episode")
    before = langfuse.requests["post_traces"]
    assert len(roots) == len({(r.metadata["step"], r.values[INPUT], r.metadata["sample"]) for r in roots})
    assert (len(roots), len(langfuse.project.spans), len(langfuse.project.scores)) == (10_000, 20_050, 30_050)
    assert upload(run) == 0 and langfuse.requests["post_traces"] == before


def test_the_commands_name_what_is_missing(langfuse, run, monkeypatch, capsys):
    new_run(run)
    main(["doctor"])
    assert "ok    Langfuse: the project pk-one at http://127.0.0.1" in capsys.readouterr().out
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-wrong")
    assert main(["doctor"]) == 1 and "answered 401. Check LANGFUSE_PUBLIC_KEY" in capsys.readouterr().out
    monkeypatch.delenv("LANGFUSE_SECRET_KEY")
    assert main(["doctor"]) == 1 and "Set LANGFUSE_SECRET_KEY too" in capsys.readouterr().out
    assert upload(run) == 1 and "nowhere to send" in capsys.readouterr().err
    assert upload(run, "tracking.rate=1") == 1 and "Did you mean" in capsys.readouterr().err
