"""A reward sees a task's images, or says that it does not."""

import asyncio
import json

import pytest

from rlvr import Episode, Image, Task
from rlvr.errors import RunError
from rlvr.models.fetch import ModelFiles
from rlvr.models.vision_families import Vision
from rlvr.rewards.base import Attempt, Peers
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.prompt import JudgePrompt
from rlvr.rewards.judge.served import ServedJudge
from tests.rewards.grading import make_grader
from tests.rewards.test_judge import YES, Scripted, judging, reply
from tests.test_images import BLUE, RED, halves

A, B = Image.of(halves()), Image.of(halves(BLUE, RED))
TASKS = [Task([image, "Which is left?"], "red") for image in (A, B)]


def graded(reward, **sections):
    async def main():
        grader = make_grader(reward, **sections)
        scores = []
        for task in TASKS:
            episode, peers = Episode(response="red"), Peers(1)
            peers.add(0, episode)
            scores.append(await grader._reward(Attempt(task, episode, peers)))
        await grader.close()
        return [score.reward for score in scores]

    return asyncio.run(main())


def test_a_trl_reward_gets_the_pixels_in_its_own_process():
    assert graded({"_target_": "trl", "function": "tests.test_images.is_red_on_the_left"}) == [1, 0]


def test_a_judge_with_a_rubric_sees_each_image():
    with judging(reply('{"score": 4}'), reply('{"score": 0}')) as (judge, requests):
        assert graded({"_target_": "judge", "rubric": "True to the picture."}, judge=judge) == [1, 0]
    contents = [request["messages"][1]["content"] for request in requests]
    assert [content[0]["image_url"]["url"] for content in contents] == [A.data_url(), B.data_url()]

    with (
        judging((400, {"error": "not multimodal"})) as (judge, _),
        pytest.raises(ValueError, match="show_images"),
    ):
        graded({"_target_": "judge", "show_images": True}, judge=judge, grading={"retries": 0})


def test_a_judge_that_compares_says_that_it_gets_no_image(warnings_log):
    with judging(reply(YES)) as (judge, requests):
        assert graded("judge", judge=judge) == [1, 1]
    question = json.loads(requests[0]["messages"][1]["content"])["question"]
    assert question == [{"role": "user", "content": "<image>Which is left?"}]
    assert warnings_log().count("is not shown the tasks' images") == 1


def test_a_served_judge_is_given_the_image_or_refuses_it(tiny, tiny_vision):
    prompt = JudgePrompt.of({"proposed_answer": "red"}, None, 1, [A])
    engine = Scripted('Hm.", "correct": "so"')
    seeing = ServedJudge(
        ModelFiles("tiny", tiny_vision(), None, vision=Vision()), JudgeConfig(), lambda _: engine
    )
    asyncio.run(seeing.decide(prompt))
    assert [request.images[0].image for request in engine.requests] == [A, A]

    blind = ServedJudge(ModelFiles("tiny", tiny(), None), JudgeConfig(), lambda _: engine)
    with pytest.raises(RunError, match="show_images=false"):
        asyncio.run(blind.decide(prompt))
