"""A Hugging Face sequence classifier as a reward. It reads text, through its own tokenizer."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from rlvr.errors import RunError
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.models.loading import load_classifier
from rlvr.rewards.footprint import BATCH_TOKENS
from rlvr.types import Message, Score
from rlvr.utils.torch_thread import TorchThread


class Classifier:
    """Scores in a thread of the driver: the logit, or among several labels the log-odds of one."""

    def __init__(self, files: ModelFiles, label: int | None, device: str, precision: str) -> None:
        self._files = files
        self._label = label
        self._thread = TorchThread("reward model")
        self._hardware = Hardware.choose(device.partition(":")[0], precision)
        self._device = torch.device(device) if ":" in device else self._hardware.device
        self._loaded = False
        self._on_device = False
        self._host_weights: list[tuple[Tensor, Tensor]] = []
        """Each of the model's tensors with its copy on the host, from the first time that it is offloaded."""

    async def score(self, prompt: list[Message], responses: list[str]) -> list[Score | None]:
        """Score the responses of one group, which makes a batch that does not depend on timing."""
        try:
            return await self._thread.run(self._score, prompt, responses)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"The reward model {self._files.name} does not fit on {self._device}. "
                "Give it another device, or lower rollout.vllm.args.gpu_memory_utilization."
            ) from error

    async def offload(self) -> None:
        """Hand the GPU's memory back, once the group in hand is scored. The next score takes it again."""
        await self._thread.run(self._offload)

    def close(self) -> None:
        """Wait for the group in hand."""
        self._thread.close()

    def _score(self, prompt: list[Message], responses: list[str]) -> list[Score | None]:
        """Score each distinct response once. One that is too long gets no score."""
        if not self._loaded:
            self._load()
        if not self._on_device:
            self._bring_back()
        rows = {text: self._encode(prompt, text) for text in dict.fromkeys(responses)}
        rows = {text: row for text, row in rows.items() if len(row["input_ids"]) <= self._limit}
        longest = max((len(row["input_ids"]) for row in rows.values()), default=1)
        pad = self._model.config.get_text_config().pad_token_id
        # Without a padding token, the model cannot find the last token of a shorter row.
        size = 1 if pad is None else max(1, BATCH_TOKENS // longest)
        texts = list(rows)
        values = []
        for start in range(0, len(texts), size):
            values += self._score_rows([rows[text] for text in texts[start : start + size]], pad or 0)
        scores = {text: Score(value, value > 0) for text, value in zip(texts, values, strict=True)}
        return [scores.get(text) for text in responses]

    @torch.inference_mode()
    def _score_rows(self, rows: list[dict[str, list[int]]], pad: int) -> list[float]:
        """Run one padded batch."""
        inputs = {}
        for key in rows[0]:
            columns = [torch.tensor(row[key]) for row in rows]
            filler = pad if key == "input_ids" else 0
            inputs[key] = pad_sequence(columns, batch_first=True, padding_value=filler).to(self._device)
        return self._pick(self._model(**inputs).logits.float()).tolist()

    def _offload(self) -> None:
        """Point the model at its copy on the host. The weights never change, so they are copied only once."""
        if not self._on_device:
            return
        if not self._host_weights:
            for tensor in [*self._model.parameters(), *self._model.buffers()]:
                copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                self._host_weights.append((tensor, copy.copy_(tensor.detach())))
        for tensor, copy in self._host_weights:
            tensor.data = copy
        self._on_device = False
        torch.cuda.empty_cache()

    def _bring_back(self) -> None:
        """Undo `_offload`. The forward pass is queued behind the copies, so nothing waits for them."""
        for tensor, copy in self._host_weights:
            tensor.data = copy.to(self._device, non_blocking=True)
        self._on_device = True

    def _load(self) -> None:
        """Load the model and its tokenizer."""
        self._tokenizer: Any = AutoTokenizer.from_pretrained(self._files.folder, trust_remote_code=False)
        limits: Any = SimpleNamespace(max_prompt_tokens=None, max_new_tokens=0)
        self._chat = ChatFormat(self._files, limits) if self._tokenizer.chat_template else None
        self._limit = self._files.context or self._tokenizer.model_max_length
        if not self._chat:  # RoBERTa has more positions than it takes tokens.
            self._limit = min(self._limit, self._tokenizer.model_max_length)
        self._model = load_classifier(self._files.folder, self._hardware.dtype).to(self._device).eval()
        self._loaded = True
        self._on_device = True

    def _encode(self, prompt: list[Message], response: str) -> dict[str, list[int]]:
        """Apply the chat template; or without one, make a pair of the prompt's text and the response."""
        if not self._chat:
            question = "\n\n".join(message["content"] for message in prompt)
            return dict(self._tokenizer(question, response or " ", split_special_tokens=True, verbose=False))
        ids = self._chat.render(
            [*prompt, {"role": "assistant", "content": response}], add_generation_prompt=False
        )
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _pick(self, logits: Tensor) -> Tensor:
        """Turn each row's logits into one number."""
        if self._label is None:
            return logits[:, 0]
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(-1)
