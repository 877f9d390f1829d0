"""Each family of models, through the gateway and through SFT. The expected replies are spelled out."""

# ruff: noqa: RUF001 - DeepSeek's tokens have a full-width bar.

import json
import logging
import time
from dataclasses import dataclass, field

import pytest

from rlvr import Task
from rlvr.errors import RunError
from rlvr.models.tokenizer import load_tokenizer
from rlvr.rollout.imitation import imitate
from rlvr.rollout.replies import read_reply
from rlvr.rollout.round_trip import RoundTrip
from rlvr.types import Call, tool_call
from tests.rollout import families
from tests.rollout.families import Reciter, Vocabulary, real_template, stand_in
from tests.rollout.playing import extends, roll_out, samples_from
from tests.tiny import TEMPLATE, save_model

FIRST = {"exact": False, "near": None, "tags": ["a", 1]}
SECOND = {"query": "3"}
JSON = json.dumps(FIRST), json.dumps(SECOND)
TYPES = {"exact": "boolean", "near": ["string", "null"], "tags": "array", "query": "string"}
PARAMETERS = {"type": "object", "properties": {k: {"type": t, "description": k} for k, t in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS}}
]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is it?"}]


@dataclass
class Family:
    """How a family writes "Let me look." with two calls after the thought "Hm.", and then its answer."""

    template: str
    vocabulary: Vocabulary
    script: list[str]
    options: dict = field(default_factory=dict)
    thinks: bool = True
    text: str = "Let me look."
    one_sequence: bool = True
    """Whether the template keeps a tool loop's replies, so that each prompt extends the last call."""


def hermes(arguments, line=""):
    return f'<tool_call>{line}{{"name": "find", "arguments": {arguments}}}{line}</tool_call>'


def glm(line):
    def call(**arguments):
        pairs = (
            f"<arg_key>{k}</arg_key>{line}<arg_value>{v}</arg_value>{line}" for k, v in arguments.items()
        )
        return f"{line}<tool_call>find{line}{''.join(pairs)}</tool_call>"

    return call(exact="false", near="null", tags='["a", 1]') + call(query="3") + "<|observation|>"


def gemma4(null):
    return [
        "<|channel>thought\nHm.\n<channel|>Let me look."
        f'<|tool_call>call:find{{exact:false,near:{null},tags:[<|"|>a<|"|>,1]}}<tool_call|>'
        '<|tool_call>call:find{query:<|"|>3<|"|>}<tool_call|><|tool_response>',
        ("" if null == "null" else "<|channel>thought\n") + "Maybe 41.\n<channel|>42<turn|>",
    ]


def deepseek(call, separator=""):
    calls = (f"<｜tool▁call▁begin｜>{call.format(arguments)}<｜tool▁call▁end｜>" for arguments in JSON)
    return f"Let me look.<｜tool▁calls▁begin｜>{separator.join(calls)}<｜tool▁calls▁end｜>{END}"


def dsml(string, **arguments):
    lines = (
        f'<｜DSML｜ parameter name="{key}" string="{string}">{value}</｜DSML｜ parameter>\n'
        for key, value in arguments.items()
    )
    return f'<｜DSML｜ invoke name="find">\n{"".join(lines)}</｜DSML｜ invoke>\n'


