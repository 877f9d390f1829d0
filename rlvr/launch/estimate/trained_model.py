"""The parameters of a model that learns: which are trained, and which are frozen under adapters."""

from dataclasses import dataclass
from functools import cached_property

from rlvr.models.config import LoraConfig
from rlvr.models.shape import Layer, Shape


@dataclass(frozen=True)
class TrainedModel:
    """The policy, a critic or a process reward model."""

    shape: Shape
    lora: LoraConfig
    scalar: bool
    """Whether it gives one number for each token, and so has no output head to speak of."""
    freeze_vision: bool = True

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the model, without adapters."""
        return self.shape.parameters(head=not self.scalar)

    @property
    def outer(self) -> int:
        """The parameters that are in no layer: those of the embedding and the head."""
        shares_or_lacks_head = self.shape.tied or self.scalar
        return self.shape.embedding if shares_or_lacks_head else 2 * self.shape.embedding

    @property
    def trained(self) -> int:
        """The parameters that have a gradient and an optimizer state."""
        if not self.lora.rank:
            return self.parameters - self.frozen_tower
        return sum(map(self.trained_in, self.shape.layers))

    @property
    def frozen(self) -> int:
        """The parameters under the adapters."""
        return self.parameters if self.lora.rank else 0

    @property
    def frozen_tower(self) -> int:
        """The parameters of a frozen vision tower beside a language model that is trained in full."""
        return self.shape.tower_parameters if self.freeze_vision and not self.lora.rank else 0

    @property
    def trained_tower(self) -> int:
        """The parameters of a vision tower that is trained."""
        return 0 if self.freeze_vision else self.shape.tower_parameters

    def trained_in(self, layer: Layer) -> int:
        """Count the trained parameters of one layer."""
        if not self.lora.rank:
            return self.shape.layer_parameters(layer)
        return self.lora.rank * sum(inputs + outputs for inputs, outputs in self.adapted(layer))

    def adapted(self, layer: Layer) -> list[tuple[int, int]]:
        """List the inputs and outputs of a layer's matrices that have an adapter."""
        if not self.lora.rank:
            return []

        wanted = {name.rpartition(".")[2] for name in self.lora.modules or []}
        if wanted and wanted <= self._matrix_names() and not layer.experts:
            return [sizes for name, sizes in layer.matrices.items() if name in wanted]

        # Under names that we do not know, any matrix may be meant, and peft adapts experts too.
        width = self.shape.width
        fused = (width, 2 * layer.expert_width)  # The gate and the other projection, with twice the rank.
        expert = [fused, fused, (layer.expert_width, width)]
        return list(layer.matrices.values()) + expert * layer.experts

    def _matrix_names(self) -> set[str]:
        """Return the names of the matrices in all layers."""
        return {name for layer in self.shape.layers for name in layer.matrices}
