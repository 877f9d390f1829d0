"""Nothing that shapes a prompt or a target is dropped in silence: it is used, refused or warned of."""

import json

import pytest

from rlvr.data.demonstrations import is_trained, trained_messages
from rlvr.data.sources import read_part
from rlvr.errors import RunError
from tests.data.test_preferences import assistant, user

ANSWERS = {
    "tasks": {"answer": "c"},
    "demonstrations": {"answer": "c"},
    "pairs": {"chosen": "c", "rejected": "d"},
    "labels": {"completion": "c", "label": True},
}
STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
CALL = {"name": "stock", "arguments": {"item": "bolt"}}


def system(text):
    return {"role": "system", "content": text}


def turn(speaker, value):
    return {"from": speaker, "value": value}


@pytest.fixture
def read(tmp_path):
    def read(content, form="tasks", **source):
        file = tmp_path / "rows"
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return list(read_part("data.train", {"file": str(file), **source}, form=form).tasks)

    return read


@pytest.fixture
def conversation(read):
    return lambda row, **source: read(row, "demonstrations", **source)[0].reference[0]


def prompt_of(task, form):
    messages = task.messages if form == "tasks" else task.reference[0]["messages"][:-1]
    return [{"role": message["role"], "content": message["content"]} for message in messages]


@pytest.mark.parametrize("form", ANSWERS)
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Body": "14 jars. 5 go.", "Question": "How many?"}, [user("14 jars. 5 go.\n\nHow many?")]),
        ({"article": "It rained.", "question": "Why?"}, [user("It rained.\n\nWhy?")]),
        ({"table": [["a", 1]], "question": "Sum?"}, [user('[["a", 1]]\n\nSum?')]),
        ({"instruction": "Why?", "context": "It rained."}, [user("It rained.\n\nWhy?")]),
        (
            {"instruction": "Be exact.", "question": "Sum?", "input": "3 4"},
            [user("Be exact.\n\nSum?\n\n3 4")],
        ),
        ({"question": "Q", "options": "a ) 15 , c ) 30"}, [user("Q\n\na ) 15 , c ) 30")]),
        ({"question": "Q", "options": "['x', 'y']"}, [user("Q\n\n(A) x\n(B) y")]),
        ({"question": "Q", "options": "['x' 'y']"}, [user("Q\n\n['x' 'y']")]),
        ({"question": "Q", "options": {"B": "y", "A": "x"}}, [user("Q\n\n(A) x\n(B) y")]),
        ({"question": "3 or 5?", "Option A": 3, "Option B": 5}, [user("3 or 5?\n\n(A) 3\n(B) 5")]),
        ({"system": "In cm.", "question": "Q"}, [system("In cm."), user("Q")]),
        ({"System Prompt": "In cm.", "prompt": [user("Q")]}, [system("In cm."), user("Q")]),
        ({"system": "In cm.", "prompt": [system("Hi."), user("Q")]}, [system("In cm.\n\nHi."), user("Q")]),
        (
            {"system": "S", "instruction": "Doubled?", "input": "", "history": [["3 + 4?", "7"]]},
            [system("S"), user("3 + 4?"), assistant("7"), user("Doubled?")],
        ),
        (
            {
                "prompt": [system("S"), user("Q")],
                "history": json.dumps([turn("human", "x"), turn("gpt", "y")]),
            },
            [system("S"), user("x"), assistant("y"), user("Q")],
        ),
        ({"prompt": [turn("human", "Q")]}, [user("Q")]),
        ({"prompt": json.dumps([turn("human", "Q")])}, [user("Q")]),
        ({"prompt": [{"role": "Human", "content": "Q"}]}, [user("Q")]),
        ({"prompt": [user([{"type": "text", "text": "Q"}])]}, [user("Q")]),
    ],
)
def test_every_form_uses_the_columns_that_shape_a_prompt(read, warnings_log, form, row, prompt):
    (task,) = read(row | ANSWERS[form], form)
    assert prompt_of(task, form) == prompt
    assert not warnings_log()


