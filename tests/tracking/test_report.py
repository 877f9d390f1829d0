"""The HTML report, opened in a real browser, and the findings and totals that it shows."""

import csv
import gzip
import json
import random
import shutil
from statistics import fmean, stdev

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.report import make_up_run
from rlvr import Score, Turn
from rlvr.algorithms import step_credit
from rlvr.algorithms.edits import roots_of
from rlvr.cli.main import main
from rlvr.tracking.records import Records
from rlvr.tracking.report.findings import findings
from rlvr.tracking.report.jobs import jobs_and_phases
from tests.launching import groups, metrics, train, varied

MARKUP = "</script><script>document.title = 'ran'</script><img src=x><!-- $data"
HEALTHY = {
    "step": 1,
    "reward": 0.5,
    "pass_rate": 0.5,
    "no_signal_share": 0.2,
    "truncated_share": 0,
    "entropy": 1,
    "logprob_gap": 0.01,
    "staleness": 0,
    "failed_episodes": 0,
    "episodes": 64,
    "seconds": 10,
    "engine_idle_seconds": 4,
    "trainer_idle_seconds": 6,
}
UNHEALTHY = HEALTHY | {
    "no_signal_share": 1,
    "truncated_share": 0.8,
    "entropy": 0.01,
    "logprob_gap": 0.5,
    "failed_episodes": 9,
    "engine_idle_seconds": 9,
}
NEEDED_METRICS = {
    "No learning signal": ["no_signal_share"],
    "Most answers are truncated": ["truncated_share"],
    "Entropy has collapsed": ["entropy"],
    "The sampler and the trainer disagree": ["logprob_gap"],
    "The judge or the agent is failing": ["failed_episodes", "episodes"],
    "GPUs are idle": ["engine_idle_seconds", "trainer_idle_seconds", "seconds"],
}
"""The findings on `UNHEALTHY`, and what each of them rests on."""
CONFIG = {"judge": {"model": "m"}, "rollout": {"colocate": True, "replicas": 0}}


def explained(task, episode):
    return Score(varied(task, episode), explanation=MARKUP, parts={MARKUP: 1})


@pytest.fixture(scope="module")
def sweep(tiny, tmp_path_factory):
    options = ["reward=tests.tracking.test_report.explained", "seed=range(3)", "--multirun"]
    folder = train(tiny(), tmp_path_factory.mktemp("sweep"), *options)
    return folder, sorted(path for path in folder.iterdir() if path.is_dir())


@pytest.fixture
def opened(tmp_path):
    """Report on runs, and open the page. It must raise no error and ask for nothing."""
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
    trouble = []

    def note_request(request):
        if not request.url.endswith("page.html"):
            trouble.append(request.url)

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline) as browser,
    ):

        def open_report(*runs):
            assert main(["report", *map(str, runs), "-o", str(tmp_path / "page.html")]) == 0
            page = browser.new_page(offline=True)
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("console", lambda message: trouble.append(message.text))
            page.on("request", note_request)
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield open_report
    assert not trouble


@pytest.mark.browser
def test_a_sweep_has_a_mean_an_interval_and_its_numbers(sweep, opened):
    folder, runs = sweep
    page = opened(folder)
    last = [metrics(run)[-1]["reward"] for run in runs]
    assert page.inner_text("#legend") == "all runs (3 seeds)"
    middle, half = page.locator(".chart .quiet").first.inner_text().split("±")
    assert (float(middle), float(half)) == pytest.approx(
        (fmean(last), 4.303 * stdev(last) / 3**0.5), rel=0.05
    )
    text_of_band = "([values, metric]) => bandOf(values, metric).text"
    assert page.evaluate(text_of_band, [[0.222, 1], "eval_accuracy"]) == " (0.222 and 1)"
    assert page.evaluate(text_of_band, [[0.222, 0.9, 1], "eval_accuracy"]) == " (0.222 to 1)"
    assert page.evaluate(text_of_band, [[0.49, 0.5, 0.51], "eval_accuracy"]) == " ±0.025"
    page.uncheck("#seeds")
    assert page.locator(".chart").first.locator(".curve").count() == 3
    page.check("#every")
    assert page.locator(".chart").count() == len(metrics(runs[0])[-1]) - 1
    assert page.locator("#timelines svg").first.locator("rect", has_text="update").count() == 4
    with page.expect_download() as download:
        page.click("#csv")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [float(row["reward"]) for row in rows if row["step"] == "4"] == pytest.approx(last, rel=1e-5)


