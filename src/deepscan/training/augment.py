"""Random augmentations of a training sample.

Images are C x H x W floats in 0 to 1, with any number of bands. Boxes are N x 4, as xmin, ymin,
xmax and ymax in the image's pixels. All randomness comes from the `rng` argument.
"""

import math

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as T

#: The undergrowth mask is generated at this many image pixels to a cell.
_MASK_CELL_SIZE = 4
#: The largest factor by which blur reduces an image's effective resolution.
_MAX_BLUR_FACTOR = 3.6


def flip_randomly(image: Tensor, boxes: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """Apply one of the eight symmetries of a square to `image` and `boxes`."""
    size = image.shape[-1]
    flip_x, flip_y, transpose = rng.random(3) < 0.5
    if flip_x:
        image, boxes = T.horizontal_flip(image), boxes[:, [2, 1, 0, 3]]
        boxes[:, 0::2] = size - boxes[:, 0::2]
    if flip_y:
        image, boxes = T.vertical_flip(image), boxes[:, [0, 3, 2, 1]]
        boxes[:, 1::2] = size - boxes[:, 1::2]
    if transpose:
        image, boxes = image.transpose(1, 2), boxes[:, [1, 0, 3, 2]]
    return image, boxes


def rotate_randomly(image: Tensor, boxes: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """Rotate a square image and its boxes by up to 45 degrees, filling the corners with zeros.

    Each new box bounds the rotated ellipse inscribed in the old one, so that it stays tight around
    a rounded object. Boxes are not clipped to the image.
    """
    degrees = rng.uniform(-45, 45)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = torch.tensor([[cos, -sin], [sin, cos]])
    image_center = image.shape[-1] / 2
    centers = ((boxes[:, :2] + boxes[:, 2:]) / 2 - image_center) @ rotation + image_center
    radii = (((boxes[:, 2:] - boxes[:, :2]) / 2) ** 2 @ rotation**2).sqrt()
    rotated = T.rotate(image, degrees, InterpolationMode.BILINEAR)
    return rotated, torch.cat([centers - radii, centers + radii], dim=1)


def apply_color_jitter(image: Tensor, strength: float, rng: Generator) -> Tensor:
    """Vary hue, saturation, contrast, gain, gamma and sharpness. A `strength` of 0 does nothing."""
    if not strength:
        return image

    def sample_factor(log_range: float) -> float:
        return math.exp(rng.uniform(-log_range, log_range) * strength)

    gray = image.mean(dim=0, keepdim=True)
    chroma = image - gray
    if len(image) == 3:
        # Rotating about the gray axis shifts the hue, and costs far less than converting to HSV.
        angle = rng.uniform(-0.3, 0.3) * strength
        perpendicular = (chroma.roll(1, 0) - chroma.roll(-1, 0)) / math.sqrt(3)
        chroma = chroma * math.cos(angle) + perpendicular * math.sin(angle)
    saturation, contrast = sample_factor(0.6), sample_factor(0.4)
    image = torch.lerp(gray.mean(), gray + chroma * saturation, contrast)
    band_gains = torch.tensor([sample_factor(0.08) for _ in image]).view(-1, 1, 1)
    band_gains = band_gains * sample_factor(0.25)
    image = T.adjust_gamma((image * band_gains).clamp_(0, 1), sample_factor(0.35))
    if rng.random() < 0.5:
        blurred = T.gaussian_blur(image, [5, 5], [rng.uniform(0.4, 1.2)] * 2)
        blur_weight = rng.choice([1, -rng.random()])  # A negative weight sharpens.
        image = torch.lerp(image, blurred, blur_weight).clamp_(0, 1)
    return image


def apply_degradations(image: Tensor, probability: float, rng: Generator) -> Tensor:
    """Blur, stretch the contrast of, darken and add noise to `image`, each with `probability`."""
    blur, stretch_contrast, darken, add_noise = rng.random(4) < probability
    if blur:
        size = image.shape[-1]
        reduced = T.resize(image, [round(size / rng.uniform(1.3, _MAX_BLUR_FACTOR))] * 2)
        image = F.interpolate(reduced[None], size, mode=rng.choice(["bilinear", "bicubic"]))[0]
    if stretch_contrast:  # Some mosaicking software stretches each band over the full range.
        mean, std = image.mean((1, 2), keepdim=True), image.std((1, 2), keepdim=True)
        stretched = ((image - mean) / (std + 0.02) * 1.9).sigmoid()
        image = torch.lerp(image, stretched, rng.uniform(0.3, 1))
    if darken:
        image = image * rng.uniform(0.4, 0.9)
    if add_noise:
        noise = torch.from_numpy(rng.standard_normal(image.shape[1:], "f4"))
        image = image + noise * rng.uniform(0, 0.04)
    return image.clamp(0, 1)


def add_shrubs(image: Tensor, boxes: Tensor, canopy: Tensor, rng: Generator) -> Tensor:
    """Blend a shrub texture into patches of the background between `boxes`.

    The texture is the image `canopy`, reduced until its trees are the size of shrubs, and tiled.
    """
    size = image.shape[-1]
    tile_size = max(8, round(size * rng.uniform(0.12, 0.28)))
    tile = T.resize(canopy, [tile_size, tile_size])
    tile = torch.cat([tile, T.vertical_flip(tile)], dim=1)
    tile = torch.cat([tile, T.horizontal_flip(tile)], dim=2)
    repeat_count = size // (2 * tile_size) + 1
    texture = tile.repeat(1, repeat_count, repeat_count)[:, :size, :size]
    texture = texture / tile.mean().clamp(min=0.01)
    # Scaling by the image's brightness preserves its shadows.
    shrubs = (texture * image.mean(dim=0)).clamp_(0, 1)
    mask = _sample_background_mask(size, boxes, rng)
    return torch.lerp(image, shrubs, mask * rng.uniform(0.5, 1))


def add_grass(image: Tensor, boxes: Tensor, rng: Generator) -> Tensor:
    """Tint sunlit patches of the background between `boxes` green. `image` must be RGB."""
    brightness = image.mean(dim=0)
    tint = torch.tensor([rng.uniform(0.75, 1.05), 1, rng.uniform(0.6, 0.95)]).view(3, 1, 1)
    sunlit = ((brightness - 0.6 * brightness.mean()) * 8).clamp_(0, 1)
    grass = (brightness * tint * rng.uniform(0.7, 1.1)).clamp_(0, 1)
    mask = _sample_background_mask(image.shape[-1], boxes, rng)
    return torch.lerp(image, grass, mask * sunlit)


def _sample_background_mask(size: int, boxes: Tensor, rng: Generator) -> Tensor:
    """Return `size` x `size` weights in 0 to 1: smooth random patches that avoid `boxes`."""
    cell_count = size // _MASK_CELL_SIZE
    outside_boxes = torch.ones(1, 1, cell_count, cell_count)
    for x0, y0, x1, y1 in (boxes.clamp(min=0) * cell_count / size).int().tolist():
        outside_boxes[..., y0 : y1 + 1, x0 : x1 + 1] = 0
    knot_count = int(rng.integers(3, 12))
    noise = torch.from_numpy(rng.standard_normal((1, 1, knot_count, knot_count))).float()
    patches = (F.interpolate(noise, cell_count, mode="bicubic") * 2 + 0.5).clamp_(0, 1)
    weights = F.avg_pool2d(outside_boxes, 3, 1, 1, count_include_pad=False) * patches
    return F.interpolate(weights, size, mode="bilinear")[0, 0]
