"""The `model` and `train.lora` sections of the config."""

from typing import Any

from pydantic import Field

from rlvr.utils.settings import Section, Target


class ModelConfig(Section):
    """The model to start from."""

    name: str
    """A name on the Hugging Face Hub, or a folder. It needs a chat template and safetensors weights."""
    revision: str | None = None
    """A hub branch or commit. A run keeps the commit that it started with."""
    chat_template: str | None = None
    """`tools` adds tools to a template that drops them; or a Jinja file to use instead. `final/` keeps it."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    reply_parser: Target | None = None
    """A function from a reply's text and the tools to a message, for tool calls in another format."""
    images: bool = False
    """Load Qwen3.5 with its vision tower. SmolVLM and Qwen-VL always have theirs (docs/vision.md)."""
    processor_args: dict[str, Any] = Field(default_factory=dict)
    """Options of the image processor, which set an image's tokens, as in `{do_image_splitting: false}`."""


class LoraConfig(Section):
    """Low-rank adapters in place of full fine-tuning."""

    rank: int = Field(default=0, ge=0)
    """0 trains every weight."""
    alpha: int = Field(default=32, gt=0)
    """The adapters' output is scaled by `alpha / rank`."""
    modules: list[str] | None = None
    """The names of the layers to adapt. Left out, every linear layer but the output head."""
