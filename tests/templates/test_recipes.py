"""The code_generation and long_context templates, the published recipes and the benchmark presets."""

import pytest

from rlvr import Episode, Task
from rlvr.cli.main import main
from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.launch import launch
from templates.rl.rlvr.code_generation.tasks import small_functions
from templates.rl.rlvr.long_context.reward import all_codes
from tests.launching import GRPO, groups, metrics
from tests.rewards.grading import mistakes
from tests.templates.chains import follow
from tests.tiny import save_model

CODE, LONG = "templates.rl.rlvr.code_generation", "templates.rl.rlvr.long_context"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model with room for real prompts, at a token for each byte."""
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


def small(model, folder):
    keys = "device=cpu precision=fp32 eval.limit=2 eval.max_new_tokens=4 rollout.prompts_per_step=2"
    return [f"model.name={model}", f"run.dir={folder}", *keys.split()]


def run(template, model, folder, *overrides):
    """Train, and return each step's groups. Every episode must have been graded."""
    assert launch(template, [*small(model, folder), *overrides]) == 0
    played = groups(folder)
    assert all(e["score"] for group in played + groups(folder, "eval") for e in group["episodes"])
    assert "eval_accuracy" in metrics(folder)[-1] and (folder / "final" / "model.safetensors").exists()
    return [[g for g in played if g["step"] == step] for step in range(1, played[-1]["step"] + 1)]


def configured(template, *overrides):
    return validate(Template.find(template).compose(overrides))


def longest_reply(played):
    return max(len(e["calls"][0]["logprobs"]) for group in played for e in group["episodes"])


@pytest.mark.parametrize("template", [pytest.param(CODE, marks=pytest.mark.sandbox), LONG])
def test_a_template_runs_as_shipped(template, model, tmp_path):
    assert len(run(template, model, tmp_path / "run", "train.steps=2", "rollout.group_size=2")) == 2


@pytest.mark.sandbox
def test_the_generated_problems_tell_a_right_function_from_a_near_one():
    tasks = {task.prompt.partition("function ")[2]: task for task in small_functions()}
    assert len(tasks) == 560
    task = tasks["solve(numbers) that returns a list of the numbers that are greater than 7."]
    reply = "```python\ndef solve(numbers):\n    return [n for n in numbers if n {} 7]\n```"
    assert not mistakes("code", [(reply.format(">"), task, 1), (reply.format(">="), task, 0)])


@pytest.mark.parametrize(
    ("response", "outcome", "reward"),
    [
        ("They are 456 and 123.", "finished", 1),
        ("1. 123\n2. 456", "finished", 1),
        ("1. 123\n2. 456\n3", "truncated", 0),
        ("123, 456 and 789", "finished", 0),
        ("123", "finished", 0),
    ],
)
def test_the_reward_for_codes(response, outcome, reward):
    assert all_codes(Task("?", ["123", "456"]), Episode(response=response, outcome=outcome)) == reward


@pytest.mark.parametrize(
    ("template", "name", "steps"),
    [(GRPO, "deepscaler", 1720), (CODE, "deepcoder", 680), (LONG, "loongrl", 328)],
)
def test_a_recipe_lasts_as_long_as_its_stages(template, name, steps):
    assert configured(template, f"experiment={name}").train.steps == steps


def test_deepscaler_lengthens_its_replies_on_math500(model, real, tmp_path):
    file = real("math500.json")
    keys = [f"data.train={{file:{file},limit:40}}", f"data.eval={{file:{file},skip:40,limit:1}}"]
    keys += [
        f"stages.{n}.{key}" for n in range(3) for key in ("steps=1", f"rollout.max_new_tokens={4 * n + 4}")
    ]
    steps = run(GRPO, model, tmp_path / "run", "experiment=deepscaler", *keys)
    assert [(len(step[0]["episodes"]), longest_reply(step)) for step in steps] == [(8, 4), (16, 8), (16, 12)]
    assert len(groups(tmp_path / "run", "eval")[0]["episodes"]) == 16


@pytest.mark.sandbox
def test_deepcoder_runs_on_code_contests(model, real, tmp_path):
    file = real("code_contests.json")
    keys = [f"data.train={{file:{file},limit:40}}", f"data.eval={{file:{file},skip:40,limit:10}}"]
    keys += [
        f"stages.{n}.{key}" for n in range(2) for key in ("steps=1", f"rollout.max_new_tokens={4 * n + 4}")
    ]
    keys += ["rollout.group_size=2", "rollout.max_prompt_tokens=7000"]
    steps = run(CODE, model, tmp_path / "run", "experiment=deepcoder", *keys)
    assert list(map(longest_reply, steps)) == [4, 8]


