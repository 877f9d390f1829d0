"""The agents and adapters that docs/agents.md shows, with the real packages and no network."""

import importlib
import itertools
import random
import sys

import psutil
import pytest
import yaml

from rlvr import Task
from rlvr.config.functions import _load_agent
from tests.launching import groups, metrics, train
from tests.manual import DOCS, blocks
from tests.rollout.playing import assert_exact, call, extends, roll_out
from tests.rollout.test_agents import ADD, only
from tests.tiny import save_model

BLOCKS = [content for _, content, _ in blocks((DOCS / "agents.md").read_text())]
NUMBERS = itertools.count()
FUNCTIONS = {
    "openai, async": "client: openai.AsyncOpenAI",
    "openai": "client: openai.OpenAI",
    "LangGraph": "from langgraph",
    "pydantic-ai": "from pydantic_ai",
    "smolagents": "from smolagents",
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
MCP_SERVER = """
import os, sys
from mcp.server import MCPServer

server = MCPServer("sums", log_level="CRITICAL")

@server.tool()
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

with open(sys.argv[1], "w") as file:
    file.write(str(os.getpid()))
server.run()
"""


def block(mark):
    (content,) = (content for content in BLOCKS if mark in content)
    return content


@pytest.fixture
def module_with(tmp_path, monkeypatch):
    """Return a function that saves the example with some text in it as a module, and returns its name."""
    for variable, value in NO_TELEMETRY.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.syspath_prepend(tmp_path)

    def save(mark):
        name = f"agent_example_{next(NUMBERS)}"
        (tmp_path / f"{name}.py").write_text(
            "\n".join(["import openai, rlvr", block("def add("), block(mark)])
        )
        importlib.invalidate_caches()
        return name

    return save


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A token is a byte, and smolagents' prompt has thousands."""
    return save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


def load(path, **keys):
    return _load_agent({"_target_": path} | keys, "", None)


def assert_trains(model, run, agent):
    sizes = ["rollout.prompts_per_step=1", "rollout.group_size=2", "rollout.max_prompt_tokens=8000"]
    sizes.append("rollout.max_turns=1")  # A random model never calls the tool that ends smolagents' run.
    reward = "reward=tests.rollout.test_manual.by_tokens"
    train(model, run, agent, reward, "model.chat_template=tools", "train.steps=2", "eval.limit=0", *sizes)
    episodes = [episode for group in groups(run) for episode in group["episodes"]]
    assert len(episodes) == 4 and all(episode["score"] and episode["calls"] for episode in episodes)
    assert [line["grad_norm"] > 0 for line in metrics(run)] == [True, True]


def by_tokens(task, episode):
    """Two episodes are unlikely to get the same."""
    return sum(episode.calls[0].sampled_ids) / 1000


@pytest.mark.parametrize("client", FUNCTIONS)
def test_a_real_client_trains_for_two_steps(model, tmp_path, module_with, client):
    assert_trains(model, tmp_path / "run", f"agent={{_target_:{module_with(FUNCTIONS[client])}.solve}}")


def test_so_does_the_command(model, tmp_path, monkeypatch):
    (tmp_path / "my_agent.py").write_text(block("# my_agent.py"))
    monkeypatch.chdir(tmp_path)
    keys = yaml.safe_load(block("_target_: command").replace("python", sys.executable))["agent"]
    assert_trains(
        model, tmp_path / "run", f"agent={yaml.dump(keys, default_flow_style=True, width=999).strip()}"
    )


@pytest.mark.parametrize("client", ["LangGraph", "pydantic-ai"])
def test_a_frameworks_tool_loop_is_one_path_of_the_sampled_ids(model, module_with, client):
    played, engine = roll_out(model, load(f"{module_with(FUNCTIONS[client])}.solve"), [ADD, "It is 5."])
    first, second = only(played).calls
    assert (only(played).outcome, only(played).response) == ("finished", "It is 5.")
    assert second.messages[-1]["content"] == "5" and extends(second, first)
    assert_exact(model, played, engine)


def test_smolagents_calls_its_tools(model, module_with):
    # It requires a call, so each is opened in the prompt.
    script = [ADD, call("final_answer", '{"answer":"5"}')]
    script = [reply.removeprefix('<tool_call>{"name":"') for reply in script]
    played, _ = roll_out(model, load(f"{module_with('from smolagents')}.solve"), script)
    assert (only(played).outcome, only(played).response) == ("finished", "5")
    assert "Observation:\n5" in only(played).calls[1].messages[-1]["content"]


def test_gymnasium(tiny, module_with, monkeypatch):
    import gymnasium

    class Echo(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(9)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.word = f"word{seed}"
            return self.word, {}

        def step(self, action):
            return "Again", float(action == self.word), action == self.word, False, {}

    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", Echo, max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    agent = load(f"{module_with('import gymnasium')}.Gym", name="Echo-v0")
    for script, reward in [(["no", "<think>no</think> word7"], 1), (["no", "no"], 0)]:
        played, engine = roll_out(tiny(), agent, script, tasks=[level(7)], reward="turns")
        assert (only(played).outcome, only(played).score.reward) == ("finished", reward)
        assert_exact(tiny(), played, engine)


def level(seed):
    return Task(f"Level {seed}", metadata={"seed": seed})


def test_textarena(tiny, module_with):
    agent = load(f"{module_with('import textarena')}.Arena")
    secret = random.Random(7).randint(1, 20)
    script = [f"[{secret - 1}]", f"<think>[1]?</think>[{secret}]"]
    played, engine = roll_out(tiny(), agent, script, tasks=[level(7)], reward="turns")
    first, second = only(played).calls
    assert "Guess The Number" in first.messages[0]["content"]
    assert second.messages[-1]["content"] == "The target number is higher." and extends(second, first)
    assert only(played).score.correct
    assert_exact(tiny(), played, engine)


def test_tools_from_an_mcp_server(model, tmp_path, module_with):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    server = [sys.executable, str(tmp_path / "server.py"), str(tmp_path / "pid")]
    agent = load(f"{module_with('import mcp')}.McpTools", server=server)
    played, engine = roll_out(model, agent, [ADD + call("add", '{"a":"x"}'), "It is 5."])
    first, second = only(played).calls
    right, wrong = (message["content"] for message in second.messages[-2:])
    assert right == "5" and "validation error" in wrong
    assert first.tools[0]["function"]["description"] == "Add two numbers."
    assert (only(played).outcome, only(played).response) == ("finished", "It is 5.")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert_exact(model, played, engine)