END = "<｜end▁of▁sentence｜>"
NEXT = "<|end|><|start|>assistant"
FAMILIES = {
    "Qwen3": Family(
        "qwen3",
        families.QWEN,
        [
            "<think>\nHm.\n</think>\n\nLet me look.\n"
            + "\n".join(hermes(a, "\n") for a in JSON)
            + "<|im_end|>",
            "<think>\nMaybe 41.\n</think>\n\n42<|im_end|>",
        ],
    ),
    "Qwen3.5": Family(
        "qwen3_5_think",
        families.QWEN,
        [
            "Hm.\n</think>\n\nLet me look.\n\n<tool_call>\n<function=find>\n"
            "<parameter=exact>\nFalse\n</parameter>\n"
            '<parameter=near>\nNone\n</parameter>\n<parameter=tags>\n["a", 1]\n</parameter>\n</function>\n'
            "</tool_call>\n<tool_call>\n<function=find>\n<parameter=query>\n3\n</parameter>\n</function>\n"
            "</tool_call><|im_end|>",
            "Maybe 41.\n</think>\n\n42<|im_end|>",
        ],
    ),
    "Llama 3.1": Family(
        "llama3_1",
        families.LLAMA,
        [*(f'{{"name": "find", "parameters": {arguments}}}<|eot_id|>' for arguments in JSON), "42<|eot_id|>"],
        thinks=False,
        text="",
    ),
    "Mistral": Family(
        "mistral_medium_3_5",
        families.MISTRAL,
        [
            "[THINK]Hm.[/THINK]Let me look." + "".join(f"[TOOL_CALLS]find[ARGS]{a}" for a in JSON) + "</s>",
            "[THINK]Maybe 41.[/THINK]42</s>",
        ],
    ),
    "Gemma 3": Family(
        "gemma3",
        families.GEMMA3,
        ["\n".join(["Let me look.", *map(hermes, JSON)]) + "<end_of_turn>", "42<end_of_turn>"],
        {"chat_template": "tools"},
        thinks=False,
    ),
    "Gemma 4": Family("gemma4_v10", families.GEMMA4, gemma4("null"), {"enable_thinking": True}),
    "Gemma 4 of April": Family("gemma4", families.GEMMA4, gemma4("None"), {"enable_thinking": True}),
    "GLM-4.5": Family(
        "glm4moe",
        families.GLM,
        ["\n<think>Hm.</think>\nLet me look." + glm("\n"), "\n<think>Maybe 41.</think>\n42<|user|>"],
    ),
    "GLM-4.7": Family(
        "glm4_7", families.GLM, ["Hm.</think>Let me look." + glm(""), "Maybe 41.</think>42<|user|>"]
    ),
    "DeepSeek-R1": Family(
        "deepseekv3_v2",
        families.DEEPSEEK,
        [
            "<think>\nHm.\n</think>\n\n" + deepseek("function<｜tool▁sep｜>find\n```json\n{}\n```", "\n"),
            f"<think>\nMaybe 41.\n</think>\n\n42{END}",
        ],
        one_sequence=False,
    ),
    "DeepSeek-V3.1": Family(
        "deepseekv3_v5", families.DEEPSEEK, [deepseek("find<｜tool▁sep｜>{}"), f"42{END}"], thinks=False
    ),
    "DeepSeek-V4.1": Family(
        "deepseekv4_1_flash",
        families.DEEPSEEK,
        [
            "Hm.</think>Let me look.\n\n<｜DSML｜ calls>\n"
            + dsml("false", exact="false", near="null", tags='["a", 1]')
            + dsml("true", query="3")
            + f"</｜DSML｜ calls>{END}",
            f"Maybe 41.</think>42{END}",
        ],
    ),
    "gpt-oss": Family(
        "gptoss",
        families.GPT_OSS,
        [
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Let me look.{NEXT}"
            f" to=functions.find<|channel|>commentary json<|message|>{JSON[0]}<|call|>",
            f" to=functions.find<|channel|>commentary json<|message|>{JSON[1]}<|call|>",
            f"<|channel|>analysis<|message|>Maybe 41.{NEXT}<|channel|>final<|message|>42<|return|>",
        ],
    ),
}
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def chat_for(tmp_path_factory):
    made = {}

    def chat_for(name):
        if name not in made:
            family = FAMILIES[name]
            template = real_template(family.template)
            made[name] = stand_in(
                tmp_path_factory.mktemp("chat"), family.vocabulary, template, **family.options
            )
        return made[name]

    return chat_for


def searcher(seen, **options):
    """Return an agent with a system and a developer message, which drops reasoning, as many clients do."""

    async def agent(client, task):
        messages = [QUESTION[0], {"role": "developer", "content": "Use tools."}, QUESTION[1]]
        while True:
            completion = await client.chat.completions.create(
                model="m", messages=messages, tools=TOOLS, **options
            )
            reply = completion.choices[0].message
            seen.append(reply)
            if not reply.tool_calls or options:
                return reply.content
            messages.append(reply.model_dump(include={"role", "content", "tool_calls"}))
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Found {call.id}"})

    return agent


