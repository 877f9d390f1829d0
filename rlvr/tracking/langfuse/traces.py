"""What a step and an episode look like as Langfuse traces.

Records may lack token ids, versions and times: those from `eval.url`, for example, have no ids.
"""

from collections.abc import Sequence
from typing import Any

from langfuse import LangfuseOtelSpanAttributes as Key

from rlvr.data.stored_calls import whole
from rlvr.tracking.langfuse.spans import Trace

Record = dict[str, Any]

PHASES_OUTSIDE_STEPS = ("load", "checkpoint", "export")
SCORED_METRICS = ("reward", "loss", "eval_loss")
"""These and every accuracy become scores of a step's trace."""
LEVELS = {"finished": None, "failed": "ERROR"}
"""An episode's level, by its outcome. Any other outcome is a warning."""


def add_step(trace: Trace, line: Record, timeline: Sequence[Record]) -> None:
    """Fill a trace from a line of metrics. `timeline` has the phases that its step had in any launch."""
    phases = _surviving_phases(line, timeline)
    start = min((phase["start"] for phase in phases), default=0)
    end = max((_end_of(phase) for phase in phases), default=0)
    attributes = {Key.OBSERVATION_TYPE: "span", Key.OBSERVATION_OUTPUT: line}
    trace.add(f"step {line['step']}", start, end, attributes, metadata=line)

    for phase in phases:
        attributes = {Key.OBSERVATION_TYPE: "span"}
        trace.add(phase["phase"], phase["start"], _end_of(phase), attributes, metadata={"step": line["step"]})

    for name, value in line.items():
        if name in SCORED_METRICS or name.endswith("accuracy"):
            trace.score(f"step/{name}", value)


def _surviving_phases(line: Record, timeline: Sequence[Record]) -> list[Record]:
    """Return the phases that led to a line of metrics: those of the last launch that got so far."""
    was_trained = "seconds" in line or "loss" in line  # Otherwise the step was only evaluated.
    main_phase = "update" if was_trained else "eval"
    launch = max((phase["launch"] for phase in timeline if phase["phase"] == main_phase), default=None)
    phases = [phase for phase in timeline if phase["launch"] == launch]
    if was_trained:
        return [phase for phase in phases if phase["phase"] not in PHASES_OUTSIDE_STEPS]
    return [phase for phase in phases if phase["phase"] == "eval"]


def _end_of(phase: Record) -> float:
    """Return the time at which a phase ended."""
    return phase["start"] + phase["seconds"]


def add_episode(trace: Trace, group: Record, number: int, model: str | None) -> None:
    """Fill a trace from the episode at index `number` of a group. `model` is the policy's name."""
    episode = group["episodes"][number]
    root = _add_root(trace, group, number)

    calls = whole(episode.get("calls", []))
    turns = episode.get("turns", [])
    for index, call in enumerate(calls):
        turn = turns[index] if index < len(turns) else {}
        span = _add_call(trace, call, model)
        trace.score("turn_reward", turn.get("reward"), span=span)
        _add_tool_calls(trace, call, calls[index + 1 :], turn.get("observation"))

    for case in episode.get("judge_calls", []):
        verdict = {"verdict": case["verdict"], "explanation": case["explanation"]}
        attributes = _generation(case["model"], case["messages"], verdict)
        trace.add("judge", case["start"], case["end"], attributes, metadata={})

    if episode.get("score"):
        _add_scores(trace, episode, root)


def _is_evaluation(trace: Trace) -> bool:
    """Tell whether a trace belongs to an evaluation, which Langfuse calls an experiment."""
    return Key.EXPERIMENT_ID in trace.shared


def _add_root(trace: Trace, group: Record, number: int) -> str:
    """Add the span of a whole episode, and return its id."""
    episode = group["episodes"][number]
    task = group["task"]
    outcome = episode.get("outcome", "finished")
    attributes = {
        Key.OBSERVATION_TYPE: "agent",
        Key.OBSERVATION_INPUT: task["prompt"],
        Key.OBSERVATION_OUTPUT: episode.get("response"),
        Key.OBSERVATION_LEVEL: LEVELS.get(outcome, "WARNING"),
        Key.OBSERVATION_STATUS_MESSAGE: episode.get("error") or None,
        Key.EXPERIMENT_ITEM_EXPECTED_OUTPUT: task.get("reference") if _is_evaluation(trace) else None,
    }
    metadata = {
        "step": group.get("step"),
        "set": group.get("set"),
        "task_id": group.get("task_id"),
        "sample": number,
        "outcome": outcome,
        "reference": task.get("reference"),
    }
    return trace.add("episode", episode.get("start", 0), episode.get("end", 0), attributes, metadata)


def _add_scores(trace: Trace, episode: Record, root: str) -> None:
    """Add an episode's reward, its parts and, in training, its advantage."""
    score = episode["score"]
    # The SDK's experiments attach their scores to the root span. Other scores belong to the trace.
    span = root if _is_evaluation(trace) else None
    trace.score("reward", score["reward"], comment=score.get("explanation", ""), span=span)
    trace.score("correct", score.get("correct"), span=span)
    if not _is_evaluation(trace):
        trace.score("advantage", episode.get("advantage"))
    for name, value in score.get("parts", {}).items():
        trace.score(f"reward/{name}", value, span=span)


def _generation(model: str | None, request: object, reply: object) -> Record:
    """Return the attributes of a call to a model."""
    return {
        Key.OBSERVATION_TYPE: "generation",
        Key.OBSERVATION_MODEL: model,
        Key.OBSERVATION_INPUT: request,
        Key.OBSERVATION_OUTPUT: reply,
    }


def _add_call(trace: Trace, call: Record, model: str | None) -> str:
    """Add a call to the policy, and return the id of its span."""
    request = call["messages"]
    if call.get("tools"):
        request = {"messages": call["messages"], "tools": call["tools"]}
    attributes = _generation(model, request, call.get("reply") or call["text"])

    if call.get("prompt_ids"):
        usage = {"input": len(call["prompt_ids"]), "output": len(call["sampled_ids"])}
        attributes[Key.OBSERVATION_USAGE_DETAILS] = usage
    if call.get("versions"):  # Weights may change in the middle of a reply.
        oldest = min(call["versions"])
        newest = max(call["versions"])
        attributes[Key.VERSION] = str(oldest) if oldest == newest else f"{oldest}-{newest}"

    name = call.get("agent") or "policy"
    metadata = {"truncated": call.get("truncated")}
    return trace.add(name, call.get("start", 0), call.get("end", 0), attributes, metadata)


def _add_tool_calls(trace: Trace, call: Record, later_calls: Sequence[Record], observation: object) -> None:
    """Add a span for each tool that a reply called.

    The gateway does not see a tool run. So a span lasts from the reply to the first call that has its result.
    If there is no such call, the result is taken from the environment's `observation`.
    """
    start = call.get("end", 0)
    for index, tool_call in enumerate(call.get("reply", {}).get("tool_calls") or []):
        found = _find_result(tool_call.get("id"), later_calls)
        if found:
            result, end = found
        else:
            result = _observed_result(observation, index)
            end = start

        attributes = {
            Key.OBSERVATION_TYPE: "tool",
            Key.OBSERVATION_INPUT: tool_call["function"].get("arguments"),
            Key.OBSERVATION_OUTPUT: result,
        }
        metadata = {"tool_call_id": tool_call.get("id")}
        trace.add(tool_call["function"]["name"], start, end, attributes, metadata)


def _find_result(tool_call_id: str | None, calls: Sequence[Record]) -> tuple[object, float] | None:
    """Return a tool call's result and the start of the first call that has it, or None if none does."""
    for call in calls:
        for message in reversed(call["messages"]):
            if message.get("role") == "tool" and message.get("tool_call_id") == tool_call_id:
                return message.get("content"), call.get("start", 0)
    return None


def _observed_result(observation: object, index: int) -> object:
    """Return what an environment answered to one of a turn's tool calls. One text answers them all."""
    if not isinstance(observation, list):
        return observation or None
    return observation[index] if index < len(observation) else None
