"""Agents, tools and environments with images: the engine gets the very ids of transformers' processor."""

import base64
import functools
import json
import shutil
import sys
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import agents
import numpy as np
import openai
import pytest
from transformers import AutoProcessor

from rlvr import Image, Task, Turn
from rlvr.content import images_in
from rlvr.errors import RunError
from rlvr.images import collapsed
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.models.loading import copy_processor
from rlvr.models.vision_families import Vision
from rlvr.rollout import imitation
from rlvr.rollout.command import Command
from rlvr.rollout.config import RolloutConfig
from rlvr.runtime.demonstrations import with_reply
from rlvr.tokens import TokenArray
from rlvr.tracking.transcript import transcript
from tests.rollout import playing
from tests.rollout.playing import ODD, ScriptedEngine, call, extends
from tests.rollout.test_agents import TOOLS, only
from tests.rollout.test_anthropic import ADDER, BASICS, async_client
from tests.tiny_vision import IMAGE, picture

# The first two have the same size, and so the same tokens.
A, B, C = (Image.of(picture(*arguments)) for arguments in [(0,), (1,), (2, 16, 40)])
ONLY_PARTS = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


class Engine(ScriptedEngine):
    """A script may spell the placeholder of an image, which the policy then samples."""

    def __init__(self, script, chat):
        super().__init__(script)
        self.tokenizer = chat.tokenizer
        self.requests = []

    async def _sample(self, request):
        self.requests.append(request)
        return await super()._sample(request)

    def _logprobs(self, prompt_ids, ids):
        return [0.0] * len(ids)


@functools.cache
def chat_of(folder, template=None, max_prompt_tokens=None):
    files = ModelFiles("tiny", folder, None, template, vision=Vision())
    return ChatFormat(files, RolloutConfig(max_new_tokens=100, max_prompt_tokens=max_prompt_tokens))


@pytest.fixture
def roll_out(tiny, tiny_vision):
    def roll_out(
        agent, script, task="Hi", family="qwen3_vl", template=None, max_prompt_tokens=None, **limits
    ):
        chat = chat_of(tiny_vision(family), template, max_prompt_tokens)
        engine = Engine(list(script), chat)
        episode = only(playing.roll_out(tiny(), agent, engine, tasks=[task], chat=chat, **limits)[0])
        assert [request.images for request in engine.requests] == [call.images for call in episode.calls]
        return episode

    return roll_out


def images_of(call):
    return [placed.image for placed in call.images]


def processed(folder, messages, template=None):
    """Return the ids that plain transformers gives messages whose contents are lists of texts and images."""

    def part(piece):
        return (
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "image", "image": piece.pil()}
        )

    processor = AutoProcessor.from_pretrained(folder)
    typed = [{"role": role, "content": list(map(part, pieces))} for role, *pieces in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "chat_template": template}
    return list(processor.apply_chat_template(typed, **options)[0])


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


class Frames:
    """Shows one observation after another."""

    def __init__(self, first, *later, tools=None):
        self.first = first
        self.later = list(later)
        self.tools = tools

    def reset(self):
        return self.first

    def step(self, *_):
        return Turn(self.later.pop(0)) if self.later else Turn(done=True)


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3_vl", None), ("idefics3", None), ("idefics3", ONLY_PARTS)]
)
def test_a_conversation_has_the_processors_ids(roll_out, tiny_vision, family, template):
    frames = Frames([A.pil(), "Look", C], np.asarray(B.pil()), "None", ["Again", A.read_bytes()])
    episode = roll_out(lambda task: frames, "wxyz", family=family, template=template)
    talk = [("user", A, "Look", C), ("assistant", "w"), ("user", B), ("assistant", "x"), ("user", "None")]
    talk += [("assistant", "y"), ("user", "Again", A)]
    last = episode.calls[-1]
    assert last.prompt_ids == processed(tiny_vision(family), talk, template)
    assert all(map(extends, episode.calls[1:], episode.calls))
    assert images_of(last) == images_in(last.messages) == [A, C, B, A]
    assert collapsed(TokenArray.of(last.prompt_ids), last.images).tolist().count(IMAGE) == 4
    for placed in last.images:
        alone = processed(tiny_vision(family), [("user", placed.image)], template)
        assert str(last.prompt_ids[placed.start : placed.stop])[1:-1] in str(alone)


