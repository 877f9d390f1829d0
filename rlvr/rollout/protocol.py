"""The part of OpenAI's chat completions format that the gateway speaks."""

import secrets
import time
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from rlvr.types import Call, Message

UNSUPPORTED = ("tools", "stream", "stop", "response_format", "logit_bias")


class RequestError(Exception):
    """A refusal, with the status and the code that OpenAI would give."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        }


class _TextPart(BaseModel):
    """One piece of a message's content."""

    text: str


class _Message(BaseModel):
    """One message of a request."""

    role: str
    content: str | list[_TextPart] | None = None


class ChatRequest(BaseModel, extra="allow"):
    """A request. Its sampling settings are ignored: the run's must hold, for the trainer to match."""

    model: str = "policy"
    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int | None = Field(default=None, ge=1, le=1)

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        """Read a request, and refuse one that asks for what the gateway would not do."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise RequestError(f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from error
        for name in UNSUPPORTED:
            if (request.model_extra or {}).get(name):
                raise RequestError(f"The gateway does not support `{name}`.", "unsupported_parameter")
        return request

    def plain_messages(self) -> list[Message]:
        """Return the messages as chat templates expect them, each with one text."""
        return [
            {
                "role": "system" if m.role == "developer" else m.role,
                "content": "".join(p.text for p in m.content)
                if isinstance(m.content, list)
                else m.content or "",
            }
            for m in self.messages
        ]


def chat_response(call: Call, model: str) -> dict[str, Any]:
    """Return the reply to a recorded call."""
    prompt, sampled = len(call.prompt_ids), len(call.sampled_ids)
    message = {"role": "assistant", "content": call.text}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "length" if call.truncated else "stop"}
        ],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }
