"""Crop classifiers, which assign a class to the pixels inside each detection's box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepscan.cache_keys import CacheKey
from deepscan.geo.geometry import Array
from deepscan.models.accelerate.fusion import build_fused_copy
from deepscan.models.accelerate.tensor_formats import PrecisionWrapper
from deepscan.models.base import InferenceConfig, Model, ModelSpec
from deepscan.models.preprocessing import Normalize, to_model_input

#: The side of the crop around a point detection, in raster pixels.
_POINT_CROP_SIDE = 32


@dataclass(frozen=True)
class CropConfig:
    """How a box is cropped and resized for a classifier."""

    #: The height and width that every crop is resized to.
    size: Sequence[int] = (224, 224)
    #: The margin added on each side of a box, in raster pixels.
    expand: int = 0
    interpolation: str = "bilinear"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> CropConfig:
        """Read the `network` section of a classifier's `config.json`."""
        return cls(
            size=config["size"], expand=config["expand"], interpolation=config["interpolation"]
        )

    def to_config(self) -> dict[str, object]:
        """Return the fields under their keys in the `network` section of `config.json`."""
        return {"size": self.size, "expand": self.expand, "interpolation": self.interpolation}

    def compute_rects(self, bounds: Array, width: int, height: int) -> Array:
        """Return the crop rectangle of each detection, clipped to a `width` x `height` raster.

        Args:
            bounds: N x 4 (xmin, ymin, xmax, ymax) in raster pixels. A point has zero size.

        Returns:
            N x 4 integers in the same layout. Each rectangle covers at least one pixel.
        """
        is_point = (bounds[:, :2] == bounds[:, 2:]).all(axis=1, keepdims=True)
        margins = self.expand + np.where(is_point, _POINT_CROP_SIDE / 2, 0)
        minimums = np.clip(bounds[:, :2] - margins, 0, (width - 1, height - 1))
        maximums = np.minimum(bounds[:, 2:] + margins, (width, height))
        origins = minimums.astype(int)
        sizes = np.maximum(maximums - minimums, 1).astype(int)
        return np.hstack([origins, origins + sizes])

    def resize_crop(self, pixels: Tensor, scale: float) -> Tensor:
        """Convert C x H x W raster `pixels` to C x `size` floats, where `scale` maps to 1."""
        size = self.size[0], self.size[1]
        return to_model_input(pixels[None].float(), scale, size, self.interpolation)[0]

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "Cropping",
            {"size": self.size, "expand": self.expand, "interpolation": self.interpolation},
        )


class CropClassifier(Model):
    """Maps N x C x `crop_config.size` crops in [0, 1] to N x classes logits.

    Args:
        spec: The model's metadata.
        network: Maps normalized crops to logits.
        normalize: The normalization that `network` expects.
        crop_config: How crops are cut and resized.
    """

    def __init__(
        self, spec: ModelSpec, network: nn.Module, normalize: nn.Module, crop_config: CropConfig
    ) -> None:
        super().__init__(spec)
        self.network = network
        self.normalize = normalize
        self.crop_config = crop_config

    def get_network_options(self) -> dict[str, object]:
        """Return the `network` section of `config.json` that reproduces this preprocessing."""
        options = self.crop_config.to_config()
        statistics = dict(self.normalize.named_buffers())
        imagenet = dict(Normalize().named_buffers())
        if not all(torch.equal(values.cpu(), imagenet[key]) for key, values in statistics.items()):
            options["normalise"] = {
                key: values.flatten().tolist() for key, values in statistics.items()
            }
        return options

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        if isinstance(self.network, Model):
            return self.network.prepare_for_inference(config)
        network = build_fused_copy(self.network, config.device, config.dtype)
        normalize = build_fused_copy(self.normalize, config.device, torch.float32)
        return nn.Sequential(normalize, PrecisionWrapper(network, config.dtype))

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "Classifier",
            {
                "spec": self.spec,
                "cropping": self.crop_config,
                "network": self.network,
                "normalise": self.normalize,
            },
        )