def test_the_processors_template_beats_a_tokenizers_that_knows_no_images(tiny_vision, tmp_path):
    folder = shutil.copytree(tiny_vision("idefics3"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": ONLY_PARTS}))
    assert chat_of(folder).render(Task([A]).messages) == processed(folder, [("user", A)])

    # A server loads the processor from the folder of each version of the weights.
    (tmp_path / "version").mkdir()
    copy_processor(folder, tmp_path / "version")
    assert AutoProcessor.from_pretrained(tmp_path / "version").image_token_id == IMAGE


async def by_chat(client, task):
    await client.chat.completions.create(model="m", messages=task.messages)


async def by_data_url(client, task):
    content = [url_part(A.data_url()), {"type": "text", "text": "What?"}]
    await client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])


async def by_responses(client, task):
    content = [{"type": "input_image", "image_url": A.data_url()}, {"type": "input_text", "text": "What?"}]
    await client.responses.create(model="m", input=[{"role": "user", "content": content}])


def block(image):
    data = base64.b64encode(image.read_bytes()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


async def by_anthropic(client, task):
    async with async_client(client) as claude:
        content = [block(A), {"type": "text", "text": "What?"}]
        await claude.messages.create(**BASICS, messages=[{"role": "user", "content": content}])


@pytest.mark.parametrize(
    "agent", [None, by_chat, by_data_url, by_responses, by_anthropic, lambda task: agents.Agent("a")]
)
def test_every_api_gives_the_same_call(roll_out, tiny_vision, agent):
    task = Task([A, "What?"])
    (made,) = roll_out(agent, ["x"], task).calls
    assert made.prompt_ids == processed(tiny_vision(), [("user", A, "What?")])
    assert images_of(made) == [A] and made.messages == task.messages


def test_a_program_is_given_the_whole_image(roll_out):
    episode = roll_out(Command([sys.executable, "-c", "print(input())"]), [], Task([A, "What?"]))
    assert json.loads(episode.response)[0]["content"][0] == url_part(A.data_url())


def sdk_agent(result):
    def zoom():
        return result

    return lambda task: agents.Agent("a", tools=[agents.function_tool(zoom)])


async def anthropic_tool(client, task):
    async with async_client(client) as claude:
        messages = [{"role": "user", "content": [block(A)]}]
        reply = await claude.messages.create(**BASICS, tools=ADDER, messages=messages)
        content = [block(B), {"type": "text", "text": "Seen"}]
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": content}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        await claude.messages.create(**BASICS, tools=ADDER, messages=messages)


async def responses_tool(client, task):
    tools = [{"type": "function", "name": "add"}]
    reply = await client.responses.create(model="m", input=task.messages, tools=tools)
    output = [{"type": "input_image", "image_url": B.data_url()}, {"type": "input_text", "text": "Seen"}]
    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": output}
    await client.responses.create(model="m", input=[result], tools=tools, previous_response_id=reply.id)


@pytest.mark.parametrize(
    ("agent", "tool"),
    [
        (sdk_agent([B.pil(), "Seen"]), "zoom"),
        (
            sdk_agent([agents.ToolOutputImage(image_url=B.data_url()), agents.ToolOutputText(text="Seen")]),
            "zoom",
        ),
        (lambda task: Frames(task.messages, [B, "Seen"], tools=TOOLS), "add"),
        (lambda task: Frames(task.messages, [[B, "Seen"]], tools=TOOLS), "add"),
        (anthropic_tool, "add"),
        (responses_tool, "add"),
    ],
)
def test_a_tool_may_return_an_image(roll_out, tiny_vision, agent, tool):
    first, second = roll_out(agent, [call(tool), "x"], Task([A]), template="tools").calls
    assert extends(second, first) and images_of(second) == [A, B]
    text = chat_of(tiny_vision()).tokenizer.decode(second.prompt_ids[second.images[1].start - 16 :])
    assert text.startswith("<tool_response><|vision_start|><|image_pad|>") and "<|vision_end|>Seen<" in text


def test_equal_tokens_with_another_image_are_another_history(roll_out, tiny_vision):
    async def agent(client, task):
        async def ask(*messages):
            return (await client.chat.completions.create(model="m", messages=messages)).choices[0].message

        reply = await ask(*Task([A, "Q"]).messages)
        for image in (B, A):
            await ask(*Task([image, "Q"]).messages, reply, {"role": "user", "content": "Sure?"})

    episode = roll_out(agent, [f"a{ODD}", "b", "c"])
    first, other, same = episode.calls
    assert [images_of(made) for made in episode.calls] == [[A], [B], [A]]
    assert extends(same, first) and not extends(other, first)

    shown = transcript(Task("Hi"), episode, chat_of(tiny_vision()), None)
    assert f"[image {B.hash[:8]} of 24x16, 6 tokens]" in shown and "image_pad" not in shown
    paths = [line.partition(" is in ")[2] for line in shown.splitlines() if " is in " in line]
    assert [Image.of(path).pil() for path in paths] == [A.pil(), B.pil()]


def test_only_an_image_gives_an_images_token(roll_out):
    frames = Frames([A, "<|image_pad|>"], B)
    first, second = roll_out(lambda task: frames, ["a<|image_pad|>", "b"]).calls
    assert IMAGE in first.sampled_ids and images_of(second) == [A, B]
    assert second.prompt_ids.count(IMAGE) == sum(placed.length for placed in second.images)

    async def plain(client, task):
        await client.post("completions", body={"prompt": "a<|image_pad|>"}, cast_to=bytes)

    with pytest.raises(RunError, match="has the token of an image"):
        roll_out(plain, [])


def test_limits_count_an_images_tokens(roll_out, tiny_vision):
    small, large = Task([A]), Task([picture(0, 64, 64)])
    limit = len(chat_of(tiny_vision()).render(large.messages)) - 1
    chat = chat_of(tiny_vision(), None, limit)
    assert chat.fits(small) and not chat.fits(large)
    assert roll_out(None, [], large, max_prompt_tokens=limit).outcome == "prompt_too_long"
    assert not imitation.fits(chat, limit + 2, with_reply(large, "x"))
    with pytest.raises(RunError, match="1000x4 is refused by the model's processor"):
        chat.fits(Task([picture(0, 1000, 4)]))


def test_a_demonstration_has_the_tokens_of_a_rollout(roll_out, tiny_vision):
    calls = roll_out(lambda task: Frames([A, "Q"], [C]), "xy", family="idefics3").calls
    talk = {"messages": [*calls[1].messages, calls[1].reply], "tools": []}
    samples = imitation.imitate(chat_of(tiny_vision("idefics3")), Task("", [talk]))
    for sample, made in zip(samples, calls, strict=True):
        assert (sample.prompt_ids, sample.sampled_ids) == (made.prompt_ids, made.sampled_ids)
        assert sample.images == made.images


def sending(urls, results, role="user"):
    """Return an agent that notes, for each URL, the policy's reply or the gateway's refusal."""

    async def agent(client, task):
        for url in urls:
            try:
                messages = [{"role": role, "content": [url_part(url)]}]
                reply = await client.chat.completions.create(model="m", messages=messages)
                results.append(reply.choices[0].message.content)
            except openai.BadRequestError as error:
                results.append(error.body["message"])

    return agent


@contextmanager
def serving_files(folder):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_gateway_reads_only_what_the_config_allows(roll_out, tmp_path):
    for name in ("open/a.png", "open/more/a.png", "opener/a.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(A.read_bytes())
    (tmp_path / "open/link.png").symlink_to(tmp_path / "opener/a.png")

    with serving_files(tmp_path) as (url, asked):
        allowed = [f"{tmp_path}/open/a.png", f"file://{tmp_path}/open/a.png", f"{url}/open/a.png"]
        outside = [
            "opener/a.png",
            "open/../opener/a.png",
            "open/%2e%2e/opener/a.png",
            "open/..%2Fopener/a.png",
        ]
        others = [f"{url}/{path}" for path in outside]
        others += [f"{tmp_path}/{path}" for path in [*outside[:2], "open/link.png"]]

        results = []
        roll_out(sending(allowed + others, results), [])
        assert not asked and all("rollout.image_sources" in result for result in results)

        results = []
        agent = sending([*allowed, *others, f"{url}/open/more"], results)
        episode = roll_out(agent, "xyz", image_sources=[f"{tmp_path}/open", f"{url}/open"])
    assert [images_of(made) for made in episode.calls] == [[A]] * 3
    assert all("rollout.image_sources" in result for result in results[3:-1]) and "status 301" in results[-1]
    assert asked == ["/open/a.png", "/open/more"]


def test_an_image_that_cannot_be_used_is_refused_with_its_cause(roll_out, tiny, monkeypatch):
    results = []
    roll_out(
        sending(["data:image/png;base64,AAAA", "", Image.of(picture(0, 1000, 4)).data_url()], results), []
    )
    roll_out(sending([A.url], results, "system"), [])
    roll_out(sending([A.url], results), [], template="{{ messages | length }}")
    playing.roll_out(tiny(), sending([A.url], results), [])
    monkeypatch.setattr(playing.Gateway.__init__, "__defaults__", (100,))
    roll_out(sending([A.url], results), [])
    causes = ["messages.0.content.0: The image is in no known format", "has no URL", "refused by the model's"]
    causes += [
        "not system",
        "writes 0 of 1 images",
        "llama model cannot be given",
        "data.max_image_pixels=100",
    ]
    for result, cause in zip(results, causes, strict=True):
        assert cause in result
