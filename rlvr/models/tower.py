"""Give a vision-language model the images of a row of tokens, for the trainer and the embedded engine alike.

The tower encodes each image by itself, so its features do not depend on the images beside it. The language
model then takes them through transformers' `mm_encoder_outputs`, one for each placeholder in the row. The row
may be a token tree, or start or end in the middle of an image, as a context-parallel rank's slice does.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from rlvr.errors import RunError, first_line
from rlvr.images import Image, PlacedImage
from rlvr.models.hardware import is_out_of_memory
from rlvr.models.image_keys import image_numbered, split_keys
from rlvr.models.image_processor import ImageProcessor
from rlvr.models.loading import tower_modules

KEPT_BYTES = 2**28
"""The host memory for the features of recent images. An image of 1,000 tokens takes 7 MB in Qwen2.5-VL-7B."""


class Tower:
    """A model's vision tower, with its projector and its processor.

    Args:
        model: A transformers model that was loaded with `images=True`.
        processor: The model's processor.
        frozen: Whether the tower's weights stay as they are. The features of recent images are then kept, so
            that a group's later micro-batches, passes and turns need not encode them again.
    """

    def __init__(self, model: Any, processor: ImageProcessor, *, frozen: bool) -> None:
        self._model = model
        self._processor = processor
        self.frozen = frozen
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        """Features by their image's hash. The one that was used longest ago is the first."""
        self._kept_bytes = 0
        self._has_mrope = hasattr(model.base_model, "get_rope_index")

    def check(self, images: Sequence[PlacedImage]) -> None:
        """Refuse a prompt whose images were given other tokens than this model's processor gives them."""
        for placed in images:
            length = len(self._ids_of(placed.image))
            if length != placed.length:
                raise RunError(
                    f"{self._model.name_or_path} takes {length} tokens for {placed.image}, and the prompt "
                    f"has {placed.length}. All the models of a run need the same image processor."
                )

    def weights(self) -> list[nn.Parameter]:
        """Return the weights of the tower and the projector."""
        return [weight for module in tower_modules(self._model).values() for weight in module.parameters()]

    def forget(self) -> None:
        """Drop the kept features, once the tower's weights have changed."""
        self._kept.clear()
        self._kept_bytes = 0

    def positions(self, sequence: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the rotary positions of a sequence of keys, as [axes, tokens].

        Qwen's M-RoPE has three axes, of which an image's tokens use two for their row and their column. The
        text after it goes on from the largest. Other families have one axis, and simply count.
        """
        keys = np.asarray(sequence, np.int64)
        if not self._has_mrope:
            return np.arange(len(keys))[None]

        in_image = keys < 0
        numbers, offsets = split_keys(keys[in_image])
        images = [image_numbered(number) for number in numbers[offsets == 0]]
        grids = [self._processor.expand(image.width, image.height).grid for image in images]
        positions, _ = self._model.base_model.get_rope_index(
            torch.tensor(keys)[None],
            mm_token_type_ids=torch.tensor(in_image).int()[None],
            image_grid_thw=torch.tensor(grids) if grids else None,
        )
        return positions[:, 0].numpy()

    def next_position(self, sequence: Sequence[int] | np.ndarray) -> int:
        """Return the position of a text token that follows a sequence. It is the same on every axis."""
        return int(self.positions(sequence).max()) + 1

    def row(
        self, sequences: Sequence[Sequence[int]], paths: Sequence[np.ndarray], length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys, [length], and the positions, [axes, length], of a row that holds some sequences.

        `paths` says where each sequence's tokens are. A token that several share has one position, since that
        depends only on the tokens before it.
        """
        keys = np.zeros(length, np.int64)
        positions = np.zeros((3 if self._has_mrope else 1, length), np.int64)
        done = np.zeros(length, bool)
        for index in sorted(range(len(paths)), key=lambda index: -len(paths[index])):
            path = paths[index]
            if not done[path[-1]]:  # Otherwise it is an earlier turn of a longer sequence.
                keys[path] = np.asarray(sequences[index])
                positions[:, path] = self.positions(sequences[index])
                done[path] = True
        return keys, positions

    def inputs(self, keys: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
        """Return the arguments of the model's `forward` that depend on images.

        Args:
            keys: [tokens], or [rows, tokens] for rows that have the same positions.
            positions: [axes, tokens]
        """
        device = self._model.get_input_embeddings().weight.device
        keys = np.atleast_2d(keys).astype(np.int64)
        position_ids = torch.tensor(positions, device=device)[:, None].expand(-1, len(keys), -1)
        inputs: dict[str, Any] = {"position_ids": position_ids if self._has_mrope else position_ids[0]}

        in_image = keys < 0
        if not in_image.any():
            return inputs | {"input_ids": torch.tensor(keys, device=device)}

        # The expansions of the row's images lie end to end in `image_ids`, and `places` points into that.
        numbers, offsets = split_keys(keys[in_image])
        distinct, which = np.unique(numbers, return_inverse=True)
        images = [image_numbered(number) for number in distinct]
        expansions = [self._ids_of(image) for image in images]
        image_ids = np.concatenate(expansions)
        places = np.cumsum([0, *map(len, expansions)])[which] + offsets

        ids = keys.copy()
        ids[in_image] = image_ids[places]

        # The model overwrites every placeholder, even one that the policy has sampled. To the sampler that
        # was text, so it takes the last feature, which is its own embedding.
        placeholder = self._processor.placeholder_id
        features = [self._features(image, device) for image in images]
        features = torch.cat([*features, self._as_text(placeholder, like=features[0])], dim=1)
        feature_numbers = np.full(keys.shape, features.shape[1] - 1)
        feature_numbers[in_image] = (np.cumsum(image_ids == placeholder) - 1)[places]
        embeddings, *deeper = features[:, torch.tensor(feature_numbers[ids == placeholder], device=device)]

        encoded: Any = BaseModelOutputWithPooling()
        encoded.pooler_output = [embeddings]
        encoded.deepstack_features = [[each] for each in deeper]
        return inputs | {
            "input_ids": torch.tensor(ids, device=device),
            "mm_encoder_outputs": {"image": encoded},
        }

    def _ids_of(self, image: Image) -> tuple[int, ...]:
        """Return the token ids of an image."""
        return self._processor.expansion(image.width, image.height)

    def _as_text(self, token: int, like: Tensor) -> Tensor:
        """Return the features, [depths, 1, hidden_size], that leave a token as it would be without images."""
        embedding = self._model.get_input_embeddings()(torch.tensor([token], device=like.device))
        nothing_added = embedding.new_zeros(len(like) - 1, *embedding.shape)
        return torch.cat([embedding[None], nothing_added])

    def _features(self, image: Image, device: torch.device) -> Tensor:
        """Return what `_encode` does, from the kept features if they have the image."""
        if not self.frozen:
            return self._encode(image, device)
        if image.hash in self._kept:
            self._kept.move_to_end(image.hash)
            return self._kept[image.hash].to(device)

        with torch.no_grad():
            features = self._encode(image, device)
        self._kept[image.hash] = features.cpu()  # A colocated engine needs the GPU's memory between updates.
        self._kept_bytes += features.nbytes
        while self._kept_bytes > KEPT_BYTES:
            _, oldest = self._kept.popitem(last=False)
            self._kept_bytes -= oldest.nbytes
        return features

    def _encode(self, image: Image, device: torch.device) -> Tensor:
        """Run the tower on an image.

        Returns:
            [depths, placeholders, hidden_size]. The first depth replaces the placeholders' embeddings. Only
            Qwen3-VL has more, which it adds to the outputs of its first layers.
        """
        pixels = {name: value.to(device) for name, value in self._processor.pixels(image.pil()).items()}
        try:
            output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RunError(
                f"The vision tower cannot encode {image} ({first_line(error)[:200]}). "
                "Check that any sizes in model.processor_args are multiples of its patches."
            ) from error
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([of_each_image[0] for of_each_image in depths])

        placeholders = self._ids_of(image).count(self._processor.placeholder_id)
        if features.shape[1] != placeholders:
            raise RunError(
                f"model.processor_args: the processor gives {image} {placeholders} tokens, and the vision "
                f"tower {features.shape[1]}. If you change the size of a tile, change image_seq_len with it."
            )
        return features
