"""Mapping from the image that annotations were drawn on to the pixels that their raster stores.

A labeling tool displays a photo upright, according to its EXIF orientation, and may have been
given a resized copy. Every size in this module is (width, height) in pixels.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import shapely
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from deepscan.annotations.annotation_set import (
    IMAGE_SIZE_COLUMNS,
    NORMALIZED_IMAGE_SIZE,
    AnnotationOrigin,
)
from deepscan.errors import InputError, RasterError, format_image_names
from deepscan.geo.geometry import Array
from deepscan.io.grouped_warnings import format_source_name, warn_grouped
from deepscan.io.image_paths import match_image_paths, normalize_stem
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.settings.base import DrawnOn


class _Orientation(NamedTuple):
    """The transform from an upright photo to its stored pixels. The transpose comes first."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


_IDENTITY = _Orientation()
_EXIF_ORIENTATIONS = {
    1: _IDENTITY,
    2: _Orientation(flip_x=True),
    3: _Orientation(flip_x=True, flip_y=True),
    4: _Orientation(flip_y=True),
    5: _Orientation(transpose=True),
    6: _Orientation(transpose=True, flip_y=True),
    7: _Orientation(transpose=True, flip_x=True, flip_y=True),
    8: _Orientation(transpose=True, flip_x=True),
}
_IMAGE_CLASS_BY_SUFFIX: dict[str, type[Image.Image]] = {
    ".jpg": JpegImagePlugin.JpegImageFile,
    ".jpeg": JpegImagePlugin.JpegImageFile,
    ".png": PngImagePlugin.PngImageFile,
    ".webp": WebPImagePlugin.WebPImageFile,
}


class RasterPixelMapper:
    """Converts pixel or normalized coordinates to the stored pixels of their rasters.

    Args:
        resolver: Provides the rasters.
        drawn_on: `"upright"` applies the EXIF orientation, `"raster"` ignores both it and the
            declared image size, and `"auto"` infers whether the annotations follow it.
        fallback_rasters: Paths that are matched by name to images that `resolver` cannot open.
    """

    def __init__(
        self,
        resolver: ImageResolver,
        drawn_on: DrawnOn = "auto",
        fallback_rasters: Iterable[str] = (),
    ) -> None:
        self._resolver = resolver
        self._drawn_on = drawn_on
        #: The key `""`, for annotations that name no image, holds every fallback raster.
        self._fallbacks_by_stem: dict[str, list[str]] = defaultdict(list)
        for raster in filter(resolver.has_image, fallback_rasters):
            self._fallbacks_by_stem[normalize_stem(raster)].append(raster)
            self._fallbacks_by_stem[""].append(raster)

    def to_raster_pixels(
        self, frame: gpd.GeoDataFrame, source_name: str, origin: AnnotationOrigin
    ) -> gpd.GeoDataFrame:
        """Return `frame` with its geometry in stored pixels.

        A row whose raster cannot be opened is unchanged and keeps its `IMAGE_SIZE_COLUMNS`, so
        that it can be converted later. If its coordinates are normalized, it is dropped.

        Args:
            frame: Annotations with resolved `image_path`, and optionally `IMAGE_SIZE_COLUMNS`.
            source_name: Identifies the source in messages.
            origin: What wrote the coordinates.

        Raises:
            ImageNotFoundError: Every row is normalized and no raster can be opened.
        """
        if origin == "deepscan" and IMAGE_SIZE_COLUMNS[0] not in frame:
            return frame
        geometries = np.array(frame.geometry.to_numpy())
        sizes = frame.reindex(columns=IMAGE_SIZE_COLUMNS).to_numpy(float, na_value=np.nan)
        sizes = np.nan_to_num(sizes)
        is_normalized = (sizes == NORMALIZED_IMAGE_SIZE).all(axis=1)
        # Some programs declare a size of 1 x 1 for an image that they could not open.
        is_normalized &= (shapely.bounds(geometries) <= 2).all(axis=1)
        # The rows whose declared size is still to be applied.
        is_pending = is_normalized.copy() if self._drawn_on == "raster" else sizes.all(axis=1)
        may_be_upright = origin != "deepscan" and self._drawn_on != "raster"

        groups = frame.groupby(["image_path", is_normalized, *sizes.T]).indices
        for (image, is_group_normalized, *size), rows in groups.items():
            if not (is_pending[rows[0]] or may_be_upright):
                continue
            raster = self._find_raster(image)
            if not raster:
                continue
            # A damaged raster is reported by the step that reads its pixels.
            with suppress(RasterError):
                if is_group_normalized:
                    geometries[rows] = self._map_normalized(geometries[rows], raster)
                else:
                    declared_size = np.array(size) if all(size) else None
                    file_name = format_source_name(source_name, image)
                    geometries[rows] = self._map_pixels(
                        geometries[rows], declared_size, raster, file_name, origin
                    )
                is_pending[rows] = False
        frame = frame.assign(geometry=geometries)

        is_unusable = is_pending & is_normalized
        if is_unusable.any():
            _report_missing_images(frame, is_unusable, source_name)
            frame, is_pending = frame[~is_unusable], is_pending[~is_unusable]
        if not is_pending.any():
            return frame.drop(columns=IMAGE_SIZE_COLUMNS, errors="ignore")
        return frame.assign(**{name: frame[name].where(is_pending) for name in IMAGE_SIZE_COLUMNS})

    def _find_raster(self, image: str) -> str | None:
        if self._resolver.has_image(image):
            return image
        candidates = self._fallbacks_by_stem.get(normalize_stem(image), [])
        if not image:
            return candidates[0] if len(candidates) == 1 else None
        # An ambiguous name is reported when predictions and annotations are paired.
        with suppress(InputError):
            return match_image_paths([image], candidates).get(image)
        return None

    def _get_stored_size(self, raster: str) -> Array:
        profile = self._resolver.get_profile(raster)
        return np.array([profile.width, profile.height])

    def _map_normalized(self, geometries: Array, raster: str) -> Array:
        stored_size = self._get_stored_size(raster)
        orientation = _IDENTITY if self._drawn_on == "raster" else _read_orientation(raster)
        return _transform_to_stored(geometries, orientation, np.ones(2), stored_size)

    def _map_pixels(
        self,
        geometries: Array,
        declared_size: Array | None,
        raster: str,
        source_name: str,
        origin: AnnotationOrigin,
    ) -> Array:
        orientation = _read_orientation(raster)
        if declared_size is None and orientation == _IDENTITY:
            return geometries
        bounds = shapely.bounds(geometries)
        if bounds.max() <= 1:  # Normalized coordinates that claim to be pixels are rejected later.
            return geometries
        stored_size = self._get_stored_size(raster)
        max_center = (bounds[:, :2] + bounds[:, 2:]).max(axis=0) / 2
        if declared_size is not None and (max_center > declared_size).any():
            if (declared_size != stored_size).any():
                warn_grouped(
                    source_name,
                    "labels lie outside the stated size of {n} images, so it is ignored.",
                )
            declared_size = None
        if orientation != _IDENTITY and not self._is_drawn_upright(
            orientation, declared_size, stored_size, max_center, source_name, origin
        ):
            orientation = _IDENTITY

        if declared_size is None:
            drawn_size = stored_size
        else:
            drawn_size = declared_size[::-1] if orientation.transpose else declared_size
        if (drawn_size == stored_size).all():
            if orientation == _IDENTITY:
                return geometries
        elif (drawn_size == stored_size[::-1]).all():
            warn_grouped(
                source_name,
                "the stated width and height of {n} images are swapped, and no EXIF orientation "
                "explains it. The labels are read as written: check them with plot.",
            )
            drawn_size = stored_size
        else:
            warn_grouped(
                source_name,
                "the stated size of {n} images differs from their raster's, so the labels are "
                "scaled to fit. If they were not drawn on a resized copy, set drawn_on=raster.",
            )
        return _transform_to_stored(geometries, orientation, drawn_size, stored_size)

    def _is_drawn_upright(
        self,
        orientation: _Orientation,
        declared_size: Array | None,
        stored_size: Array,
        max_center: Array,
        source_name: str,
        origin: AnnotationOrigin,
    ) -> bool:
        """Infer whether annotations follow `orientation`, and warn if there is no evidence.

        `max_center` is the largest x and the largest y among the centers of the annotations.
        """
        if self._drawn_on == "upright":
            return True
        if orientation.transpose and declared_size is not None:
            # Positive if both sizes are landscape or both portrait, and 0 if either is square.
            aspect_agreement = np.diff(declared_size)[0] * np.diff(stored_size)[0]
            if aspect_agreement:
                return aspect_agreement < 0
        elif orientation.transpose:
            fits_stored = (max_center <= stored_size).all()
            fits_upright = (max_center <= stored_size[::-1]).all()
            if fits_stored != fits_upright:
                return bool(fits_upright)
        is_upright = origin == "tool" or declared_size is not None
        assumption = "upright photo" if is_upright else "stored pixels"
        alternative = "raster" if is_upright else "upright"
        warn_grouped(
            source_name,
            "{n} photos have an EXIF orientation, and the labels do not show whether they follow "
            f"it. They are taken as drawn on the {assumption}. If not, set drawn_on={alternative}.",
        )
        return is_upright


