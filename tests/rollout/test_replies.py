"""Tool calls in a reply's text."""

import json

import pytest

from rlvr.rollout.replies import find_calls


def tools_with(schema):
    parameters = {"properties": {"a": schema}, "$defs": {"Digit": {"type": "string"}}}
    return [{"function": {"name": "f", "parameters": parameters}}]


def tagged(value):
    return f"<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, " FALSE ", False),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "perhaps", "perhaps"),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "None", None),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "array"}, "['x', True, (1, None)]", ["x", True, [1, None]]),
        ({"type": "object"}, "{'x': False}", {"x": False}),
        ({"type": "array"}, "[print(1)]", "[print(1)]"),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
        ({"type": "string"}, "True", "True"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "3", "3"),
        ({"enum": ["True", "None"]}, "True", "True"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Digit"}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer"}, "None", None),
        ({}, "False", False),
    ],
)
def test_a_parameter_gets_the_type_of_its_schema(schema, text, value):
    (call,) = find_calls(tagged(text), tools_with(schema))["tool_calls"]
    assert json.dumps(call["arguments"]) == json.dumps({"a": value})


@pytest.mark.parametrize(
    "value", ["end with </tool_call>", "<tool_call>{}</tool_call>", "<function=g></function>"]
)
def test_an_argument_may_spell_the_tags_of_a_call(value):
    call = {"name": "f", "arguments": {"a": value}}
    for spelled in (
        f"<tool_call>{json.dumps(call)}</tool_call>",
        f"<tool_call>\n{tagged(value)}\n</tool_call>",
        tagged(value),
    ):
        found = find_calls(f"Before {spelled}{spelled}after", tools_with({"type": "string"}))
        assert found == {"content": "Before after", "tool_calls": [call, call]}


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call></tool_call>",
        '<tool_call>{"name": "f"} {"name": "f"}</tool_call>',
        '<tool_call>{"name": "f</tool_call>',
        "<function=f><parameter=a>1</parameter>",
        f"<function=f><parameter=a>1</function>{tagged(2)}",
    ],
)
def test_a_malformed_call_is_refused(text):
    with pytest.raises(ValueError):
        find_calls(text, tools_with({"type": "string"}))
