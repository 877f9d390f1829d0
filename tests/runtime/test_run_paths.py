"""Which of a template's files decide the directory of a run, and of an evaluation."""

import pytest

from rlvr.config.schema import validate
from rlvr.config.template import Template
from rlvr.runtime.run_paths import directory_of
from tests.launching import GRPO


@pytest.mark.parametrize(
    ("file", "code", "keeps_the_evaluation"),
    [
        ("reward.py", "# A comment.", False),
        ("loop.py", "async def agent_loop(client, task): ...", False),
        ("loop.py", "async def train(run):\n    async with run.training_step(): ...", True),
    ],
)
def test_new_code_moves_an_evaluation_but_never_a_run(tmp_path, file, code, keeps_the_evaluation):
    training = validate(Template.find(GRPO).compose([]))
    evaluation = validate(Template.find(GRPO).compose(["eval.only=true"]))
    template = Template("mine", tmp_path)
    run_before = directory_of(training, template).path
    evaluation_before = directory_of(evaluation, template).path

    (tmp_path / file).write_text(code)

    assert directory_of(training, template).path == run_before
    assert (directory_of(evaluation, template).path == evaluation_before) == keeps_the_evaluation