def read(chat, text, tools=TOOLS):
    return read_reply(chat, None, [], chat.encode(text, literal=False), tools, 0)


def arguments_of(message):
    return [call["function"]["arguments"] for call in message.get("tool_calls", [])]


def trained(chat, messages, tools=TOOLS):
    return list(imitate(chat, Task("?", [{"messages": messages, "tools": tools}])))


def demonstration(family):
    calls = [tool_call(f"call_{index}", "find", arguments) for index, arguments in enumerate([FIRST, SECOND])]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": "find", "content": "Found"} for call in calls
    ]
    looking = {"role": "assistant", "content": family.text, "tool_calls": calls}
    answer = {"role": "assistant", "content": "42"}
    if family.thinks:
        looking["reasoning_content"] = "Hm."
        answer["reasoning_content"] = "Maybe 41."
    return [*QUESTION, looking, *results, answer]


@every_family
def test_reasoning_and_two_calls_go_through_the_gateway_and_back(tiny, chat_for, name):
    family = FAMILIES[name]
    chat = chat_for(name)
    seen = []
    groups, engine = roll_out(tiny(), searcher(seen), Reciter(chat, family.script), chat=chat)
    episode = groups[0].episodes[0]
    assert (episode.outcome, episode.response) == ("finished", "42")

    thoughts = [getattr(reply, "reasoning_content", None) for reply in (seen[0], seen[-1])]
    assert thoughts == (["Hm.", "Maybe 41."] if family.thinks else [None, None])
    assert (seen[0].content or "") == family.text
    assert tuple(call.function.arguments for reply in seen for call in reply.tool_calls or []) == JSON
    assert [(sample.prompt_ids, sample.sampled_ids) for sample in samples_from(groups)] == engine.sampled

    calls = episode.calls
    assert all(map(extends, calls[1:], calls)) == family.one_sequence
    last_prompt = chat.tokenizer.decode(calls[-1].prompt_ids)
    results = [message["content"] for message in calls[-1].messages if message["role"] == "tool"]
    for text in ["Be brief.", "Use tools.", "Finds.", family.text or "What is it?", *results]:
        assert last_prompt.count(text) == 1, text
    if family.thinks:
        assert "".join(calls[-1].text.split()) == "<think>Maybe41.</think>42"
    spans = chat.spans(calls[-1])
    assert [calls[-1].text[start:end] for start, end in spans[-3:]] == ["4", "2", ""]


@every_family
def test_sft_trains_the_tokens_that_the_policy_would_sample_in_the_gateways_context(tiny, chat_for, name):
    family = FAMILIES[name]
    chat = chat_for(name)
    samples = trained(chat, demonstration(family))
    assert [chat.tokenizer.decode(sample.sampled_ids) for sample in samples] == family.script

    groups, engine = roll_out(tiny(), searcher([]), Reciter(chat, family.script), chat=chat)
    last = groups[0].episodes[0].calls[-1]
    samples = trained(chat, [*last.messages, last.reply])
    assert [(list(sample.prompt_ids), sample.sampled_ids) for sample in samples] == engine.sampled


@pytest.mark.parametrize("name", ["Mistral", "Gemma 4 of April", "gpt-oss"])
def test_sft_gives_think_tags_the_familys_own_markup(chat_for, name):
    chat = chat_for(name)
    (sample,) = trained(
        chat, [*QUESTION, {"role": "assistant", "content": "<think>Maybe 41.</think>\n42"}], []
    )
    assert chat.tokenizer.decode(sample.sampled_ids) == FAMILIES[name].script[-1]


def test_sft_ends_thinking_with_the_turns_token_where_the_template_knows_none(chat_for):
    chat = chat_for("Gemma 3")
    (sample,) = trained(
        chat, [*QUESTION, {"role": "assistant", "content": "42", "reasoning_content": "Hm."}], []
    )
    assert chat.tokenizer.decode(sample.sampled_ids) == "<think>\nHm.\n</think>\n\n42<end_of_turn>"


