"""A judge behind an OpenAI-compatible URL."""

import os
import re
from typing import Any

import openai

from rlvr.errors import RunError
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.prompt import JudgePrompt, PromptTooLongError, Verdict

# Servers share no error code for a prompt that is too long, so it is told by their words.
_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|too long", re.IGNORECASE)


class RemoteJudge:
    """Asks the server at `judge.url` for verdicts, with structured output if the server has it.

    The openai client retries with back-off after a timeout, a 429 or a 5xx, and heeds Retry-After.
    """

    def __init__(self, config: JudgeConfig) -> None:
        assert config.url
        self._config = config
        # Given no key, the client would send OPENAI_API_KEY to whatever host the URL names.
        api_key = os.environ.get(config.key_variable) or "none"
        self._client = openai.AsyncOpenAI(
            base_url=config.url,
            api_key=api_key,
            timeout=config.timeout_seconds,
            max_retries=config.retries,
        )
        self._unsupported_options: set[str] = set()

    async def decide(self, prompt: JudgePrompt) -> Verdict:
        """Ask for a verdict, and raise `ValueError` if the reply holds none."""
        schema = {"name": "verdict", "strict": True, "schema": prompt.schema}
        options = {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": schema}}
        reply = await self._request(prompt, options)

        text = ""
        truncated = False
        # The client does not validate replies, so a faulty server's may lack any field.
        choice = reply.choices[0] if getattr(reply, "choices", None) else None
        if choice:
            text = choice.message.content or ""
            truncated = choice.finish_reason == "length"

        verdict = prompt.read_verdict(text)
        if verdict:
            return verdict
        advice = "; raise judge.max_new_tokens" if truncated else ""
        raise ValueError(f"the judge's reply is no verdict ({text[:100]!r}){advice}")

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    async def _request(self, prompt: JudgePrompt, options: dict[str, Any]) -> Any:
        """Make the request, without the options that this server turns out not to take."""
        config = self._config
        messages: list[Any] = list(prompt.messages)
        options = {name: value for name, value in options.items() if name not in self._unsupported_options}
        try:
            return await self._client.chat.completions.create(
                model=config.model or "",
                messages=messages,
                max_completion_tokens=config.max_new_tokens,
                **options,
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if _TOO_LONG.search(error.message):
                raise PromptTooLongError(f"judge.url refused the prompt ({error.message[:200]})") from None

            # A complaint about `json_schema` is one about the option that holds it.
            complaint = error.message.replace("json_schema", "response_format")
            rejected = {name for name in options if name in complaint}
            if not rejected:
                raise
            self._unsupported_options |= rejected
            return await self._request(prompt, options)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise RunError(
                f"judge.url answered {error.status_code}. Put its key in the variable {config.key_variable}."
            ) from None
        except openai.NotFoundError as error:
            raise RunError(
                f"judge.url answered 404 ({error.message[:200]}). "
                "Check judge.model, and that the URL ends in /v1."
            ) from None
