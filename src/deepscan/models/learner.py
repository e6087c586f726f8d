"""The interface through which training uses an architecture, and helpers for transfer learning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from deepscan.errors import SettingsError
from deepscan.models.base import Model, ModelSpec
from deepscan.models.config import ModelConfig
from deepscan.settings.training import TrainSettings

#: The fields of a `ModelConfig` that the training job determines: `architecture`, `kind`,
#: `label_dict`, `bands`, `gsd` and `trained_on`.
type ConfigFields = Mapping[str, object]


@dataclass(frozen=True)
class TrainingDefaults:
    """An architecture's defaults for the training settings of the same names."""

    window_size: int
    batch_size: int
    lr: float
    backbone_lr_scale: float
    frozen_stages: int = 1
    max_steps: int = 1000


class Learner(nn.Module):
    """A network with its loss, its initialization and its training defaults.

    `forward` takes a `TrainingBatch` and returns the scalar loss.

    Args:
        network: The module to train. Its state dict becomes `model.safetensors`.
        config: The `config.json` of the resulting model.
    """

    defaults: ClassVar[TrainingDefaults]
    #: The data type of the saved weights.
    storage_dtype: ClassVar[torch.dtype] = torch.float32
    optimizer_class: ClassVar[type[torch.optim.AdamW]] = torch.optim.AdamW
    #: For error messages, the backbones that `from_backbone` accepts, such as "a ResNet".
    backbone_description: ClassVar[str | None] = None
    #: When fine-tuning on a few plots: the minimum number of steps, and the defaults of the
    #: settings `rotate` and `retain`, which reduce overfitting.
    plot_min_steps: ClassVar[int] = 200
    plot_rotate: ClassVar[float] = 0
    plot_retain: ClassVar[float] = 0

    def __init__(self, network: Any, config: ModelConfig) -> None:
        super().__init__()
        self.network = network
        self.config = config

    @classmethod
    def supports_backbone(cls, weights: Mapping[str, Tensor]) -> bool:
        """Return whether `weights` are of the backbone family that `from_backbone` takes."""
        return False

    @classmethod
    def from_backbone(
        cls, weights: Mapping[str, Tensor], fields: ConfigFields, settings: TrainSettings
    ) -> Self:
        """Create a new network on the `weights` of a pretrained backbone."""
        raise NotImplementedError

    @classmethod
    def supports_model(cls, model: Model) -> bool:
        """Return whether `from_model` can fine-tune `model`."""
        raise NotImplementedError

    @classmethod
    def from_model(cls, model: Any, fields: ConfigFields, settings: TrainSettings) -> Self:
        """Copy `model` for fine-tuning. Classes that keep their names keep their weights."""
        raise NotImplementedError

    def get_backbone_stages(self) -> list[list[nn.Module]]:
        """Return the backbone's layers, stage by stage. The first stage includes the stem."""
        raise NotImplementedError

    def get_low_lr_parameters(self) -> list[Tensor]:
        """Return the backbone parameters that need a lower learning rate than the rest of it."""
        return []


def get_inference_fields(spec: ModelSpec) -> dict[str, object]:
    """Return the `ModelConfig` fields that a fine-tuned detector inherits from `spec`."""
    names = "patch_size", "largest_patch", "patch_overlap", "score_thresh", "nms_thresh"
    return {name: getattr(spec, name) for name in names}


def copy_class_weights(
    source: Tensor,
    source_label_dict: Mapping[str, int],
    target: Tensor,
    target_label_dict: Mapping[str, int],
) -> None:
    """Copy the row of each class that is in both label dicts from `source` to `target`."""
    for name in source_label_dict.keys() & target_label_dict.keys():
        target[target_label_dict[name]] = source[source_label_dict[name]]


def resize_input_channels(weight: Tensor, band_count: int) -> Tensor:
    """Adapt a first convolution's `weight` to `band_count` bands, preserving its gray response."""
    channel_count = weight.shape[1]
    if band_count == channel_count:
        return weight
    if band_count < channel_count or channel_count < 3:
        return weight.sum(dim=1, keepdim=True).repeat(1, band_count, 1, 1) / band_count
    # An extra band is usually near-infrared, in which vegetation is bright, as it is in green.
    extra_count = band_count - channel_count
    green = weight[:, 1:2] / (1 + extra_count)
    return torch.cat([weight[:, :1], green, weight[:, 2:], *[green] * extra_count], dim=1)


def require_three_bands(config: ModelConfig, family_name: str) -> None:
    """Raise a `SettingsError` that names `family_name` unless `config` has three bands."""
    if config.bands and len(config.bands) != 3:
        raise SettingsError(f"{family_name} take three bands, not bands={list(config.bands)}.")
