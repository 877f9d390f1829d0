"""A model on someone else's OpenAI-compatible server, such as `judge.url` or `eval.url`.

A refusal that every request would get raises a `RunError`, with the server's reason.
Any other error is the openai package's, and concerns only its own request.
"""

import os
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import openai

from rlvr.errors import MAX_QUOTE_LENGTH, RunError

BAD_REQUEST = (openai.BadRequestError, openai.UnprocessableEntityError)
"""Servers refuse a field with either status."""
NO_CREDIT = ("insufficient_quota", "credit balance is too low")
"""In place of a 402, OpenAI says the first with a 429, and Anthropic the second with a 400."""
COMPLAINT_FIELDS = ("message", "detail", "msg", "loc", "param", "code")
"""Where servers say what is wrong. Other fields may repeat the prompt, and so hold any words."""
HARMLESS_PROMPT = "Say hello."
NO_KEY = "none"


class HostedModel:
    """Sends requests. The client retries with back-off after a timeout, a 429 or a 5xx."""

    def __init__(
        self,
        url: str,
        key_variable: str,
        *,
        url_key: str,
        model_key: str,
        timeout: float | openai.Timeout,
        retries: int,
    ) -> None:
        """Make the client. `url_key` and `model_key` are the config keys that errors name."""
        self._key_variable = key_variable
        self._url_key = url_key
        self._model_key = model_key
        self._has_answered = False
        self._needs_max_tokens = False

        # Given no key, the client would send OPENAI_API_KEY to whatever host the URL names.
        self._key = os.environ.get(key_variable) or NO_KEY
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key=self._key,
            timeout=timeout,
            max_retries=retries,
            default_headers=headers_for(url, self._key),
        )

    async def chat(self, max_tokens: int, **fields: Any) -> Any:
        """Request a chat completion, with the limit on tokens under the name that the server takes."""
        create = self._client.chat.completions.create
        harmless = {"messages": [{"role": "user", "content": HARMLESS_PROMPT}]}

        async def request(limit_field: str) -> Any:
            return await self._request(
                "chat/completions", create, fields | {limit_field: max_tokens}, harmless
            )

        if self._needs_max_tokens:
            return await request("max_tokens")
        try:
            return await request("max_completion_tokens")
        except BAD_REQUEST as error:
            if "max_completion_tokens" not in complaint(error):
                raise
            first_error = error

        try:
            reply = await request("max_tokens")
        except BAD_REQUEST as error:
            if "max_completion_tokens" in complaint(error):  # It knows that field, and refused the value.
                raise first_error from None
            raise
        self._needs_max_tokens = True
        return reply

    async def complete(self, **fields: Any) -> Any:
        """Request a completion of plain text."""
        create = self._client.completions.create
        return await self._request("completions", create, fields, {"prompt": HARMLESS_PROMPT})

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    def reason(self, error: openai.APIStatusError) -> str:
        """Quote what the server said, without the key, which some repeat."""
        text = complaint(error)
        if self._key != NO_KEY:
            text = text.replace(self._key, "***")
        return text[:MAX_QUOTE_LENGTH]

    async def _request(
        self,
        route: str,
        create: Callable[..., Awaitable[Any]],
        fields: dict[str, Any],
        harmless: dict[str, Any] | None,
    ) -> Any:
        """Make a request. `harmless` has the fields that replace its prompt by one that no filter minds."""
        try:
            reply = await create(**fields)
        except openai.APIStatusError as error:
            is_forbidden = error.status_code == HTTPStatus.FORBIDDEN
            if is_forbidden and harmless and not self._has_answered:
                # A content filter answers sooner than a model, so its 403 may be the first answer of all.
                await self._request(route, create, fields | harmless, None)

            cure = self._cure(error, route)
            if not cure:
                raise
            raise RunError(
                f"{self._url_key} answered {error.status_code} ({self.reason(error)}). {cure}"
            ) from None
        self._has_answered = True
        return reply

    def _cure(self, error: openai.APIStatusError, route: str) -> str:
        """Say what to do about a refusal that every request would get, or return "" for any other."""
        status = error.status_code
        if status == HTTPStatus.PAYMENT_REQUIRED or any(words in complaint(error) for words in NO_CREDIT):
            return "Add credit to the account, and run the same command again."
        if status == HTTPStatus.UNAUTHORIZED:
            return f"Put its key in the variable {self._key_variable}."
        if status == HTTPStatus.FORBIDDEN and not self._has_answered:
            return f"Put a key that may use {self._model_key} in the variable {self._key_variable}."
        if status == HTTPStatus.NOT_FOUND:
            return f"Check {self._model_key}, and that the URL ends in /v1 and serves {route}."
        return ""


def complaint(error: openai.APIStatusError) -> str:
    """Return what a server found wrong. The error's own message has only the field `message`."""

    def words(value: Any) -> list[str]:
        if isinstance(value, dict):
            value = [value.get(field) for field in COMPLAINT_FIELDS]
        if isinstance(value, list):
            return [word for item in value for word in words(item)]
        return value.split() if isinstance(value, str) else []

    return " ".join(words(error.body)) or "no reason given"


def headers_for(url: str, key: str) -> dict[str, Any]:
    """Return the headers that keep what the user's OPENAI_* variables hold from any host but OpenAI's."""
    if f".{urlsplit(url).hostname}".endswith(".api.openai.com"):
        return {}

    names = ["OpenAI-Organization", "OpenAI-Project"]
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        names.append(line.partition(":")[0].strip())
    omitted = {name: openai.omit for name in names if name.lower() != "authorization"}
    return omitted | {"Authorization": f"Bearer {key}"}
