"""`RasterProfile`: the metadata of a raster, read and validated before its pixels are decoded."""

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import rasterio
import shapely
from affine import Affine
from rasterio import DatasetReader
from rasterio.windows import Window

from deepscan.errors import RasterError
from deepscan.geo.crs import is_local_crs
from deepscan.geo.geometry import Array
from deepscan.geo.partition import partition_boxes
from deepscan.raster.bands import has_mask_band, identify_band_colors, read_band_encodings
from deepscan.raster.camera import CameraInfo, read_camera_info
from deepscan.raster.gdal import run_gdal
from deepscan.raster.georeference import (
    NOT_GEOREFERENCED,
    read_georeference,
)
from deepscan.raster.photo_position import PhotoPosition, read_photo_position
from deepscan.raster.provenance import Provenance
from deepscan.raster.sources import RasterSource

#: The maximum width or height of a raster, in pixels.
MAX_SIDE = 5_000_000
MAX_BANDS = 1024
MAX_BLOCK_BYTES = 2**31

#: rasterio holds the GIL during some metadata requests, which delays signal handlers.
_SHORT_TIMEOUT_OPTIONS = {"GDAL_HTTP_LOW_SPEED_TIME": "6", "GDAL_HTTP_CONNECTTIMEOUT": "6"}
_LOSSLESS_COMPRESSIONS = ("NONE", "LZW", "DEFLATE", "ZSTD", "LZMA", "PACKBITS")
_SEQUENTIAL_DRIVERS = ("PNG", "JPEG", "GIF", "WEBP")
#: Python represents the undecodable bytes of a file name as surrogates.
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class RasterProfile:
    """The size, georeference and storage layout of one image, or of a surface of joined tiles.

    Instances are compared and hashed by identity.
    """

    source: RasterSource
    width: int
    height: int
    band_count: int
    dtype: str
    #: The color of each band, such as "red", "infrared", "alpha" or "undefined".
    band_colors: tuple[str, ...]
    #: From raster pixels to map coordinates. The identity if the raster is not georeferenced.
    transform: Affine = field(default_factory=Affine.identity)
    #: The CRS of the map coordinates, as WKT.
    crs: str | None = None
    crs_provenance: Provenance = NOT_GEOREFERENCED
    #: Set only for a photo that is not georeferenced.
    camera: CameraInfo | None = None
    #: Set only for a photo that is not georeferenced, and has GPS tags.
    photo_position: PhotoPosition | None = None
    #: The nodata value in the file's metadata.
    nodata: float | None = None
    #: The raster has a per-dataset mask, which is separate from its alpha band and nodata value.
    has_mask_band: bool = False
    #: The dtype of each band, if they differ. `dtype` is that of the first.
    band_dtypes: tuple[str, ...] = ()
    #: The scale and offset that convert each band to physical units, if any band has them.
    band_encodings: tuple[tuple[float, float], ...] = ()
    #: The `NBITS` tag of a uint8 raster.
    bit_depth: int | None = None
    #: The (entries, 4) uint8 RGBA color table of a palette image.
    palette: Array | None = None
    #: The width and height of the blocks that GDAL decodes.
    block_size: tuple[int, int] = (512, 512)
    #: The format can only be decoded from the top down, like PNG and JPEG.
    is_sequential: bool = False
    #: The format and its compression are known to preserve pixel values exactly.
    is_lossless: bool = False
    #: The name of the GDAL driver.
    driver: str | None = None
    #: Changes with the content: the size and mtime of each local file, or for a remote raster a
    #: block offset and a hash of some pixels.
    version: tuple[object, ...] = ()
    #: The paths of the files that `version` describes.
    local_files: tuple[str, ...] = ()
    #: The GDAL names of further images in the same file, such as the later pages of a TIFF.
    extra_subdatasets: tuple[str, ...] = ()
    #: For a joined surface, its N tiles and their (N, 4) bounds in the pixels of the surface. They
    #: may overlap.
    tiles: tuple[RasterProfile, ...] = ()
    tile_bounds: Array | None = None

    @property
    def is_georeferenced(self) -> bool:
        """Whether the raster has a transform to map coordinates, even if their CRS is unknown."""
        return not self.transform.is_identity

    @property
    def members(self) -> tuple[RasterProfile, ...]:
        """The input images: the tiles of a joined surface, or else only this raster."""
        return self.tiles or (self,)

    @property
    def member_bounds(self) -> Array:
        """The (N, 4) bounds of `members`, in the pixels of this raster."""
        if self.tile_bounds is None:
            return np.array([[0, 0, self.width, self.height]])
        return self.tile_bounds

    @cached_property
    def partition(self) -> tuple[Array, Array]:
        """(M, 4) disjoint boxes that cover `members`, and the index of the first one over each."""
        return partition_boxes(self.member_bounds)

    @property
    def file_size(self) -> int | None:
        """The size in bytes of the main file, or `None` if the raster is not a local file."""
        if not self.local_files:
            return None
        size, _ = cast(tuple[int, int], self.version[0])
        return size

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the content and the georeference. It is part of checkpoint keys."""
        header = (self.width, self.height, self.transform[:6], self.crs, self.nodata, self.version)
        tile_fingerprints = [tile.fingerprint for tile in self.tiles]
        digest = hashlib.sha256(repr((header, tile_fingerprints)).encode())
        if self.source.array is not None:
            for band in self.source.array:
                digest.update(np.ascontiguousarray(np.ma.filled(band, 0)).data)
        return digest.hexdigest()

    def get_encoding(self, band: int) -> tuple[float, float]:
        """Return the scale and offset that convert the 1-based `band` to physical units."""
        return self.band_encodings[band - 1] if self.band_encodings else (1, 0)

    def has_changed(self) -> bool:
        """Return whether any local file has been modified since this profile was read."""
        return bool(self.local_files) and _read_local_version(self.local_files) != self.version

    def find_member_indices(self, points: Array) -> Array:
        """Return the index of the first member over, or else nearest, each of (N, 2) `points`."""
        if not self.tiles:
            return np.zeros(len(points), int)
        # The offset assigns a point on a shared edge to the tile that starts there.
        _, member_indices = self.partition
        return member_indices[self._partition_tree.nearest(shapely.points(points + 1e-6))]

    def find_tile_indices(self, bounds: Array | Sequence[int]) -> Array:
        """Return the sorted indices of the `tiles` that overlap (4,) or (N, 4) pixel `bounds`."""
        # The inset excludes the tiles that only touch an edge.
        inset_bounds = np.reshape(bounds, (-1, 4)) + np.array([1, 1, -1, -1]) / 4
        return np.unique(self._tile_tree.query(shapely.box(*inset_bounds.T))[1])

    @cached_property
    def _partition_tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self.partition[0].T))

    @cached_property
    def _tile_tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self.member_bounds.T))


def read_profile(source: RasterSource, image_crs: str | None = None) -> RasterProfile:
    """Read and validate the metadata of `source`.

    Args:
        source: The image.
        image_crs: The CRS, as WKT, to assign if the raster is georeferenced but its CRS is missing,
            local or uncertain.

    Raises:
        RasterError: The file is unreadable, is unsupported, or exceeds a size limit.
    """
    if source.array is not None:
        profile = _build_array_profile(source, source.array)
    elif source.file and _SURROGATE_PATTERN.search(str(source.file)):
        raise RasterError(f"The name of {source} is not UTF-8 text. Rename it.")
    else:
        profile = run_gdal(source, lambda: _read_file_profile(source), **_SHORT_TIMEOUT_OPTIONS)
    has_reliable_crs = (
        profile.crs and not is_local_crs(profile.crs) and not profile.crs_provenance.is_uncertain
    )
    if image_crs and profile.is_georeferenced and not has_reliable_crs:
        return replace(profile, crs=image_crs, crs_provenance=Provenance.from_setting("image_crs"))
    return profile


def quote_subdataset(name: str) -> str:
    """Format a GDAL subdataset name so that it can be pasted into a shell or a Python string."""
    unquoted = name.replace('"', "").replace(os.sep, "/")
    if re.fullmatch(r"[\w:/.+-]+", unquoted):
        return unquoted
    return f'"{unquoted}"' if os.name == "nt" else shlex.quote(name)


def _build_array_profile(source: RasterSource, array: Array) -> RasterProfile:
    band_count, height, width = array.shape
    band_colors = ["undefined"] * band_count
    if band_count == 4:
        band_colors[3] = "alpha"
    profile = RasterProfile(source, width, height, band_count, array.dtype.name, tuple(band_colors))
    profile = replace(profile, has_mask_band=np.ma.is_masked(array))
    if source.dataset_metadata is None:
        return profile
    transform, crs, nodata, dataset_colors, band_encodings = source.dataset_metadata
    return replace(
        profile,
        transform=transform,
        crs=crs,
        crs_provenance=Provenance("tag", "stated by the dataset") if crs else NOT_GEOREFERENCED,
        nodata=nodata,
        band_colors=dataset_colors,
        band_encodings=band_encodings,
    )


def _read_file_profile(source: RasterSource) -> RasterProfile:
    with rasterio.open(source.path) as dataset:
        subdatasets = [
            name for key, name in dataset.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")
        ]
        if not dataset.count and len(subdatasets) == 1 and subdatasets[0] != source.path:
            return _read_file_profile(replace(source, path=subdatasets[0]))
        if dataset.driver == "MBTiles":
            # Its `bounds` metadata may cover the world, however few tiles it stores.
            with rasterio.open(tiles_path := f"vrt://{source.path}?oo=USE_BOUNDS=NO") as tiles:
                has_loose_bounds = tiles.width < dataset.width or tiles.height < dataset.height
            if has_loose_bounds:
                return _read_file_profile(replace(source, path=tiles_path))
        _validate_dataset(source, dataset, subdatasets)

        georeference = read_georeference(source, dataset)
        band_colors = identify_band_colors(dataset)
        nbits = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS")
        block_size, is_sequential = _read_block_layout(dataset)
        if source.is_remote:
            local_files, version = [], _read_remote_version(dataset)
        else:
            local_files = _list_local_files(source, dataset)
            version = _read_local_version(local_files)
        return RasterProfile(
            source=source,
            width=dataset.width,
            height=dataset.height,
            band_count=dataset.count,
            dtype=dataset.dtypes[0],
            band_colors=band_colors,
            transform=georeference.transform,
            crs=georeference.crs,
            crs_provenance=georeference.provenance,
            camera=read_camera_info(dataset) if georeference.transform.is_identity else None,
            photo_position=(
                read_photo_position(dataset) if georeference.transform.is_identity else None
            ),
            nodata=dataset.nodata,
            has_mask_band=has_mask_band(dataset),
            band_dtypes=dataset.dtypes if len(set(dataset.dtypes)) > 1 else (),
            band_encodings=read_band_encodings(dataset),
            bit_depth=int(nbits) if nbits and dataset.dtypes[0] == "uint8" else None,
            palette=_read_palette(dataset) if band_colors[0] == "palette" else None,
            block_size=block_size,
            is_sequential=is_sequential,
            is_lossless=_is_lossless(dataset),
            driver=dataset.driver,
            version=version,
            local_files=tuple(local_files),
            extra_subdatasets=tuple(subdatasets[1:]) if dataset.driver in ("GTiff", "NITF") else (),
        )


def _validate_dataset(source: RasterSource, dataset: DatasetReader, subdatasets: list[str]) -> None:
    """Raise `RasterError` if `dataset` is unsupported, truncated, or over a size limit."""
    if not dataset.count:
        message = f"{source} has no bands."
        if subdatasets:
            choices = " or ".join(map(quote_subdataset, subdatasets[:6]))
            message += f" Pass one of its {len(subdatasets)} subdatasets: {choices}"
        raise RasterError(message)
    if max(dataset.shape) > MAX_SIDE or dataset.count > MAX_BANDS:
        raise RasterError(
            f"{source} claims {dataset.width:,} x {dataset.height:,} pixels in {dataset.count} "
            f"bands. The limits are {MAX_SIDE:,} pixels a side and {MAX_BANDS:,} bands."
        )
    if dataset.dtypes[0].startswith("complex"):
        raise RasterError(f"{source} holds complex numbers. Convert it to amplitudes first.")
    block_height, block_width = dataset.block_shapes[0]
    bytes_per_pixel = dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    if block_height * block_width * bytes_per_pixel > MAX_BLOCK_BYTES:
        raise RasterError(
            f"{source} is stored in blocks of {block_width:,} x {block_height:,} pixels, over the "
            "limit of 2 GB each. Rewrite it: "
            f"gdal_translate -of COG {shlex.quote(source.name)} new.tif"
        )
    if _is_truncated_raw_file(dataset, bytes_per_pixel):
        raise RasterError(f"{source} is shorter than its .hdr says. Copy it again.")
    if dataset.transform.is_degenerate and dataset.crs:
        raise RasterError(f"{source} has a pixel size of zero. Repair its georeferencing.")


def _is_truncated_raw_file(dataset: DatasetReader, bytes_per_pixel: int) -> bool:
    """Detect a truncated ENVI or EHdr file, whose missing part GDAL would read as zeros."""
    path = Path(dataset.name)
    if dataset.driver not in ("ENVI", "EHdr") or not path.is_file():
        return False
    tags = dataset.tags(ns="ENVI")
    if tags.get("file_compression", "0") != "0" or "NBITS" in dataset.tags(1, "IMAGE_STRUCTURE"):
        return False
    data_size = dataset.width * dataset.height * bytes_per_pixel
    return path.stat().st_size < data_size + int(tags.get("header_offset", 0))


def _is_lossless(dataset: DatasetReader) -> bool:
    compression = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "NONE")
    return dataset.driver in ("GTiff", "PNG") and compression in _LOSSLESS_COMPRESSIONS


def _read_palette(dataset: DatasetReader) -> Array:
    entries = dataset.colormap(1)
    palette = np.zeros((max(entries) + 1, 4), np.uint8)
    palette[list(entries)] = list(entries.values())
    return palette


def _read_block_layout(dataset: DatasetReader) -> tuple[tuple[int, int], bool]:
    """Return `block_size` and `is_sequential`. A VRT has those of its first source."""
    if dataset.driver == "VRT":
        for path in dataset.files:
            if path != dataset.name and not path.endswith((".ovr", ".xml")):
                with rasterio.open(path) as first_source:
                    return _read_block_layout(first_source)
    block_height, block_width = dataset.block_shapes[0]
    return (block_width, block_height), dataset.driver in _SEQUENTIAL_DRIVERS


def _list_local_files(source: RasterSource, dataset: DatasetReader) -> list[str]:
    """List the files whose modification changes the raster, the main file first."""
    # A GIS rewrites `.aux.xml` whenever it displays a raster. The profile holds what matters in it.
    paths = [
        path
        for path in dataset.files
        if not path.endswith(".aux.xml") and os.path.exists(path)  # noqa: PTH110
    ]
    if not paths and source.file:
        return [str(source.file)]
    return paths


def _read_local_version(paths: Sequence[str]) -> tuple[object, ...]:
    stats = [path.stat() for path in map(Path, paths) if path.exists()]
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in stats)


def _read_remote_version(dataset: DatasetReader) -> tuple[object, ...]:
    """Return the offset of the last TIFF block, and a hash of the top left pixels.

    In a compressed file, almost any change of content moves the last block.
    """
    block_height, block_width = dataset.block_shapes[0]
    last_column, last_row = (dataset.width - 1) // block_width, (dataset.height - 1) // block_height
    corner = Window(0, 0, min(64, dataset.width), min(64, dataset.height))
    corner_hash = hashlib.sha256(dataset.read(1, window=corner).data).hexdigest()
    offset = dataset.get_tag_item(f"BLOCK_OFFSET_{last_column}_{last_row}", "TIFF", bidx=1)
    return offset, corner_hash