@pytest.mark.parametrize("form", ANSWERS)
@pytest.mark.parametrize(
    ("row", "more"),
    [
        ({"question": "Q"}, {"system": "", "history": [], "images": [], "image": None, "options": ""}),
        ({"question": "Q"}, {"image": "python:3.12", "table": "users", "paragraph": 3, "system": 1}),
        ({"question": "14 jars. How many?"}, {"body": "14 jars."}),
        ({"question": "Q a) x b) y"}, {"options": "a) x b) y"}),
        ({"question": "Q a) x b) y"}, {"option_a": "x", "option_b": "y"}),
        ({"prompt": [system("In cm."), user("Q")]}, {"system": "In cm."}),
        ({"prompt": [user("x"), assistant("y"), user("Q")]}, {"history": [["x", "y"]]}),
    ],
)
def test_columns_that_add_nothing_change_nothing(read, warnings_log, form, row, more):
    (plain,) = read(row | ANSWERS[form], form)
    (task,) = read(row | more | ANSWERS[form], form)
    assert (task.prompt, task.reference) == (plain.prompt, plain.reference)
    assert not warnings_log()


@pytest.mark.parametrize("form", ANSWERS)
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q", "video_url": "https://example.org/3"}, "`video_url` holds"),
        ({"prompt": [user("Q") | {"audio": ["3.wav"]}]}, "`audio` holds"),
        ({"prompt": [user([{"type": "text", "text": "Q"}, {"type": "video"}])]}, "type 'video'"),
        ({"question": "Q", "history": "Had a cough."}, "`history` is no list of messages"),
        ({"question": "Q", "system": ["x + y = 3"]}, "`system` is not text"),
        ({"question": "Q", "context": {"x": 3}}, "`context` is neither text"),
        ({"question": "Q", "choices": list(range(27))}, "more options than there are letters"),
        ({"question": "Q", "option_a": "x", "option_c": "z"}, "an option is missing"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(read, form, row, expected):
    with pytest.raises(RunError, match=f"line 1: .*{expected}"):
        read(row | ANSWERS[form], form)


def test_a_column_that_is_not_added_is_warned_of(read, warnings_log):
    row = {"system": "In cm.", "Frage": "Q", "Body": "14 jars.", "answer": 9}
    (task,) = read(row, columns={"prompt": "Frage"})
    assert task.prompt == [system("In cm."), user("Q")]
    assert task.metadata == {"system": "In cm.", "Body": "14 jars.", "answer": 9}
    assert "not shown the column `Body`" in warnings_log()

    read({"question": "Q", "solution": "First add.", "answer": 9}, "demonstrations")
    assert "not shown the column `solution`" in warnings_log()


def test_a_reply_is_never_added_to_its_prompt(read, conversation):
    row = {"question": "Tell a story.", "story": "It rained."}
    assert read(row, columns={"reference": "story"})[0].prompt == "Tell a story."
    talk = conversation(row, columns={"reference": "story"})
    assert talk["messages"] == [user("Tell a story."), assistant("It rained.")]


def test_the_number_of_an_option_becomes_its_letter(read, conversation):
    assert read({"question": "Q", "option1": "x", "option2": "y", "answer": "1"})[0].reference == "A"
    assert conversation({"question": "Q", "choices": ["x", "y"], "answer": 1})["messages"][-1] == assistant(
        "B"
    )
    with pytest.raises(RunError, match="write its letter"):
        read({"question": "Q", "choice1": "x", "choice2": "y", "label": 0})


def test_a_spreadsheets_errors_are_no_references(read, warnings_log):
    table = "question,answer\na,4\nb,#N/A\nc,#DIV/0!\nd,#WERT!\ne,Err:502\nf,#FF0000\n"
    assert [task.reference for task in read(table)] == ["4", "#FF0000"]
    assert "4 row(s) have no reference" in warnings_log()

    with pytest.raises(RunError, match="line 2: the row has no prompt"):
        read("question,answer\n#REF!,4\n")
    with pytest.raises(RunError, match="line 3: the row is no conversation"):
        read(table, "demonstrations")


def test_a_row_that_is_a_list_of_turns(read):
    row = [turn("human", "9 squared?"), {"from": "assistant", "ground_truth": {"value": "81"}}]
    for content in ([row, row], f"{json.dumps(row)}\n{json.dumps(row)}\n"):
        assert [(task.prompt, task.reference) for task in read(content)] == [([user("9 squared?")], "81")] * 2


@pytest.mark.parametrize(
    ("truth", "reference"),
    [
        ({"target": ["iron", "ferrum"]}, ["iron", "ferrum"]),
        ({"target": 24, "numbers": [4, 6]}, {"target": 24, "numbers": [4, 6]}),
    ],
    ids=["Search-R1", "Countdown"],
)
def test_only_a_lone_target_is_unwrapped(read, truth, reference):
    assert read({"prompt": [user("Q")], "reward_model": {"ground_truth": truth}})[0].reference == reference


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("42") | {"thinking": "Six sevens."}]},
        {"messages": [user("Q"), assistant("42") | {"reasoning": "Six sevens."}]},
        {
            "messages": [
                user("Q"),
                assistant([{"type": "thinking", "thinking": "Six sevens."}, {"text": "42"}]),
            ]
        },
        {"messages": [user("Q"), assistant("42")], "reasoning": "Six sevens."},
        {"question": "Q", "reasoning": "Six sevens.", "answer": "42"},
        {"Question": "Q", "Complex_CoT": "Six sevens.", "Response": "42"},
    ],
)
def test_thinking_is_kept(conversation, row):
    assert conversation(row)["messages"][-1] == assistant("42") | {"reasoning_content": "Six sevens."}


