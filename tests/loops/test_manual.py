"""The loops that docs/loop.md and docs/recipes.md show, each in a copy of the grpo template."""

import filecmp
import itertools

import pytest
import torch

from rlvr.cli.main import main
from rlvr.training.update import Updater
from rlvr.types import Score
from tests.launching import assert_same_run, groups, metrics, train, varied
from tests.manual import DOCS, apply_diff, blocks
from tests.tiny import make_model, make_tokenizer, own_logprobs

PAGE = (DOCS / "loop.md").read_text() + (DOCS / "recipes.md").read_text()
OPTIONS = ["train.steps=3", "eval.limit=2", "eval.every=1", "data.train.count=20"]
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("plain"), *OPTIONS)


@pytest.fixture
def run_example(tiny, tmp_path, monkeypatch):
    def run(title, *overrides):
        name = f"example_{next(NUMBERS)}"
        monkeypatch.chdir(tmp_path)
        assert main(["new", "grpo", name]) == 0
        monkeypatch.syspath_prepend(tmp_path)
        for language, content, _ in blocks(PAGE.partition(title)[2].partition("\n##")[0]):
            if language == "diff":
                assert content.count("\n+") < 20
                apply_diff(tmp_path / name / "loop.py", content)
            else:
                (tmp_path / name / "loop.py").write_text(content)
        return train(tiny(), tmp_path / "run", *OPTIONS, *overrides, template=name)

    return run


def test_the_shortest_loop_is_grpo(run_example, plain):
    assert_same_run(run_example("The shortest whole loop"), plain)


def test_credit_that_fades(run_example, plain):
    run = run_example("## Advantages for each token")
    assert metrics(run)[1]["grad_norm"] == pytest.approx(0.975 * metrics(plain)[1]["grad_norm"], rel=0.015)
    assert not filecmp.cmp(*(each / "final/model.safetensors" for each in (run, plain)), shallow=False)


def test_weights_by_surprisal_reach_the_loss(run_example):
    for line in metrics(run_example("## More weight for surprising"))[1:]:
        assert line["loss"] == pytest.approx(-line["mean_advantage"], abs=1e-5)
    assert abs(line["loss"]) > 1e-4


@pytest.fixture
def trained(monkeypatch):
    """The samples of each update."""
    updates = []
    update = Updater.update

    def spy(self, samples, *arguments):
        updates.append(samples)
        return update(self, samples, *arguments)

    monkeypatch.setattr(Updater, "update", spy)
    return updates


def test_only_the_tokens_of_highest_entropy_are_trained(run_example, trained):
    line = metrics(run_example("## Only the tokens of highest"))[1]
    assert line["kept_share"] == pytest.approx(0.2, abs=0.03)
    assert line["loss"] == pytest.approx(-line["mean_advantage"], abs=1e-5)

    entropies = []
    advantages = []
    for sample in trained[0]:
        logits = make_model()(torch.tensor([[*sample.prompt_ids, *sample.sampled_ids]])).logits
        distributions = torch.distributions.Categorical(logits=logits[0, len(sample.prompt_ids) - 1 : -1])
        entropies += distributions.entropy().tolist()
        advantages += sample.advantages
    lowest_kept = sorted(entropies)[-round(line["kept_share"] * len(entropies))]
    trained_entropies = [entropy for entropy, value in zip(entropies, advantages, strict=True) if value]
    assert trained_entropies and min(trained_entropies) >= lowest_kept - 1e-5


def test_replayed_episodes_get_importance_weights(run_example, trained, tiny, tmp_path, warnings_log):
    options = ["rollout.max_staleness=2", "algorithm.spread_in=reward", "train.steps=4"]
    lines = metrics(run_example("## Replaying", *options, "algorithm.mismatch_max=1.05"))
    assert [line["trained_groups"] for line in lines[1:]] == [2, 4, 6, 6]
    assert "no effect" not in warnings_log()

    after_one_step = train(tiny(), tmp_path / "one", *OPTIONS, "train.steps=1") / "final"
    model = make_model().from_pretrained(after_one_step)
    terms = []
    for sample in trained[1]:
        now = own_logprobs(model, list(sample.prompt_ids), list(sample.sampled_ids))
        weights = (now - torch.tensor(list(sample.logprobs))).exp().clamp(max=1.05)
        terms += (-weights * torch.tensor(list(sample.advantages))).tolist()
    assert lines[2]["loss"] == pytest.approx(sum(terms) / len(terms), abs=1e-5)


def right_only_with_a_hint(task, episode):
    return float("Hint" in task.prompt)


def test_a_hinted_reply_is_trained_without_its_hint(run_example, trained):
    run = run_example("## A hinted reply", f"reward={__name__}.right_only_with_a_hint")
    hinted = [group for group in groups(run) if group["step"] == 1 and "Hint" in group["task"]["prompt"]]
    replies = [episode["calls"][0]["sampled_ids"] for group in hinted for episode in group["episodes"][:2]]
    assert len(replies) == 4
    assert [list(sample.sampled_ids) for sample in trained[0] if sample.advantages[0] > 0] == replies
    assert not any("Hint" in make_tokenizer().decode(list(sample.prompt_ids)) for sample in trained[0])
    assert metrics(run)[1]["grad_norm"] > 0


def test_demonstrations_share_the_loss_of_an_rl_step(run_example, trained):
    lines = metrics(run_example("## Demonstrations in"))
    assert all(line["logprob_gap"] < 1e-4 for line in lines[1:])
    *episodes, first, second = trained[0]
    assert list(first.prompt_ids) == list(episodes[0].prompt_ids)
    assert make_tokenizer().decode(list(second.sampled_ids)).removesuffix("<|im_end|>").isdigit()

    model = make_model()
    loss = 0
    for sample in trained[0]:
        logprobs = own_logprobs(model, list(sample.prompt_ids), list(sample.sampled_ids))
        loss -= logprobs.sum() * (0.5 if sample in (first, second) else sample.advantages[0])
    (loss / sum(len(sample.sampled_ids) for sample in trained[0])).backward()
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert lines[1]["grad_norm"] == pytest.approx(expected.item(), rel=1e-4)


async def two_sides(client, task):
    for side in ("first", "second", "first"):
        await client.chat.completions.create(model=side, messages=[{"role": "user", "content": side}])


def first_always_wins(task, episode):
    margin = 10 + varied(task, episode)
    return Score(0, parts={"first": margin, "second": -margin})


def test_each_side_of_a_game_is_compared_only_with_itself(run_example, trained):
    run_example("## Both sides", f"agent={__name__}.two_sides", f"reward={__name__}.first_always_wins")
    first, second = (
        {sample.episode: sample.advantages[0] for sample in trained[0] if sample.group == side}
        for side in (0, 1)
    )
    assert sum(first.values()) == pytest.approx(0, abs=1e-5) and any(first.values())
    assert second == pytest.approx({game: -advantage for game, advantage in first.items()})
    assert len(trained[0]) == 2 * 4 * 3


def test_stopping_early(run_example):
    run = run_example("## Stopping early", "reward={_target_:tests.launch.test_launch.constant,value:1.0}")
    assert metrics(run)[-1]["step"] == 1 and (run / "final").is_dir()