@pytest.mark.browser
def test_a_killed_run_with_markup_in_a_completion(sweep, opened, tmp_path):
    run = shutil.copytree(sweep[1][0], tmp_path / "<b>run")
    stored_groups = groups(run)
    stored_groups[-1]["episodes"][0]["calls"][0]["text"] = MARKUP + "\ud83d"
    members = [gzip.compress(json.dumps(group).encode() + b"\n") for group in stored_groups]
    (run / "episodes" / "train.jsonl.gz").write_bytes(b"".join(members) + members[0][:-200])
    (run / "status.json").write_text('{"state": "running"}')
    for name in ("metrics.jsonl", "logs/timeline.jsonl"):
        with (run / name).open("a") as file:
            file.write('{"step": 5, "rew')

    page = opened(run)
    assert "The run died" in page.inner_text("#findings") and page.locator("details").count() == 8
    page.fill("#step-min", "4")
    assert page.locator("details").count() == 2
    page.fill("#task", stored_groups[-1]["task_id"])
    page.click("summary")
    page.wait_for_selector(".talk")
    texts = page.locator("pre").all_inner_texts()
    assert stored_groups[-1]["task"]["prompt"] in texts
    assert sum(text.startswith(MARKUP) for text in texts) == 1 + 4
    assert page.title() == "<b>run" and page.locator("img").count() == 0
    page.fill("#reward-min", "5")
    assert page.locator("details").count() == 0


class Editor:
    def __init__(self, task):
        self.turns = iter([Turn("Again.", 0.25), Turn(done=True)])

    def reset(self):
        return "Edit."

    def step(self, reply):
        return next(self.turns)