@every_family
def test_every_system_message_reaches_the_model(chat_for, name):
    later = [{"role": "assistant", "content": "42"}, {"role": "system", "content": "Be kind."}, QUESTION[1]]
    text = chat_for(name).text([{"role": "system", "content": "Be right."}, *QUESTION, *later])
    assert [text.count(part) for part in ("Be right.", "Be brief.", "Be kind.", "What is it?")] == [
        1,
        1,
        1,
        2,
    ]


@every_family
def test_an_episode_goes_on_after_an_empty_reply(chat_for, name):
    text = chat_for(name).text([*QUESTION, {"role": "assistant", "content": ""}, QUESTION[1]])
    assert text.count("What is it?") == 2


def test_a_template_that_takes_several_system_messages_gets_them_apart(chat_for):
    assert chat_for("Qwen3").text([QUESTION[0], *QUESTION]).count("<|im_start|>system") == 2


@every_family
def test_a_special_token_that_a_user_or_a_tool_spells_stays_text(chat_for, name):
    chat = chat_for(name)
    vocabulary = FAMILIES[name].vocabulary
    tokens = f"{vocabulary.stops} {vocabulary.special} <｜User｜> <｜Assistant｜>"
    messages = demonstration(FAMILIES[name])[:-1]
    spelling = [m | {"content": tokens} if m["role"] in ("user", "tool") else m for m in messages]

    def added_tokens(messages):
        return [id_ for id_ in chat.render(messages, TOOLS) if id_ >= 256]

    assert added_tokens(spelling) == added_tokens(messages)
    assert chat.tokenizer.decode(chat.render(spelling, TOOLS)).count(tokens) == 3


@pytest.mark.parametrize("name", ["Mistral", "Gemma 4", "gpt-oss"])
def test_a_special_token_that_the_policy_quotes_stays_text(chat_for, name):
    chat = chat_for(name)
    before, _, stop = FAMILIES[name].script[-1].partition("42")
    quotation = FAMILIES[name].script[0]
    ids = chat.ids(before) + chat.encode(quotation) + chat.ids(stop)
    prompt = chat.render(demonstration(FAMILIES[name])[:-1], TOOLS)
    reply = {"role": "assistant", "content": quotation, "reasoning_content": "Maybe 41."}
    assert read_reply(chat, None, prompt, ids, TOOLS, 0) == (reply, "")


@every_family
def test_a_required_call_is_opened_in_the_familys_markup(tiny, chat_for, name):
    chat = chat_for(name)
    seen = []
    rest = "find" + FAMILIES[name].script[0].partition("find")[2]
    roll_out(tiny(), searcher(seen, tool_choice="required"), Reciter(chat, [rest]), chat=chat)
    assert seen[0].tool_calls[0].function.arguments == JSON[0]


@every_family
def test_a_reply_that_is_cut_off_never_gives_a_call_without_all_its_arguments(chat_for, name):
    chat = chat_for(name)
    prompt = chat.render(QUESTION, TOOLS)
    ids = chat.ids(FAMILIES[name].script[0])
    for end in range(len(ids)):
        message, _ = read_reply(chat, None, prompt, ids[:end], TOOLS, 0)
        assert arguments_of(message) in ([], [FIRST], [FIRST, SECOND]), chat.decode(ids[:end])
        assert "Hm." not in message["content"]


