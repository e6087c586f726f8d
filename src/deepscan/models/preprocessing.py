"""Convert raster pixels to model input: floats in [0, 1], at the model's resolution."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.cache_keys import CacheKey

#: Images that are downsampled by at least this factor are sharpened.
_MIN_SHARPENING_FACTOR = 1.5
#: The amount of the unsharp mask.
_SHARPENING_AMOUNT = 0.25
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def resample_images(
    pixels: Tensor, scale: float, size: tuple[int, int], downsampling_factor: float
) -> Tensor:
    """Scale and resample pixels for a detector, identically in training and in prediction.

    Args:
        pixels: N x C x H x W, in the raster's data type.
        scale: The pixel value that maps to 1.
        size: The height and width of the result.
        downsampling_factor: The side of an output pixel, in full-resolution raster pixels.

    Returns:
        N x C x `size` float32 in [0, 1].
    """
    images = to_model_input(pixels, scale, size, "bicubic")
    if downsampling_factor < _MIN_SHARPENING_FACTOR:
        return images
    # Antialiased images are blurrier than imagery captured at that resolution, which biases a
    # detector's counts and box sizes. An unsharp mask restores the contrast.
    return images.lerp_(apply_binomial_blur(images), -_SHARPENING_AMOUNT).clamp_(0, 1)


def to_model_input(
    pixels: Tensor, scale: float, size: tuple[int, int] | None = None, mode: str = "bilinear"
) -> Tensor:
    """Resize N x C x H x W `pixels` to `size` (height, width), and divide them by `scale`.

    Returns:
        A new float32 tensor in [0, 1].
    """
    if size is not None and size != pixels.shape[-2:]:
        # Only the CPU can filter uint8 directly, which is several times faster.
        if not (pixels.dtype == torch.uint8 and pixels.is_cpu and size[1] < pixels.shape[-1]):
            pixels = pixels.float()
        pixels = F.interpolate(pixels, size, mode=mode, antialias=mode in ("bilinear", "bicubic"))
    if pixels.is_cpu:
        # NumPy, because torch's thread pool would spin-wait on every core after this small step.
        values = pixels.numpy().astype(np.float32)
        images = torch.from_numpy(np.divide(values, np.float32(scale), out=values))
    else:
        images = pixels.to(torch.float32, copy=True).div_(scale)
    is_in_range = pixels.dtype == torch.uint8 and scale >= 255
    return images if is_in_range else images.clamp_(0, 1)


def apply_binomial_blur(images: Tensor) -> Tensor:
    """Filter N x C x H x W floats with a separable [1, 2, 1] kernel, replicating the edges."""
    x = F.pad(images, (1, 1, 1, 1), mode="replicate")
    x = torch.add(x[..., :-2] + x[..., 2:], x[..., 1:-1], alpha=2)
    return torch.add(x[..., :-2, :] + x[..., 2:, :], x[..., 1:-1, :], alpha=2).div_(16)


class Normalize(nn.Module):
    """Standardizes each band with a mean and a standard deviation, by default ImageNet's."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] = _IMAGENET_MEAN, std: Sequence[float] = _IMAGENET_STD
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    @classmethod
    def from_band_count(cls, band_count: int) -> Normalize:
        """Use ImageNet's statistics, repeated cyclically for `band_count` bands."""
        mean = list(islice(cycle(_IMAGENET_MEAN), band_count))
        std = list(islice(cycle(_IMAGENET_STD), band_count))
        return cls(mean, std)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std)

    def get_cache_key(self) -> CacheKey:
        return CacheKey("Normalise", {"mean": self.mean, "std": self.std})