def _report_missing_images(frame: gpd.GeoDataFrame, is_unusable: Array, source_name: str) -> None:
    """Warn about normalized rows whose raster cannot be opened, or raise if that is every row."""
    images = list(frame["image_path"][is_unusable].unique())
    remedy = "The labels are fractions of their images: pass the images' directory as image."
    if is_unusable.all():
        raise ImageNotFoundError(
            f"{source_name}: cannot open the {format_image_names(images)}. {remedy}"
        )
    warn_grouped(
        f"{source_name} ({images[0]})",
        f"left out the labels of {{n}} images that cannot be opened. {remedy}",
        len(images),
    )


def _transform_to_stored(
    geometries: Array, orientation: _Orientation, drawn_size: Array, stored_size: Array
) -> Array:
    """Transpose, rescale and flip `geometries`. `drawn_size` is in the raster's axis order."""

    def transform_coordinates(xy: Array) -> Array:
        if orientation.transpose:
            xy = xy[:, ::-1]
        xy = xy * stored_size / drawn_size
        return np.where((orientation.flip_x, orientation.flip_y), stored_size - xy, xy).round(9)

    return shapely.transform(geometries, transform_coordinates)


def _read_orientation(raster: str) -> _Orientation:
    """Read the EXIF orientation from a local file's header. Any other raster has the identity."""
    path, exif = Path(raster), Image.Exif()
    suffix = path.suffix.lower()
    with suppress(OSError, SyntaxError, ValueError, struct.error), path.open("rb") as file:
        if suffix in _IMAGE_CLASS_BY_SUFFIX:
            # `Image.open` rejects large images, and the PNG class's `getexif` decodes the pixels.
            image = _IMAGE_CLASS_BY_SUFFIX[suffix](file)  # type: ignore[call-arg]
            exif = Image.Image.getexif(image)
        elif suffix in (".tif", ".tiff"):
            exif.load_from_fp(file)
        return _EXIF_ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), _IDENTITY)
    return _IDENTITY