@pytest.mark.sandbox
def test_deepcoder_runs_the_15_longest_tests_but_all_of_livecodebenchs():
    config = configured(CODE, "experiment=deepcoder")
    assert [stage.algorithm.mask_truncated for stage in config.by_stage] == [True, False]
    tests = [{"input": "x" * size, "output": str(size)} for size in range(1, 17)]
    reply, other = "```python\nprint(max({}, len(input())))\n```", {"data_source": "livecodebench"}
    cases = [(reply.format(2), tests, 1), (reply.format(3), tests, 0)]
    assert not mistakes(config.reward, [*cases, (reply.format(2), Task("?", tests, other), 0)])


def test_loongrl_goes_through_its_curriculum(model, real, tmp_path):
    hotpot, musique, maths = map(real, ["hotpotqa_100.json", "musique_100.json", "math500.json"])
    keys = ["data.train.mix.0.tokens=2500", "data.train.mix.0.chains=3"]
    for number, key in enumerate(["train.mix.0", "train.mix.1", "eval"]):
        window = f"skip:{10 * number},limit:1"
        keys.append(f"data.{key}.source=[{{file:{hotpot},{window}}},{{file:{musique},{window}}}]")
    keys += ["data.train.mix.2.count=1", "data.train.mix.3.count=1", f"data.train.mix.4={{file:{maths}}}"]
    keys += ["data.train.mix.4.limit=2", "data.train.mix.4.data_source=math", "eval.limit=1"]
    keys += [*(f"stages.{n}.steps=1" for n in range(3)), "stages.2.mine.samples=2", "data.eval.count=1"]
    keys += ["rollout.prompts_per_step=8", "rollout.group_size=2", "rollout.max_new_tokens=4"]
    warm_up, first, mined = run(LONG, model, tmp_path / "run", "experiment=loongrl", *keys)
    kinds = [{g["task"]["metadata"]["data_source"] for g in step} for step in (warm_up, first, mined)]
    assert kinds[0] == {"multi_hop", "needles", "math"} and kinds[1] == kinds[0] | {"keychain"}
    chained = [g["task"] for g in first if g["task"]["metadata"]["data_source"] == "keychain"]
    assert [follow(task["prompt"])[0] for task in chained] == [t["metadata"]["question"] for t in chained]
    assert len((tmp_path / "run" / "mining" / "stage-2.jsonl").read_text().splitlines()) == 8


def test_loongrl_grades_each_kind_of_task_in_its_own_way():
    def case(kind, answer, reference, reward):
        return f"<think>Hm.</think> \\boxed{{{answer}}}", Task("?", reference, {"data_source": kind}), reward

    cases = [case("keychain", "Hall", "G. Stanley Hall", 1), case("multi_hop", "in Paris", "Paris", 1)]
    cases += [case("keychain", "the", "the Hague", 0), case("math", "0.5", r"\frac12", 1)]
    cases += [case("needles", "111", ["111", "222"], 0), case("needles", "222, 111", ["111", "222"], 1)]
    assert not mistakes(configured(LONG, "experiment=loongrl").reward, cases)


@pytest.mark.parametrize("name", Template.find(GRPO).choices("benchmark"))
def test_a_benchmark_inherits_nothing_from_the_experiment(name):
    def settings(template, *overrides):
        config = configured(template, *overrides, f"benchmark={name}", "model.name=m", "eval.only=true")
        return config.data.eval, config.reward, config.agent, config.eval.model_copy(update={"every": 0})

    expected = settings(GRPO)
    assert expected[0] and expected[3].limit is None and "." not in expected[1]["_target_"]
    assert settings(LONG, "experiment=loongrl") == settings(CODE, "experiment=deepcoder") == expected


@pytest.mark.parametrize(
    ("name", "key", "file"),
    [
        ("math500", "data.eval", "math500.json"),
        pytest.param("livecodebench", "data.eval", "code_contests.json", marks=pytest.mark.sandbox),
        ("hotpotqa", "data.eval.source", "hotpotqa_100.json"),
        ("needle_multiquery", None, None),
    ],
)
def test_a_benchmark_is_evaluated(name, key, file, model, real, tmp_path):
    keys = [f"{key}={real(file)}"] if key else []
    keys += [] if key == "data.eval" else ["data.eval.tokens=2500", "data.eval.count=4"]
    assert main(["eval", "grpo", f"benchmark={name}", *small(model, tmp_path / "run"), *keys]) == 0
    samples, played = configured(GRPO, f"benchmark={name}").eval.samples, groups(tmp_path / "run", "eval")
    assert [sum(bool(e["score"]) for e in group["episodes"]) for group in played] == [samples] * 2
    assert metrics(tmp_path / "run")[-1]["eval_accuracy"] == 0
