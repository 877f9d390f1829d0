"""A model's processor, for one image at a time: the tokens that the image takes, and its pixels.

A chat template writes one placeholder for an image. The processor expands that to the image's tokens, whose
number depends only on the image's size and on `model.processor_args`.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from rlvr.errors import RunError, first_line
from rlvr.models.fetch import ModelFiles
from rlvr.models.vision_families import Vision

REMEMBERED_SIZES = 4096
TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
"""What a processor returns for the text. All its other outputs are for the vision tower."""
TRIAL_SIZE = (64, 64)


class Expansion(NamedTuple):
    """What takes the place of an image's placeholder in a prompt."""

    ids: tuple[int, ...]
    """The placeholder's id for each of the tower's outputs, and any tokens that the family puts between."""
    grid: tuple[int, ...] | None
    """Qwen-VL's `image_grid_thw`, from which its positions follow. Other families have none."""


class ImageProcessor:
    """The processor in a model's folder, with the run's options.

    Raises:
        RunError: There is no processor, or it does not take the options.
    """

    def __init__(self, folder: Path, vision: Vision) -> None:
        from transformers import AutoProcessor

        try:
            self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            self.placeholder_id: int = self._processor.image_token_id
            """The one token that the chat template writes for an image."""
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise RunError(
                f"transformers cannot load an image processor from {folder} ({first_line(error)[:200]}). "
                "Download the model again, or save its processor there."
            ) from error

        self._options = dict(vision.processor_args)
        if hasattr(self._processor, "image_seq_len"):  # SmolVLM's processor ignores this option in a call.
            self._processor.image_seq_len = self._options.pop("image_seq_len", self._processor.image_seq_len)
        self.expand = functools.lru_cache(REMEMBERED_SIZES)(self._expand)
        """Return the `Expansion` of an image of some width and height."""
        self._tokens_by_tiles: dict[Any, int] = {}
        self._check_options()

    def expansion(self, width: int, height: int) -> tuple[int, ...]:
        """Return the ids that replace the placeholder. A new size takes as long as processing an image.

        Raises:
            ValueError: The processor refuses the size, as Qwen's does a strip 200 times as long as wide.
        """
        return self.expand(width, height).ids

    def most_tokens(self, width: int, height: int) -> int:
        """Return the length of `expansion` without processing an image, to count a whole data set's."""
        images = self._processor.image_processor
        patches = images.get_number_of_image_patches(height, width, self._options)
        if isinstance(patches, int):  # Qwen merges a square of patches into each token.
            return patches // images.merge_size**2

        # SmolVLM gives the rows and columns of its tiles, of which there are few arrangements.
        if patches not in self._tokens_by_tiles:
            self._tokens_by_tiles[patches] = len(self.expansion(width, height))
        return self._tokens_by_tiles[patches]

    def pixels(self, image: PIL.Image.Image) -> dict[str, Any]:
        """Return the tensors that the model's `get_image_features` takes for an RGB image."""
        return {name: value for name, value in self._process(image).items() if name not in TEXT_OUTPUTS}

    def _expand(self, width: int, height: int) -> Expansion:
        """Process a blank image. That needs no knowledge of how a family cuts or scales its images."""
        outputs = self._process(PIL.Image.new("RGB", (width, height)))
        grid = tuple(outputs["image_grid_thw"][0].tolist()) if "image_grid_thw" in outputs else None
        return Expansion(tuple(outputs["input_ids"][0].tolist()), grid)

    def _process(self, image: PIL.Image.Image) -> Any:
        """Run the processor on a prompt that is only this image."""
        return self._processor(
            text=[self._processor.image_token],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
            **self._options,
        )

    def _check_options(self) -> None:
        """Refuse an option that the processor would ignore, or fail on."""
        known = set(self._processor.image_processor.valid_kwargs.__annotations__)
        known.discard("return_tensors")
        for name in self._options:
            if name not in known:
                raise RunError(
                    f"model.processor_args: this model's processor has no option {name}. "
                    f"It has {', '.join(sorted(known))}. model.processor_args={{}} takes its defaults."
                )
        try:
            self.expand(*TRIAL_SIZE)
        except Exception as error:
            raise RunError(
                f"model.processor_args: the processor fails with {self._options} ({first_line(error)[:200]})."
            ) from error


def load_image_processor(files: ModelFiles) -> ImageProcessor | None:
    """Load a model's processor, or return None if the model sees no images in this run."""
    return ImageProcessor(files.folder, files.vision) if files.vision else None
