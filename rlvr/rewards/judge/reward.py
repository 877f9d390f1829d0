"""The reward `judge`."""

import time
from typing import Annotated, Any

from pydantic import Field

from rlvr.rewards.base import accepted_answers
from rlvr.rewards.judge.cases import Case
from rlvr.rewards.tools import Tools
from rlvr.rewards.verifiers.answers import without_reasoning
from rlvr.types import Episode, JudgeCall, Score, Task


async def judge(
    tools: Tools,
    task: Task,
    episode: Episode,
    rubric: str | None = None,
    scale: Annotated[int, Field(ge=1, le=9)] = 4,
    show_question: bool = True,
    show_reference: bool = True,
) -> Score:
    """Give 1 if the judge finds the answer to be the reference, or by a rubric, its score over `scale`."""
    data: dict[str, Any] = {"question": task.prompt} if show_question and task.prompt else {}
    if not rubric:
        answers = accepted_answers(task.reference)
        data["ground_truth"] = answers if len(answers) > 1 else answers[0]
    elif task.reference not in (None, "", []) and show_reference:
        data["ground_truth"] = task.reference
    if not (answer := without_reasoning(episode.response).strip()):
        return Score(0.0, False, "no final answer")
    case, start = Case.of(data | {"proposed_answer": answer}, rubric, scale), time.time()
    verdict = await tools.judge_client.decide(case)
    episode.judge_calls.append(
        JudgeCall(
            tools.judge_client.model, case.messages, verdict.value, verdict.explanation, start, time.time()
        )
    )
    return Score(verdict.value / (scale if rubric else 1), None, verdict.explanation)
