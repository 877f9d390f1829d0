"""A judge behind an OpenAI-compatible URL."""

import asyncio
import re
from typing import Any

import openai

from rlvr.content import images_in, with_urls
from rlvr.images import Image
from rlvr.rewards.base import UnusableError
from rlvr.rewards.config import JudgeConfig
from rlvr.rewards.judge.prompt import WITHOUT_IMAGES, JudgePrompt, PromptTooLongError, Verdict
from rlvr.utils.hosted import BAD_REQUEST, HostedModel, complaint

# Servers share no error code for a prompt that is too long, so it is told by their words.
_TOO_LONG = re.compile(r"context[ _](length|window|size)|maximum model length|too long", re.IGNORECASE)


class RemoteJudge:
    """Asks the server at `judge.url` for verdicts, with structured output if the server has it."""

    def __init__(self, config: JudgeConfig) -> None:
        assert config.url
        self._config = config
        self._server = HostedModel(
            config.url,
            config.key_variable,
            url_key="judge.url",
            model_key="judge.model",
            timeout=config.timeout_seconds,
            retries=config.retries,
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
        advice = "; raise judge.max_new_tokens, or turn thinking off by judge.extra_body" if truncated else ""
        raise ValueError(f"the judge's reply is no verdict ({text[:100]!r}){advice}")

    async def close(self) -> None:
        """Close the connections."""
        await self._server.close()

    async def _request(self, prompt: JudgePrompt, options: dict[str, Any]) -> Any:
        """Make the request, without the options that this server turns out not to take."""
        config = self._config
        options = {name: value for name, value in options.items() if name not in self._unsupported_options}
        messages = prompt.messages
        has_images = bool(images_in(messages))
        if has_images:
            messages = await asyncio.to_thread(with_urls, messages, Image.data_url)
        try:
            return await self._server.chat(
                config.max_new_tokens,
                model=config.model or "",
                messages=messages,
                extra_body=config.extra_body,
                **options,
            )
        except BAD_REQUEST as error:
            if _TOO_LONG.search(complaint(error)):
                raise PromptTooLongError(
                    f"judge.url refused the prompt ({self._server.reason(error)})"
                ) from None

            # A complaint about `json_schema` is one about the option that holds it.
            named = complaint(error).replace("json_schema", "response_format")
            rejected = {name for name in options if name in named}
            if not rejected and has_images:
                reason = self._server.reason(error)
                raise ValueError(
                    f"judge.url refused a request with images ({reason}). {WITHOUT_IMAGES}"
                ) from error
            if not rejected:
                raise ValueError(f"judge.url refused the request ({self._server.reason(error)})") from error
            self._unsupported_options |= rejected
            return await self._request(prompt, options)
        except openai.PermissionDeniedError as error:
            # The server answers other prompts, so this is its content filter. To ask again would not help.
            raise UnusableError(f"judge.url answered 403 ({self._server.reason(error)})") from None
