"""Each family's real chat template, from TRL's copies, on a byte tokenizer with its special tokens."""

# ruff: noqa: RUF001 - DeepSeek's tokens have a full-width bar.

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlvr.engines.base import Completion, Engine
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.rollout.config import RolloutConfig
from tests.conftest import needs


@dataclass(frozen=True)
class Vocabulary:
    stops: str
    """The first is the tokenizer's `eos_token`."""
    special: str
    ordinary: str = ""
    """Added tokens that are not special."""


THINK = "<think> </think> "
QWEN = Vocabulary("<|im_end|> <|endoftext|>", "<|im_start|>", THINK + "<tool_call> </tool_call>")
LLAMA = Vocabulary("<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>")
MISTRAL = Vocabulary("</s>", "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS]")
GEMMA3 = Vocabulary("<eos> <end_of_turn>", "<start_of_turn>")
GEMMA4 = Vocabulary(
    "<eos> <turn|> <|tool_response>",
    '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|>',
)
GLM = Vocabulary(
    "<|endoftext|> <|user|> <|observation|>",
    "<|assistant|> <|system|>",
    THINK + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
)
DEEPSEEK = Vocabulary(
    "<｜end▁of▁sentence｜>",
    "｜DSML｜",
    THINK + "<｜User｜> <｜Assistant｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜>",
)
# Its first generation config lacked `<|call|>`.
GPT_OSS = Vocabulary("<|return|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>")


def real_template(name):
    trl = find_spec("trl")
    needs(trl, "TRL, for its copies of models' chat templates")
    return Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def stand_in(folder, vocabulary, template, chat_template=None, **template_args):
    """Save a tokenizer with this template in the folder, and return its `ChatFormat`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    stops = vocabulary.stops.split()
    backend.add_special_tokens(["<s>", *stops, *vocabulary.special.split()])
    backend.add_tokens([AddedToken(token, normalized=False) for token in vocabulary.ordinary.split()])

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=stops[0], chat_template=template
    )
    tokenizer.save_pretrained(folder)
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    files = ModelFiles("stand-in", folder, None, chat_template, template_args)
    return ChatFormat(files, RolloutConfig(max_new_tokens=1000))


class Reciter(Engine):
    """Samples each text of a script, which ends with its own stop token."""

    def __init__(self, chat, script):
        self._replies = [chat.encode(text, literal=False) for text in script]
        self.sampled = []

    async def load(self, weights, version): ...

    async def close(self): ...

    async def _sample(self, request):
        ids = self._replies.pop(0)
        assert [id_ in request.stop_ids for id_ in ids] == [False] * (len(ids) - 1) + [True]
        self.sampled.append((request.prompt_ids, ids))
        return Completion(ids, [0.0] * len(ids), [0] * len(ids))
