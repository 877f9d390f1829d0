"""The reward `judge`."""

import logging
import time
from functools import cache
from typing import Annotated, Any

from pydantic import Field

from rlvr.content import text_of
from rlvr.rewards.base import accepted_answers
from rlvr.rewards.judge.prompt import JudgePrompt, PromptTooLongError
from rlvr.rewards.tools import Tools
from rlvr.rewards.verifiers.answers import without_reasoning
from rlvr.types import Episode, JudgeCall, Score, Task

log = logging.getLogger(__name__)


async def judge(
    tools: Tools,
    task: Task,
    episode: Episode,
    rubric: str | None = None,
    scale: Annotated[int, Field(ge=1, le=9)] = 4,
    show_question: bool = True,
    show_reference: bool = True,
    show_images: bool | None = None,
) -> Score:
    """Give 1 if the judge finds the answer to be the reference; or with a rubric, its score over `scale`.

    Args:
        tools: Has the judge's client.
        task: The question and the reference.
        episode: Its response is judged without its thinking. The call is recorded in its `judge_calls`.
        rubric: What to score by, in place of a comparison with the reference.
        scale: The highest score of a rubric. It has one digit, so that one token can decide the verdict.
        show_question: Whether the judge sees the task's prompt.
        show_reference: Whether a judge with a rubric sees the reference.
        show_images: Whether the judge sees the question's images. Left out, it does if it has a rubric: to
            compare an answer with the reference takes no picture.
    """
    data: dict[str, Any] = {}
    if show_question and task.prompt:
        data["question"] = task.prompt
    images = task.images if show_question else []
    if images:
        data["question"] = [message | {"content": text_of(message["content"])} for message in task.messages]
        if show_images is None and not rubric:
            _say_images_are_not_shown()
        if not (bool(rubric) if show_images is None else show_images):
            images = []

    if not rubric:
        references = accepted_answers(task.reference)
        data["ground_truth"] = references if len(references) > 1 else references[0]
    elif task.reference not in (None, "", []) and show_reference:
        data["ground_truth"] = task.reference

    answer = without_reasoning(episode.response).strip()
    if not answer:
        return Score(0.0, False, "no final answer")
    data["proposed_answer"] = answer

    client = tools.judge_client
    prompt = JudgePrompt.of(data, rubric, scale, images)
    start = time.time()
    try:
        verdict = await client.decide(prompt)
    except PromptTooLongError as error:
        # This raises again if the task alone is too long. Only asking can tell that of a judge behind a URL.
        await client.decide(JudgePrompt.of(data | {"proposed_answer": ""}, rubric, scale, images))
        # If the episode were left out, rambling would beat a short wrong answer.
        return Score(0.0, False, f"the reply is too long: {error}")

    call = JudgeCall(client.model, prompt.messages, verdict.value, verdict.explanation, start, time.time())
    episode.judge_calls.append(call)

    best = scale if rubric else 1
    return Score(verdict.value / best, None, verdict.explanation)


@cache
def _say_images_are_not_shown() -> None:
    """Say it once in a run."""
    log.warning(
        "The judge compares answers with references, and is not shown the tasks' images. "
        "Set the reward's show_images to true if it needs them, or to false to silence this."
    )
