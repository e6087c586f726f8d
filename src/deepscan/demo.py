"""A synthetic forest raster, for trying deepscan without imagery."""

from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from affine import Affine
from scipy.ndimage import gaussian_filter

from deepscan.geo.crs import apply_affine
from deepscan.geo.geometry import Array
from deepscan.system.files import write_atomically

_CRS = "EPSG:32617"
_TRANSFORM = Affine(0.1, 0, 404_000, 0, -0.1, 3_285_000)
#: Unit vector toward the sun, as (x, y, z) in the pixel frame.
_SUN_DIRECTION = np.array([0.35, 0.5, 0.79])


class _Disc(NamedTuple):
    """A disc with a ragged edge. Each array has the shape of `window`."""

    window: tuple[slice, slice]
    #: Each pixel's offset from the center, in radii.
    x: Array
    y: Array
    #: The fraction of each pixel that the disc covers.
    opacity: Array


def draw_forest(path: Path, side: int = 1400, seed: int = 0) -> gpd.GeoDataFrame:
    """Write a synthetic 10 cm GeoTIFF of open woodland.

    Args:
        path: The file to write.
        side: Its width and height, in pixels.
        seed: The seed of the random scene.

    Returns:
        The box of each crown, in the raster's CRS.
    """
    rng = np.random.default_rng(seed)
    crowns = _generate_crowns(rng, side)
    pixels = _render_scene(rng, side, crowns)
    profile = {"crs": _CRS, "transform": _TRANSFORM, "tiled": True, "compress": "deflate"}
    with (
        write_atomically(path) as temporary_path,
        rasterio.open(
            temporary_path, "w", "GTiff", side, side, 3, dtype="uint8", **profile
        ) as file,
    ):
        file.write(pixels)
    centers, radii = crowns[:, :2], crowns[:, 2:]
    top_left = apply_affine(_TRANSFORM, centers - radii)
    bottom_right = apply_affine(_TRANSFORM, centers + radii)
    boxes = shapely.box(*top_left.T, *bottom_right.T)
    return gpd.GeoDataFrame({"label": "Tree", "geometry": boxes}, crs=_CRS)


def _generate_crowns(rng: np.random.Generator, side: int) -> Array:
    """Return N x 3 (x, y, radius) in pixels, for crowns that do not overlap."""
    crowns = np.empty((0, 3))
    for _ in range(side**2 // 5000):
        radius = rng.uniform(13, 36)
        x, y = rng.uniform(radius, side - radius, 2)
        if (np.hypot(crowns[:, 0] - x, crowns[:, 1] - y) > crowns[:, 2] + radius + 4).all():
            crowns = np.vstack([crowns, (x, y, radius)])
    return crowns


def _render_scene(rng: np.random.Generator, side: int, crowns: Array) -> Array:
    """Render ground, shadows and `crowns` as 3 x side x side uint8."""
    grass_logit = 1.5 * _generate_noise(rng, side, 45) + 0.7 * _generate_noise(rng, side, 5)
    grass = 1 / (1 + np.exp(-grass_logit))
    image = grass[..., None] * (150, 145, 115) + (1 - grass[..., None]) * (196, 180, 155)
    image *= 1 + 0.05 * _generate_noise(rng, side, 1.2)[..., None]
    leaf_noise, lobe_noise = _generate_noise(rng, side, 1.3), _generate_noise(rng, side, 4)
    texture = 0.1 * (leaf_noise + lobe_noise)
    for x, y, radius in crowns:
        shadow = _rasterize_disc(x - 0.6 * radius, y - 0.8 * radius, radius, lobe_noise)
        image[shadow.window] *= 1 - shadow.opacity[..., None] * (0.62, 0.58, 0.46)
    for x, y, radius in crowns:
        disc = _rasterize_disc(x, y, radius, lobe_noise)
        z = np.sqrt((1 - disc.x**2 - disc.y**2).clip(0))
        shading = 0.6 + 0.55 * np.dstack([disc.x, disc.y, z]) @ _SUN_DIRECTION
        color = rng.normal((132, 144, 94), (5, 3, 4)) * rng.uniform(0.9, 1.1)
        foliage = color * (shading + texture[disc.window])[..., None]
        image[disc.window] += disc.opacity[..., None] * (foliage - image[disc.window])
    return np.moveaxis(image.clip(1, 254).astype(np.uint8), 2, 0)


def _generate_noise(rng: np.random.Generator, side: int, sigma: float) -> Array:
    """Return side x side Gaussian noise of unit variance, blurred by `sigma` pixels."""
    noise = gaussian_filter(rng.standard_normal((side, side), np.float32), sigma, truncate=3)
    return noise / noise.std()


def _rasterize_disc(x: float, y: float, radius: float, edge_noise: Array) -> _Disc:
    """Rasterize a disc, in pixels, whose edge is displaced by the image-sized `edge_noise`."""
    rows, columns = (
        slice(max(int(center - 1.4 * radius), 0), min(int(center + 1.4 * radius), len(edge_noise)))
        for center in (y, x)
    )
    offset_y, offset_x = (np.mgrid[rows, columns] - np.array([y, x])[:, None, None]) / radius
    edge_distance = 1 + 0.09 * edge_noise[rows, columns] - np.hypot(offset_x, offset_y)
    return _Disc((rows, columns), offset_x, offset_y, (0.5 + edge_distance * radius / 2).clip(0, 1))
