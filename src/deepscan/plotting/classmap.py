"""The content of a figure that shows a class map as a translucent overlay on its imagery."""

import math
from functools import partial
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from deepscan.errors import InputError
from deepscan.geo.geometry import Array
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import get_sidecar_path, read_sidecar
from deepscan.plotting.panels import PALETTE, FigureSpec, LegendEntry, Panel, format_short_names
from deepscan.raster.coordinates import compute_footprint
from deepscan.raster.gdal import gdal_session, run_gdal
from deepscan.raster.nodata import PixelRect
from deepscan.raster.profile import RasterProfile
from deepscan.results.locate import locate_rasters
from deepscan.results.metadata import ResultMetadata
from deepscan.results.reader import Predictions

_OVERLAY_OPACITY = 0.45
#: The maximum side, in pixels, of the downsampled read from which class frequencies are computed.
_MAX_SAMPLE_SIZE = 1500
_MAX_LEGEND_ENTRIES = 24


def build_class_map_spec(path: Path, resolver: ImageResolver) -> FigureSpec:
    """Build a figure of the class map at `path` over its imagery.

    The imagery is the rasters that the caller passed, or else those that the map's sidecar lists.
    If none is found, the map is drawn alone.

    Raises:
        InputError: `path` is not a raster with one integer band.
    """
    class_map = ImageResolver(path).get_profile(str(path))
    if class_map.band_count != 1 or np.dtype(class_map.dtype).kind == "f":
        raise InputError(
            f"{path} is not a class map, which has one band of integers. "
            "Pass the result as the first argument, and the imagery as image."
        )
    metadata = ResultMetadata.from_sidecar(path, read_sidecar(get_sidecar_path(path)))
    empty_frame = gpd.GeoDataFrame({"image_path": []}, geometry=[])
    _, paths, resolver = locate_rasters(Predictions(empty_frame, metadata, path), resolver)
    names = list(resolver.explicit_sources or paths.values())
    images = resolver.join_tiles(
        [resolver.get_profile(name) for name in names if resolver.has_image(name)]
    )
    if len(images) > 1:  # A run over many rasters writes one map per raster.
        images = [image for image in images if _is_source_of(image, class_map)]

    panels = []
    short_names = format_short_names([image.members[0].source.name for image in images])
    for image, name in zip(images, short_names, strict=True):
        title = f"{path.name} over {name or 'the image'}"
        read_overlay = partial(_read_overlay, class_map, image, _OVERLAY_OPACITY)
        panels.append(Panel(image, title, read_overlay=read_overlay))
    if not panels:
        read_overlay = partial(_read_overlay, class_map, class_map, 1)
        panels.append(Panel(class_map, path.name, read_overlay=read_overlay, has_imagery=False))
    return FigureSpec(panels, _build_legend(path, class_map), resolver)


def _build_legend(path: Path, class_map: RasterProfile) -> list[LegendEntry]:
    """List the most frequent classes, each with its percentage of the valid pixels."""
    width, height = class_map.width, class_map.height
    decimation = math.ceil(max(width, height) / _MAX_SAMPLE_SIZE)
    shape = math.ceil(height / decimation), math.ceil(width / decimation)
    read_sample = partial(_read_classes, class_map, class_map, (0, 0, width, height), shape)
    sample = run_gdal(class_map.source, read_sample).compressed()
    classes, counts = np.unique(sample, return_counts=True)
    with gdal_session, rasterio.open(path) as dataset:
        tags = dataset.tags()
    legend = []
    for index in np.sort(np.argsort(-counts)[:_MAX_LEGEND_ENTRIES]):
        name = tags.get(f"CLASS_{classes[index]}", classes[index])
        text = f"{name} ({counts[index] / len(sample):.1%})"
        legend.append(LegendEntry(text, _get_class_colors(classes[index])))
    return legend


def _is_source_of(image: RasterProfile, class_map: RasterProfile) -> bool:
    """Return whether `image` covers over 1% of the map, or without a CRS has its size and stem."""
    if image.crs and class_map.crs:
        map_footprint = compute_footprint(class_map, class_map.crs)
        overlap = compute_footprint(image, class_map.crs) & map_footprint
        return overlap.area > map_footprint.area / 100
    is_same_size = (image.width, image.height) == (class_map.width, class_map.height)
    return is_same_size and Path(image.source.name).stem in class_map.source.name


def _get_class_colors(classes: Array) -> Array:
    return PALETTE[classes.astype(int) % len(PALETTE)]


def _read_overlay(
    class_map: RasterProfile,
    image: RasterProfile,
    opacity: float,
    rect: PixelRect,
    shape: tuple[int, int],
) -> Array:
    """Return the output of `_read_classes` as RGBA, transparent where the map has no data."""
    classes = _read_classes(class_map, image, rect, shape)
    colors = _get_class_colors(classes.filled(0))
    colors[..., 3] = np.where(np.ma.getmaskarray(classes), 0, opacity)
    return colors


def _read_classes(
    class_map: RasterProfile, image: RasterProfile, rect: PixelRect, shape: tuple[int, int]
) -> np.ma.MaskedArray:
    """Read the classes under `rect`, in the pixels of `image`, into a (height, width) `shape`.

    Resampling is nearest-neighbor, because class indices cannot be averaged.
    """
    x0, y0, x1, y1 = rect
    height, width = shape
    is_same_size = (class_map.width, class_map.height) == (image.width, image.height)
    both_have_crs = class_map.crs and image.crs
    with gdal_session, rasterio.open(class_map.source.path) as dataset:
        if is_same_size and (not both_have_crs or class_map.transform == image.transform):
            window = Window(x0, y0, x1 - x0, y1 - y0)
            return dataset.read(1, window=window, out_shape=shape, masked=True)
        if not both_have_crs:
            raise InputError(
                f"{class_map.source} and {image.source} differ in size, and one has no CRS."
            )
        output_to_image = [[(x1 - x0) / width, 0, x0], [0, (y1 - y0) / height, y0], [0, 0, 1]]
        output_to_map = np.reshape(tuple(image.transform), (3, 3)) @ output_to_image
        with WarpedVRT(
            dataset,
            crs=image.crs,
            transform=Affine(*output_to_map[:2].ravel()),
            height=height,
            width=width,
            resampling=Resampling.nearest,
            add_alpha=True,
        ) as warped:
            classes, alpha = warped.read()
        return np.ma.masked_array(classes, alpha == 0)
