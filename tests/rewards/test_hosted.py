import asyncio

import openai
import pytest

from rlvr import Call, Episode, Task
from rlvr.errors import RunError
from rlvr.rollout.config import EvalConfig, RolloutConfig
from rlvr.rollout.endpoint import Endpoint
from rlvr.rollout.gateway import Gateway
from rlvr.rollout.protocol import ChatRequest
from rlvr.rollout.session import EpisodeEnd, Sampling
from rlvr.utils.hosted import HostedModel, headers_for
from templates.rl.rlvr.coding_agent.selection import verifier
from tests.rewards.grading import grade
from tests.rewards.servers import serving

MESSAGE = {"role": "assistant", "content": '{"correct": true}'}
REPLY = 200, {"choices": [{"finish_reason": "stop", "message": MESSAGE, "logprobs": None}]}


def ask_judge(url):
    grade("judge", [("7", "7")], judge={"url": url, "model": "m"})


def ask_verifier(url):
    episode = Episode([Call([], "", [], [], [], [], False, MESSAGE)])
    asyncio.run(verifier(Task("?"), episode, url, "m"))


def ask_eval_url(url, prompt="Hi."):
    async def main():
        endpoint = Endpoint("m", EvalConfig().model_copy(update={"url": url}), 10)
        gateway = Gateway(endpoint, RolloutConfig())
        await gateway.start()
        try:
            with gateway.session(0, Sampling(1.0)) as session:
                request = ChatRequest.parse({"messages": [{"role": "user", "content": prompt}]})
                return await endpoint.answer(session, request, None)
        finally:
            await gateway.close()
            await endpoint.close()

    return asyncio.run(main())


@pytest.mark.parametrize("ask", [ask_judge, ask_verifier, ask_eval_url])
def test_no_other_host_gets_what_is_meant_for_openai(ask, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private")
    seen = []
    with serving(lambda path, body, headers: seen.append(headers) or REPLY) as url:
        ask(url)
    (headers,) = seen
    assert "private" not in str(headers)
    assert headers["Authorization"] == "Bearer none"


def test_openai_is_known_by_its_host():
    assert not headers_for("https://api.openai.com/v1", "key")
    assert not headers_for("https://eu.api.openai.com/v1", "key")
    assert headers_for("https://api.openai.com.example/v1", "key")


def test_eval_url_follows_the_judges_rules():
    def answer(path, body, headers):
        if "max_completion_tokens" in body:
            return 400, {"error": {"message": "Unknown field max_completion_tokens"}}
        prompt = body["messages"][0]["content"]
        return (int(prompt), {"error": {"message": "Its reason"}}) if prompt.isdigit() else REPLY

    with serving(answer) as url:
        assert ask_eval_url(url)
        with pytest.raises(EpisodeEnd, match="Its reason"):
            ask_eval_url(url, "403")
        with pytest.raises(RunError, match=r"eval.url answered 402 \(Its reason\)"):
            ask_eval_url(url, "402")


def test_a_limit_that_is_too_large_is_not_taken_for_an_unknown_field():
    def answer(path, body, headers):
        advice = "is too large" if "max_completion_tokens" in body else "replaces max_tokens"
        return 400, {"error": {"message": f"max_completion_tokens {advice}"}}

    async def main(url):
        server = HostedModel(url, "NO_SUCH_KEY", url_key="url", model_key="model", timeout=10, retries=0)
        with pytest.raises(openai.BadRequestError, match="too large"):
            await server.chat(10, model="m", messages=[])
        await server.close()

    with serving(answer) as url:
        asyncio.run(main(url))
