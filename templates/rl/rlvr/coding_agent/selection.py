"""Scores that choose among attempts, for `eval.best_by`. Neither knows the held-back tests' verdict."""

import json
import math
import os
import re
from typing import Any
from urllib.parse import urlsplit

from openai import AsyncOpenAI, omit
from openai.types.chat.chat_completion_token_logprob import TopLogprob

from rlvr import Episode, Task

QUESTION = "The JSON is a coding task and an agent's attempt at it. Did it succeed? Answer only YES or NO."


def shown_tests(task: Task, episode: Episode) -> float:
    """Count the shown tests that the finished work passes."""
    if not episode.turns or not episode.turns[-1].done:
        return 0.0

    observation = episode.turns[-1].observation
    if not isinstance(observation, str):
        observation = observation[-1]  # With tools, the report follows the result of the last call.
    found = re.search(r"(?m)^Passed (\d+)\.", observation)
    return float(found[1]) if found else 0.0


async def verifier(task: Task, episode: Episode, url: str, model: str) -> float | None:
    """Ask the model behind a URL whether an attempt succeeded, and return P(YES) / (P(YES) + P(NO)).

    The result is None if neither word is among its likeliest first tokens. Any key is in $JUDGE_API_KEY.
    """
    if not episode.calls:
        return 0.0

    last_call = episode.calls[-1]  # Its messages are the whole conversation so far.
    attempt = json.dumps([*last_call.messages, last_call.reply], ensure_ascii=False)
    async with _client(url) as client:
        answer = await client.chat.completions.create(
            model=model,
            messages=[{"role": "system", "content": QUESTION}, {"role": "user", "content": attempt}],
            max_tokens=1,
            logprobs=True,
            top_logprobs=20,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )

    logprobs = answer.choices[0].logprobs
    if not logprobs or not logprobs.content:
        return None
    candidates = logprobs.content[0].top_logprobs
    yes = _probability_of("YES", candidates)
    no = _probability_of("NO", candidates)
    if yes + no == 0:
        return None
    return yes / (yes + no)


def _client(url: str) -> AsyncOpenAI:
    """Make a client. Left alone, it would send what your OPENAI_* variables hold to any host."""
    key = os.environ.get("JUDGE_API_KEY") or "none"
    headers: dict[str, Any] = {}
    if urlsplit(url).hostname != "api.openai.com":
        custom = re.findall(
            r"(?im)^\s*(?!authorization\b)([\w-]+)\s*:", os.getenv("OPENAI_CUSTOM_HEADERS", "")
        )
        headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], omit)
        headers["Authorization"] = f"Bearer {key}"
    return AsyncOpenAI(base_url=url, api_key=key, default_headers=headers)


def _probability_of(word: str, candidates: list[TopLogprob]) -> float:
    """Add up the probabilities of the tokens that spell a word, such as "YES", " Yes" and "yes"."""
    return sum(math.exp(each.logprob) for each in candidates if each.token.strip().upper() == word)
