"""Run a Hugging Face sequence classifier as a reward model.

It reads text through its own tokenizer, so it need not be of the policy's family.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlvr.errors import RunError
from rlvr.models.chat import ChatFormat
from rlvr.models.fetch import ModelFiles
from rlvr.models.hardware import Hardware, is_out_of_memory
from rlvr.models.loading import load_classifier
from rlvr.models.tokenizer import load_tokenizer
from rlvr.rewards.footprint import BATCH_TOKENS
from rlvr.types import Message, Score
from rlvr.utils.torch_thread import TorchThread

Encoding = dict[str, list[int]]
"""The model's inputs for one sequence, such as `input_ids` and `attention_mask`, each `[tokens]`."""


class Classifier:
    """A sequence classifier that scores responses in a thread of the driver, and loads on first use.

    The reward is the model's only logit, or among several labels the log-odds of `label`.
    """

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
        """Score the responses of one group. One that is too long for the model gets None.

        Batches are made from one group only, so that they, and their rounding, do not depend on timing.
        """
        try:
            return await self._thread.run(self._score, prompt, responses)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"The reward model {self._files.name} does not fit on {self._device}. "
                "Give it another device, or lower rollout.vllm.args.gpu_memory_utilization "
                "or rollout.sglang.args.mem_fraction_static."
            ) from error

    async def offload(self) -> None:
        """Free the GPU's memory, once the current group is scored. The next `score` takes it again."""
        await self._thread.run(self._offload)

    def close(self) -> None:
        """Wait until the current group is scored, and end the thread."""
        self._thread.close()

    def _score(self, prompt: list[Message], responses: list[str]) -> list[Score | None]:
        """Score each distinct response once."""
        if not self._loaded:
            self._load()
        if not self._on_device:
            self._move_to_device()

        texts = []
        rows = []
        for text in dict.fromkeys(responses):
            row = self._encode(prompt, text)
            if len(row["input_ids"]) <= self._max_tokens:
                texts.append(text)
                rows.append(row)

        pad_id = self._model.config.get_text_config().pad_token_id
        if pad_id is None:
            batch_size = 1  # Without a padding token, the model cannot find the last token of a shorter row.
        else:
            longest = max((len(row["input_ids"]) for row in rows), default=1)
            batch_size = max(1, BATCH_TOKENS // longest)

        rewards = []
        for start in range(0, len(rows), batch_size):
            rewards += self._score_batch(rows[start : start + batch_size], pad_id or 0)

        scores = {text: Score(reward, reward > 0) for text, reward in zip(texts, rewards, strict=True)}
        return [scores.get(text) for text in responses]

    @torch.inference_mode()
    def _score_batch(self, rows: list[Encoding], pad_id: int) -> list[float]:
        """Pad rows on the right to `[rows, longest]`, run the model, and return a reward for each."""
        inputs = {}
        for key in rows[0]:
            sequences = [torch.tensor(row[key]) for row in rows]
            padding = pad_id if key == "input_ids" else 0
            inputs[key] = pad_sequence(sequences, batch_first=True, padding_value=padding).to(self._device)

        logits = self._model(**inputs).logits.float()
        return self._rewards(logits).tolist()

    def _offload(self) -> None:
        """Point the model at its copy on the host. The weights never change, so they are copied only once."""
        if not self._on_device:
            return
        if not self._host_weights:
            for tensor in [*self._model.parameters(), *self._model.buffers()]:
                copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                copy.copy_(tensor.detach())
                self._host_weights.append((tensor, copy))

        for tensor, copy in self._host_weights:
            tensor.data = copy
        self._on_device = False
        torch.cuda.empty_cache()

    def _move_to_device(self) -> None:
        """Undo `_offload`. The forward pass is queued behind the copies, so nothing waits for them."""
        for tensor, copy in self._host_weights:
            tensor.data = copy.to(self._device, non_blocking=True)
        self._on_device = True

    def _load(self) -> None:
        """Load the model and its tokenizer."""
        self._tokenizer = load_tokenizer(self._files.folder)
        self._max_tokens = self._files.context or self._tokenizer.model_max_length
        self._chat = None
        if self._tokenizer.chat_template:
            limits: Any = SimpleNamespace(max_prompt_tokens=None, max_new_tokens=0)
            self._chat = ChatFormat(self._files, limits)
        else:
            # RoBERTa has more positions than it takes tokens.
            self._max_tokens = min(self._max_tokens, self._tokenizer.model_max_length)

        self._model = load_classifier(self._files.folder, self._hardware.dtype).to(self._device).eval()
        self._loaded = True
        self._on_device = True

    def _encode(self, prompt: list[Message], response: str) -> Encoding:
        """Apply the chat template; or without one, make a pair of the prompt's text and the response."""
        if not self._chat:
            question = "\n\n".join(message["content"] for message in prompt)
            return dict(self._tokenizer(question, response or " ", split_special_tokens=True, verbose=False))

        conversation = [*prompt, {"role": "assistant", "content": response}]
        ids = self._chat.render(conversation, add_generation_prompt=False)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _rewards(self, logits: Tensor) -> Tensor:
        """Turn each row's logits into one number.

        Args:
            logits: `[rows, labels]`.

        Returns:
            `[rows]`: the only logit, or the log-odds of the rewarded label against all the others.
        """
        if self._label is None:
            return logits[:, 0]
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(-1)
