"""A judge behind an OpenAI-compatible URL."""

import os
from typing import Any

import openai

from rlvr.errors import RunError
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.cases import Case, Verdict


class RemoteJudge:
    """The client backs off and repeats after a timeout, a 429 or a 5xx, and heeds Retry-After."""

    def __init__(self, config: JudgeConfig) -> None:
        assert config.url
        self._config = config
        self._client = openai.AsyncOpenAI(
            base_url=config.url,
            api_key=os.environ.get(config.key_variable) or "none",  # never OpenAI's own, for another host
            timeout=config.timeout_seconds,
            max_retries=config.retries,
        )
        self._refused: set[str] = set()

    async def decide(self, case: Case) -> Verdict:
        """Ask for a verdict. A reply that is none raises."""
        schema = {"name": "verdict", "strict": True, "schema": case.schema}
        options = {"temperature": 0, "response_format": {"type": "json_schema", "json_schema": schema}}
        reply = await self._ask(case, options)
        choice = reply.choices[0] if getattr(reply, "choices", None) else None
        text = (choice and choice.message.content) or ""
        if verdict := case.read(text):
            return verdict
        cure = "; raise judge.max_new_tokens" * bool(choice and choice.finish_reason == "length")
        raise ValueError(f"the judge's reply is no verdict ({text[:100]!r}){cure}")

    async def close(self) -> None:
        """Hang up."""
        await self._client.close()

    async def _ask(self, case: Case, options: dict[str, Any]) -> Any:
        """Make the request, without the options that this server turns out not to take."""
        config, messages = self._config, list[Any](case.messages)
        options = {name: value for name, value in options.items() if name not in self._refused}
        try:
            return await self._client.chat.completions.create(
                model=config.model or "",
                messages=messages,
                max_completion_tokens=config.max_new_tokens,
                **options,
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if not (
                named := {
                    name
                    for name in options
                    if name in error.message.replace("json_schema", "response_format")
                }
            ):
                raise
            self._refused |= named
            return await self._ask(case, options)
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise RunError(
                f"judge.url answered {error.status_code}. Put its key in the variable {config.key_variable}."
            ) from None
        except openai.NotFoundError as error:
            raise RunError(
                f"judge.url answered 404 ({error.message[:200]}). "
                "Check judge.model, and that the URL ends in /v1."
            ) from None