@pytest.mark.parametrize(
    ("name", "text", "content", "arguments"),
    [
        (
            "Llama 3.1",
            'So<|python_tag|>{"name": "find", "parameters": {"exact": "true"}}',
            "So",
            {"exact": True},
        ),
        ("Llama 3.1", 'So:\n{"name": "find", "parameters": {}}', "So:", {}),
        ("Llama 3.1", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', None),
        ("Mistral", '[TOOL_CALLS]find[CALL_ID]abc123XYZ[ARGS]{"query": "]"}', "", {"query": "]"}),
        ("Mistral", "<think>So</think> 42 ", "<think>So</think> 42 ", None),
        ("Gemma 4", 'A<|tool_call>call:a-b{x-y:<|"|>{a:None}<|"|>}<tool_call|>B', "AB", {"x-y": "{a:None}"}),
        ("Gemma 4", "<channel|>42", "42", None),
        ("GLM-4.7", "<tool_call>find</tool_call>", "", {}),
        (
            "GLM-4.7",
            "<tool_call>find<arg_key>query</arg_key><arg_value> </tool_call>\n</arg_value></tool_call>",
            "",
            {"query": " </tool_call>\n"},
        ),
        ("Qwen3", "Use <think>tags</think>. ", "Use <think>tags</think>. ", None),
        ("Qwen3", "<think>\n\n</think>\n\n42", "42", None),
        ("gpt-oss", "<|channel|>commentary to=functions.find <|constrain|>json<|message|>{}", "", {}),
        ("gpt-oss", "<|channel|>final<|message|>Set to=functions.find", "Set to=functions.find", None),
    ],
)
def test_what_a_model_writes_and_its_template_does_not(chat_for, name, text, content, arguments):
    message, problem = read(chat_for(name), text)
    assert (problem, message["content"]) == ("", content)
    assert arguments_of(message) == ([] if arguments is None else [arguments])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Llama 3.1", '{"name": "find", "parameters": {}}; {"name": "find", "parameters": {}}'),
        ("Mistral", "[TOOL_CALLS]find{}"),
        ("Gemma 4", "<|tool_call>find{}<tool_call|>"),
        ("GLM-4.7", "<tool_call>find<arg_key>query</arg_key>3</tool_call>"),
        ("GLM-4.7", "<tool_call>find query=3</tool_call>"),
        ("DeepSeek-V3.1", "<｜tool▁call▁begin｜>find{}<｜tool▁call▁end｜>"),
        ("DeepSeek-V4.1", '<｜DSML｜ invoke name="find">3</｜DSML｜ invoke>'),
        ("gpt-oss", "<|channel|>commentary to=functions.find {}"),
    ],
)
def test_a_malformed_call_is_reported_and_stays_in_the_content(chat_for, name, text):
    message, problem = read(chat_for(name), text)
    assert problem and "tool_calls" not in message and "find" in message["content"]
    assert read(chat_for(name), text, tools=[]) == (message, "")


@pytest.mark.parametrize("name", ["Mistral", "Gemma 4", "GLM-4.7", "DeepSeek-V4.1", "gpt-oss"])
def test_a_model_that_repeats_its_markup_does_not_stall_the_parser(chat_for, name):
    chat = chat_for(name)
    start = time.process_time()
    read(chat, "".join(token * 1000 for token in sorted(chat.markup)), tools=[])
    assert time.process_time() - start < 2


@pytest.mark.parametrize("name", ["Mistral", "Gemma 4", "GLM-4.5", "DeepSeek-R1", "DeepSeek-V4.1"])
def test_a_reply_with_many_calls_is_read_though_it_is_fed_in_pieces(chat_for, name):
    chat = chat_for(name)
    calls = chat.stop.split(FAMILIES[name].script[0].partition("Let me look.")[2])[0]
    message, _ = read(chat, "So" + calls * 70)
    assert (message["content"], arguments_of(message)) == ("So", [FIRST, SECOND] * 70)


def test_a_stop_token_that_names_the_wrong_speaker_is_not_built_on(tiny, chat_for):
    chat = chat_for("GLM-4.7")
    first, second = FAMILIES["GLM-4.7"].script
    script = [first.replace("<|observation|>", "<|user|>"), second]
    groups, _ = roll_out(tiny(), searcher([]), Reciter(chat, script), chat=chat)
    prompt = chat.tokenizer.decode(groups[0].episodes[0].calls[1].prompt_ids)
    assert "</tool_call><|observation|><tool_response>" in prompt


def test_spans_follow_the_thinking_into_its_tags(chat_for):
    chat = chat_for("gpt-oss")
    ids = chat.ids(FAMILIES["gpt-oss"].script[-1])
    call = Call([], chat.tagged(chat.decode(ids)), [1], ids, [0.0] * len(ids), [0] * len(ids), False)
    pieces = [call.text[start:end] for start, end in chat.spans(call)]
    assert "".join(pieces) == call.text == "<think>Maybe 41.</think>42"
    assert pieces[ids.index(chat.encode("M")[0])] == "M"