@pytest.mark.parametrize(
    ("reasoning", "reply"), [("on", "42"), ("Hm.", "<think>So.</think>42"), ("Hm.", "Hm. 42")]
)
def test_thinking_is_not_made_up_or_doubled(conversation, reasoning, reply):
    row = {"question": "Q", "reasoning": reasoning, "answer": reply}
    assert conversation(row)["messages"][-1] == assistant(reply)


@pytest.mark.parametrize("mask", [{"loss": 0}, {"step_loss_mask": 0}, {"train": False}, {"weight": "0"}])
def test_a_masked_turn_is_not_trained(conversation, mask):
    messages = [
        user("Q"),
        assistant("54") | mask,
        user("Again.") | {"loss": 0},
        assistant("56") | {"loss": 1},
    ]
    expected = [user("Q"), assistant("54") | {"weight": 0}, user("Again."), assistant("56")]
    assert conversation({"messages": messages})["messages"] == expected


def test_a_greeting_is_not_trained_and_is_not_the_whole_prompt(read):
    row = {"system": "S", "conversations": [turn("gpt", "Hello."), turn("human", "Q"), turn("gpt", "4")]}
    (task,) = read(row, "demonstrations")
    assert [message["content"] for message in task.messages] == ["S", "Hello.", "Q"]
    assert trained_messages(task.reference) == [assistant("4")]


@pytest.mark.parametrize(
    "turns",
    [
        [turn("function_call", json.dumps(CALL)), turn("observation", "12")],
        [turn("function_call", json.dumps([CALL])), turn("environment", "12")],
        [assistant(None) | {"function_call": CALL}, {"role": "function", "content": "12"}],
        [assistant(""), {"role": "tool_call", "content": json.dumps(CALL)}, turn("tool_response", "12")],
    ],
)
def test_tool_calls_in_other_formats(conversation, turns):
    row = {
        "conversations": [turn("human", "Q"), *turns, turn("gpt", "Twelve.")],
        "tools": json.dumps([STOCK]),
    }
    talk = conversation(row)
    _, call, result, _ = talk["messages"]
    assert call == assistant("") | {"tool_calls": [{"id": "000000000", "type": "function", "function": CALL}]}
    assert result == {"role": "tool", "content": "12"}
    assert talk["tools"] == [{"type": "function", "function": STOCK}]


def test_turns_of_parallel_calls_are_one_reply(conversation):
    calls = [turn("function_call", json.dumps(CALL))] * 2
    _, reply = conversation({"conversations": [turn("human", "Q"), *calls]})["messages"]
    assert [call["id"] for call in reply["tool_calls"]] == ["000000000", "000000001"]


def test_a_pair_in_one_list_with_a_history_that_is_not_trained(read):
    row = {"instruction": "Doubled?", "input": "", "history": [["3 + 4?", "7"]], "output": ["14", "8"]}
    (task,) = read(row, "pairs")
    trained = [[message for message in side["messages"] if is_trained(message)] for side in task.reference]
    assert trained == [[assistant("14")], [assistant("8")]]
    with pytest.raises(RunError, match="`output` has 3 answers"):
        read(row | {"output": ["14", "8", "9"]}, "pairs")