@pytest.fixture
def edited(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(step_credit, "roots_of", lambda _: roots_of("<code>x = 1</code>"))
    options = ["algorithm=didpo", "agent={_target_:tests.tracking.test_report.Editor}", "train.steps=1"]
    return train(tiny(), tmp_path / "run", *options, "eval.limit=0")


@pytest.mark.browser
def test_didpos_groups_and_the_rewards_of_turns(edited, opened):
    page = opened(edited)
    assert {"didpo/group_size", "didpo/share_in_size_3-4"} < set(page.locator(".chart h3").all_inner_texts())
    page.click("summary")
    page.wait_for_selector(".talk")
    texts = page.locator("pre").all_inner_texts()
    assert "4 rows, 1 lines, groupability 0.0367\nx = 1" in texts
    assert texts.count("0.25, 0") == texts.count("Again.") == 4 and texts.count("Edit.") == 1


@pytest.mark.browser
def test_a_large_run_is_sampled_and_says_so(opened, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    make_up_run(run, 12_000, 150)
    assert "of the run's 1,500 groups" in opened(run).inner_text("#sampled")
    assert 5e6 < (tmp_path / "page.html").stat().st_size < 11e6


@pytest.mark.browser
def test_a_run_without_a_step(opened, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    make_up_run(run, 0, 1)
    assert "No step has finished" in opened(run).inner_text("#findings")


def test_the_metrics_agree_with_the_episodes(sweep):
    _, runs = sweep
    line = metrics(runs[0])[1]
    episodes = [episode for group in groups(runs[0])[:2] for episode in group["episodes"]]
    calls = [episode["calls"][0] for episode in episodes]
    assert line["entropy"] == pytest.approx(-fmean(p for call in calls for p in call["logprobs"]))
    held_out = [group["episodes"][0] for group in groups(runs[0], "eval") if group["step"] == 0]
    lengths = [len(episode["calls"][0]["logprobs"]) for episode in held_out]
    assert metrics(runs[0])[0]["eval_response_length"] == fmean(lengths)
    assert line["pass_rate"] == fmean(episode["score"]["reward"] >= 1 for episode in episodes)
    paths = [
        (c["prompt_ids"] + c["sampled_ids"])[:-1]
        for c, e in zip(calls, episodes, strict=True)
        if e["advantage"]
    ]
    assert line["trained_tokens"] == len({tuple(path[: i + 1]) for path in paths for i in range(len(path))})
    assert line["trained_tokens"] + line["tokens_saved_by_packing"] == sum(map(len, paths))
    assert line["update_seconds"] + line["sync_seconds"] < line["engine_idle_seconds"] < line["seconds"]


@pytest.mark.parametrize(
    ("changes", "rollout", "expected"),
    [
        ({}, {}, "Nothing stands out"),
        ({"no_signal_share": 1}, {}, "No learning signal"),
        ({"truncated_share": 0.8}, {}, "Most answers are truncated"),
        ({"entropy": 0.01}, {}, "Entropy has collapsed"),
        ({"entropy": 0.01, "pass_rate": 1}, {}, "Nothing stands out"),
        ({"logprob_gap": 0.5}, {}, "The sampler and the trainer disagree"),
        ({"failed_episodes": 9}, {}, "The judge or the agent is failing"),
        ({"reward/judge_disagrees": 0.4}, {}, "The judge and the verifier disagree"),
        ({"engine_idle_seconds": 9}, {}, "GPUs are idle"),
        ({}, {"colocate": False, "replicas": 1}, "GPUs are idle"),
        ({"eval_accuracy": 0.55, "eval_episodes": 100}, {}, "Accuracy has not clearly moved"),
        ({"eval/aime/accuracy": 0.1, "eval/aime/episodes": 100}, {}, "Accuracy on aime fell"),
    ],
)
def test_findings(changes, rollout, expected):
    lines = [HEALTHY | {"eval_accuracy": 0.5, "eval/aime/accuracy": 0.5}, *[HEALTHY | changes] * 10]
    config = CONFIG | {"rollout": CONFIG["rollout"] | rollout}
    assert [finding.title for finding in findings(lines, config, on_gpus=True)] == [expected]


def a_run(steps=20, evaluations=({}, {}), **ramps):
    """Return the lines of a run in which each of `ramps` goes from its first value to its second."""
    lines = [{"step": 0}]
    for step in range(1, steps + 1):
        values = {name: first + (last - first) * step / steps for name, (first, last) in ramps.items()}
        lines.append(HEALTHY | {"step": step, "response_length": 100} | values)
    lines[0] |= evaluations[0]
    lines[-1] |= evaluations[1]
    return lines


def evaluated(prefix="eval_", **changes):
    """Return a set's first and last evaluation. Unless `changes` say otherwise, it has learned."""
    changes = {"accuracy": (0.3, 0.8), "episodes": (100, 100)} | changes
    return [{prefix + name: values[end] for name, values in changes.items()} for end in (0, 1)]


def titles_of(lines, config=CONFIG):
    return [finding.title for finding in findings(lines, config, on_gpus=False) if finding.kind != "good"]


LEARNS = {"reward": (0.3, 0.8), "pass_rate": (0.3, 0.8)}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (a_run(truncated_share=(0, 0.4), **LEARNS), ["More replies are cut off"]),
        (a_run(2, evaluated(truncated_share=(0.17, 0.97))), ["More replies are cut off"]),
        (a_run(2, evaluated("eval/aime/", truncated_share=(0.1, 0.4))), ["More replies are cut off"]),
        (a_run(**{"outcome/turn_limit": (0, 0.5)}), ["More episodes run out of turns"]),
        (a_run(response_length=(100, 300)), ["Replies have grown longer, and no better"]),
        (a_run(response_length=(100, 300), **LEARNS), ["Replies have grown longer"]),
        (a_run(2, evaluated(response_length=(7, 12))), ["Replies have grown longer"]),
        (a_run(reward=(0.5, 0.9)), ["The reward rises, and accuracy does not"]),
        (a_run(reward=(0, 0.1), pass_rate=(0, 0)), ["The reward rises, and accuracy does not"]),
        (
            a_run(20, evaluated(accuracy=(0.3, 0.32)), **LEARNS),
            ["Accuracy rises only in training", "Accuracy has not clearly moved"],
        ),
        # These are healthy: it learns to stop, a change is small or within the noise, or all is solved.
        (a_run(20, evaluated(truncated_share=(0.17, 0)), truncated_share=(0.6, 0), **LEARNS), []),
        (a_run(truncated_share=(0.02, 0.1), response_length=(100, 130), **LEARNS), []),
        (a_run(2, evaluated(truncated_share=(0.1, 0.3), episodes=(20, 20))), []),
        (a_run(reward=(1, 1.5), pass_rate=(0.95, 0.95)), []),
    ],
)
def test_drifts(lines, expected):
    assert titles_of(lines) == expected


def test_a_drift_gives_its_figures():
    lines = a_run(20, evaluated(truncated_share=(0.17, 0.97)), truncated_share=(0, 0.4))
    first = findings(lines, CONFIG, on_gpus=False)[0]
    assert first.text.startswith("In training, from 6% to 36%. In evaluation, from 17% to 97%.")


def test_a_reward_model_has_no_accuracy_to_fall_behind():
    assert not titles_of(a_run(reward=(-3, -1), pass_rate=(0, 0)), CONFIG | {"reward": {"_target_": "model"}})


def test_the_noise_of_a_small_batch_is_seldom_a_drift():
    rng = random.Random(0)
    alarms = 0
    for _ in range(200):
        lines = a_run()
        for line in lines[1:]:
            line["pass_rate"] = rng.uniform(0.2, 0.8)
            line["reward"] = line["pass_rate"] + rng.uniform(0, 0.1)
            line["truncated_share"] = rng.uniform(0, 0.4)
            line["response_length"] = rng.uniform(50, 150)
        alarms += bool(titles_of(lines))
    assert alarms <= 6


@pytest.mark.parametrize("missing", [name for name in UNHEALTHY if name not in ("step", "reward")])
def test_a_missing_metric_skips_only_the_checks_that_need_it(missing):
    def titles(lines):
        return {finding.title for finding in findings(lines, CONFIG, on_gpus=True)}

    whole = [HEALTHY, *[UNHEALTHY] * 10]
    assert titles(whole) == set(NEEDED_METRICS)

    lacking = [{name: value for name, value in line.items() if name != missing} for line in whole]
    assert titles(lacking) == {title for title, needed in NEEDED_METRICS.items() if missing not in needed}


def test_steps_that_warm_a_critic_up_do_not_dilute_the_policys_metrics():
    warm_up = {"step": 1, "reward": 0.5, "critic_loss": 1.0}
    lines = [*[warm_up] * 9, HEALTHY | {"logprob_gap": 0.5}]
    (finding,) = findings(lines, CONFIG, on_gpus=True)
    assert "0.50 apart" in finding.text


@pytest.mark.browser
@pytest.mark.parametrize(
    "line", [{}, {"reward": 0.5}, {"critic_loss": 1.0, "seconds": 0}, {"eval_accuracy": 0.5}], ids=str
)
def test_a_page_for_steps_that_update_only_a_critic_or_nothing(opened, tmp_path, line):
    run = tmp_path / "run"
    run.mkdir()
    make_up_run(run, 0, 1)
    records = Records(run, {})
    for step in (1, 2):
        records.add_metrics(step, line)

    page = opened(run)
    assert "Nothing stands out" in page.inner_text("#findings")
    page.check("#every")
    assert set(page.locator(".chart h3").all_inner_texts()) == set(line)


def test_gpu_hours_count_replicas_and_every_launch_but_not_the_queue():
    spans = [
        ("sync", 0, 0.5, 0.5, {}),
        ("load", 0, 0, 1, {}),
        ("rollout", 0, 1, 2, {"r": 1}),
        ("update", 9, 9, 1, {}),
    ]
    lines = [
        {
            "phase": phase,
            "launch": launch * 3600,
            "start": start * 3600,
            "seconds": hours * 3600,
            "gpus": 4,
            "replicas": up,
        }
        for phase, launch, start, hours, up in spans
    ]
    jobs = jobs_and_phases(lines, 10)
    assert (jobs["hours"], jobs["gpu_hours"], list(jobs["totals"])) == (4, 18, ["load", "rollout", "update"])
    assert dict(jobs["lanes"]) == {"head job": [[0, 10800], [32400, 36000]], "r": [[3600, 10800]]}


def test_a_report_that_cannot_be_written_says_so(sweep, capsys):
    assert main(["report", str(sweep[0]), "-o", "/no/such/page.html"]) == 1
    assert "--output" in capsys.readouterr().err