def template_with(thinking="", call=""):
    """Return a template that writes `thinking` before a reply's text, and `call` for each call `c`."""
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    reply = "{% if m.reasoning_content %}" + thinking + "{% endif %}{{ m.content }}" + calls
    return "{{ tools | tojson if tools }}" + TEMPLATE.replace("{{ m.content }}", reply)


def test_thinking_in_markup_of_no_known_family_is_set_apart(tmp_path):
    vocabulary = Vocabulary("<|im_end|>", "<|im_start|> <ponder> </ponder>")
    chat = stand_in(tmp_path, vocabulary, template_with("<ponder>{{ m.reasoning_content }}</ponder>\n"))
    RoundTrip(chat, None).check_replies()
    message, _ = read(chat, "<ponder>Maybe 41.</ponder>42", tools=[])
    assert (message["reasoning_content"], message["content"]) == ("Maybe 41.", "42")


def test_thinking_that_would_be_graded_stops_the_launch_unless_a_parser_is_set(tiny, tmp_path, caplog):
    chat = stand_in(tmp_path, families.QWEN, template_with("{{ m.reasoning_content }}</think>"))
    with pytest.raises(RunError, match=r"would take 'Maybe 41.</think>It is 42.'.*model\.reply_parser"):
        roll_out(tiny(), None, [], chat=chat)

    RoundTrip(chat, lambda text, tools: {"content": text.partition("</think>")[2] or text}).check_replies()
    assert not caplog.records
    RoundTrip(chat, lambda text, tools: {"content": text}).check_replies()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }} Think in <think></think>. Assistant: <think>",
        "{{ raise_exception('One turn.') if messages[1] is defined }}{{ messages[0].content }}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
        template_with(call="[CALLS]{{ c.function | tojson }}"),
    ],
)
def test_a_run_without_tools_needs_little_of_its_template(tmp_path, template):
    RoundTrip(stand_in(tmp_path, families.QWEN, template), None).check_replies()


def test_a_type_that_is_misread_stops_only_a_run_whose_tools_take_it(tmp_path):
    value = "{{ 'no' if v is false else v if v is string else v | tojson }}"
    parameters = "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>" + value + "</parameter>"
    call = "<function={{ c.function.name }}>" + parameters + "{% endfor %}</function>"
    round_trip = RoundTrip(stand_in(tmp_path, families.QWEN, template_with(call=call)), None)
    round_trip.check_calls(
        [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "array"}}}}}]
    )
    with pytest.raises(RunError, match=r"cannot read the argument false .*model\.reply_parser"):
        round_trip.check_calls(TOOLS)


def test_a_template_that_prints_arguments_as_python_would_is_given_json(tmp_path):
    call = '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}</tool_call>'
    RoundTrip(stand_in(tmp_path, families.QWEN, template_with(call=call)), None).check_calls(TOOLS)


def test_the_one_list_of_calls_that_earlier_mistral_models_write(tmp_path):
    call = "{{ '[TOOL_CALLS][' if loop.first }}{{ c.function | tojson }}{{ ']' if loop.last else ', ' }}"
    vocabulary = Vocabulary("<|im_end|>", "[TOOL_CALLS]")
    chat = stand_in(tmp_path, vocabulary, template_with(call=call))
    calls = [{"name": "find", "arguments": arguments, "id": "abc123XYZ"} for arguments in (FIRST, SECOND)]
    assert arguments_of(read(chat, f"[TOOL_CALLS] {json.dumps(calls)}")[0]) == [FIRST, SECOND]

    # Their templates refuse a reply that has both text and calls, and an id that has not 9 characters.
    refusal = "{{ raise_exception('No.') if m.content or c.id | length != 9 }}"
    chat = stand_in(tmp_path, vocabulary, template_with(call=refusal + call))
    assert "Let me look.[TOOL_CALLS][" in chat.text(demonstration(FAMILIES["Mistral"]), TOOLS)


def test_a_mistral_folder_loads_with_its_chat_template_though_it_has_a_tekken_file(tmp_path):
    save_model(tmp_path, "mistral")
    (tmp_path / "tekken.json").write_text("{}")
    assert load_tokenizer(tmp_path).chat_template == TEMPLATE
