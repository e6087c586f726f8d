"""Decoding rectangles of a raster into pixel arrays with nodata masks."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise, product
from threading import Lock
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.windows import Window
from scipy import ndimage

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array
from deepscan.raster.collars import CollarScan, could_contain_collar, scan_collars
from deepscan.raster.compositing import has_replaceable_pixels, paste_tile, resolve_tile_nodata
from deepscan.raster.footprint import StoredFootprint
from deepscan.raster.gdal import run_gdal
from deepscan.raster.nodata import MaskedPixels, NodataConfig, PixelRect
from deepscan.raster.profile import RasterProfile
from deepscan.raster.provenance import Provenance

#: The minimum side of a chunk: in raster pixels for local and remote files, and in output pixels.
_MIN_LOCAL_CHUNK_SIDE, _MIN_REMOTE_CHUNK_SIDE, _MIN_OUTPUT_CHUNK_SIDE = 512, 256, 128
_MAX_IDLE_DATASETS = 48
#: Matches the GDAL drivers and compression methods that are usually lossy.
_LOSSY_FORMAT_PATTERN = re.compile("JPEG|JP2|JXL|WEBP|ECW|MRSID", re.IGNORECASE)
#: A file whose blocks have fewer rows than this is striped.
_MIN_TILE_HEIGHT = 64
_MAX_STRIPED_CHUNK_BYTES = 8 * 2**20
#: Limits the chunk width of a striped file, for a row of windows of the nominal height. The strips
#: of a wider file are decoded once for each column of chunks.
_MAX_STRIPED_ROW_BYTES, _NOMINAL_WINDOW_HEIGHT = 128 * 2**20, 1024


#: The locks are not attributes of the configurations, which must pickle.
_collar_scan_locks: WeakKeyDictionary[DecodeConfig, Lock] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class DecodeConfig:
    """The parameters that determine the decoded pixels and nodata mask of a raster.

    Attributes:
        profile: The raster.
        bands: The 1-based indices of the bands to decode, in output order. For a palette image,
            1 to 3 are the red, green and blue of its color table.
        nodata: The rules that mark pixels as nodata.
        footprint: The imaged pixels that a result stores. They replace the search for collars.
        tile_transforms: The gain and bias that match a tile's exposure to the first tile's.
        reference_encoding: The `encoding` of the surface, if `profile` is one of its tiles.
    """

    profile: RasterProfile
    bands: tuple[int, ...]
    nodata: NodataConfig = field(default_factory=NodataConfig)
    footprint: StoredFootprint | None = field(default=None, kw_only=True)
    tile_transforms: Mapping[RasterProfile, tuple[float, float]] = field(default_factory=dict)
    reference_encoding: tuple[float, float] | None = None

    @property
    def encoding(self) -> tuple[float, float]:
        """The positive scale and the offset of decoded values: those of the first band and tile."""
        scale, offset = self.reference_encoding or self.profile.get_encoding(self.bands[0])
        return abs(scale), offset

    @cached_property
    def conversions(self) -> dict[RasterProfile, Array]:
        """The (2, bands) gains and biases of each member whose values are not in `encoding`."""
        reference_scale, reference_offset = self.encoding
        conversions = {}
        for member in self.profile.members:
            scales, offsets = np.transpose([member.get_encoding(band) for band in self.bands])
            gain, bias = self.tile_transforms.get(member, (1, 0))
            gains = gain * scales / reference_scale
            biases = gain * (offsets - reference_offset) / reference_scale + bias
            if (gains != 1).any() or biases.any():
                conversions[member] = np.array([gains, biases], np.float32)
        return conversions

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The dtype of decoded pixels."""
        return np.dtype(np.float32) if self.conversions else self.stored_dtype

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        """The dtype of `bands` if that is uint8, uint16 or int16, or else float32."""
        if self.profile.palette is not None:
            return np.dtype(np.uint8)
        dtype = np.dtype(self.profile.dtype)
        if self.profile.band_dtypes:
            dtype = np.result_type(*(self.profile.band_dtypes[band - 1] for band in self.bands))
        return dtype if dtype in (np.uint8, np.uint16, np.int16) else np.dtype(np.float32)

    @property
    def bytes_per_pixel(self) -> int:
        """The size of one decoded pixel, over all of `bands`."""
        return len(self.bands) * self.dtype.itemsize

    @property
    def collar_scan(self) -> CollarScan:
        """The collars of the raster. The first access, on any thread, samples the whole raster."""
        with _collar_scan_locks.setdefault(self, Lock()):
            return self._collar_scan

    @property
    def collar_provenance(self) -> Provenance | None:
        """The stored warning, or the result of a finished `collar_scan`. It never starts a scan."""
        if self.footprint and self.footprint.warning:
            return Provenance("inferred", self.footprint.warning, is_uncertain=True)
        return self._collar_scan.provenance if "_collar_scan" in vars(self) else None

    @property
    def pixel_area_m2(self) -> float | None:
        """The area of a pixel, for messages. A subclass that knows the resolution overrides it."""
        return None

    @cached_property
    def _collar_scan(self) -> CollarScan:
        if self.footprint or not self.nodata.detect_untagged:
            return CollarScan([], None)
        with RasterDecoder(self, mask_collars=False) as decoder:
            return scan_collars(
                self.profile,
                decoder.sample_grid,
                decoder.chunk_size[0],
                is_lossy_format=decoder.is_lossy_format(),
                pixel_area_m2=self.pixel_area_m2,
            )


class RasterDecoder:
    """A thread-safe decoder of one raster, which caches open datasets but no pixels.

    Args:
        config: The raster, its bands and its nodata rules.
        downsample_factor: Each output pixel is the mean of a square of this side, read from
            overviews if there are any. The edges of every rectangle must be multiples of it.
        mask_collars: Mark collars as nodata, if `config.nodata.detect_untagged` is true.

    Attributes:
        tile_errors: The error message of each tile of a joined surface that could not be read, by
            source name. Such a tile is decoded as nodata.
    """

    def __init__(
        self, config: DecodeConfig, downsample_factor: int = 1, *, mask_collars: bool = True
    ) -> None:
        self.config = config
        self.downsample_factor = downsample_factor
        self.tile_errors: dict[str, str] = {}
        self._should_mask_collars = mask_collars and config.nodata.detect_untagged
        #: The open datasets that no thread is reading, the least recently used first.
        self._idle_datasets: list[tuple[RasterProfile, rasterio.DatasetReader]] = []
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle datasets. The decoder remains usable, and reopens them on demand."""
        while self._idle_datasets:
            _, dataset = self._idle_datasets.pop()
            dataset.close()

    @cached_property
    def chunk_size(self) -> tuple[int, int]:
        """The most efficient width and height to decode, in raster pixels: whole file blocks."""
        profile, factor = self.config.profile, self.downsample_factor
        block_width, block_height = profile.block_size
        min_side = _MIN_REMOTE_CHUNK_SIDE if profile.source.is_remote else _MIN_LOCAL_CHUNK_SIDE
        min_side = max(min_side, _MIN_OUTPUT_CHUNK_SIDE * factor)
        width, height = _round_up(min_side, block_width), _round_up(min_side, block_height)
        if profile.source.is_remote:
            # GDAL requests exact byte ranges for two rows of blocks. For one row it uses a
            # read-ahead that keeps growing.
            height = max(height, 2 * block_height)
        if block_height < _MIN_TILE_HEIGHT:
            bytes_per_pixel = self.config.bytes_per_pixel
            column_bytes = _NOMINAL_WINDOW_HEIGHT * bytes_per_pixel
            width = min(width, _MAX_STRIPED_ROW_BYTES * factor // column_bytes)
            height = min(min_side, _MAX_STRIPED_CHUNK_BYTES // (width * bytes_per_pixel))
            height = max(height // block_height, 1) * block_height
        return _round_up(width, factor), _round_up(height, factor)

    def decode(self, rect: PixelRect) -> MaskedPixels:
        """Decode `rect`, which must lie inside the raster.

        Raises:
            RasterError: The file cannot be read. For a joined surface, see `tile_errors` instead.
        """
        profile, factor = self.config.profile, self.downsample_factor
        if profile.tiles:
            decoded = self._decode_tiles(rect)
        else:
            xmin, ymin, xmax, ymax = rect
            out_shape = (ymax - ymin) // factor, (xmax - xmin) // factor
            decoded = self._decode_image(profile, rect, out_shape)
        footprint = self.config.footprint
        if self._should_mask_collars and footprint and footprint.has_collar:
            is_outside = footprint.compute_nodata_mask(profile, rect, decoded.pixels.shape[1:])
            if decoded.nodata_mask is not None:
                is_outside |= decoded.nodata_mask
            return MaskedPixels.from_masks(decoded.pixels, [is_outside])
        # The test of the chunk avoids the cost of `collar_scan` for most rasters.
        if not (self._should_mask_collars and could_contain_collar(decoded)):
            return decoded

        masks = []
        for collar in self.config.collar_scan.collars:
            mask = collar.compute_mask(decoded, rect, profile)
            if mask is not None:
                # Downsampling blends the collar into the adjacent pixels, so mask those too.
                masks.append(ndimage.maximum_filter(mask, 3) if factor > 1 else mask)
        if decoded.nodata_mask is not None:
            masks.append(decoded.nodata_mask)
        return MaskedPixels.from_masks(decoded.pixels, masks)

    def is_lossy_format(self) -> bool:
        """Return whether the raster's first file states a lossy format or compression."""
        image = self.config.profile.members[0]
        if image.source.array is not None:
            return False

        def read_compression() -> str:
            with self._acquire_dataset(image) as dataset:
                return str(dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION"))

        try:
            compression = run_gdal(image.source, read_compression)
        except RasterError:  # Decoding reports it, for the right tile.
            return False
        return bool(_LOSSY_FORMAT_PATTERN.search(f"{image.driver} {compression}"))

    def sample_grid(self, xs: Array, ys: Array) -> MaskedPixels:
        """Decode the pixels at the intersections of ascending columns `xs` and rows `ys`.

        It requires a `downsample_factor` of 1. The result has a size of (len(ys), len(xs)).
        """
        pixels = np.empty((len(self.config.bands), len(ys), len(xs)), self.config.dtype)
        nodata_mask = np.zeros(pixels.shape[1:], bool)
        chunk_width, chunk_height = self.chunk_size
        row_slices = _split_by_chunk(ys, chunk_height)
        column_slices = _split_by_chunk(xs, chunk_width)
        for rows, columns in product(row_slices, column_slices):
            x, y = xs[columns], ys[rows]
            chunk = self.decode((int(x[0]), int(y[0]), int(x[-1]) + 1, int(y[-1]) + 1))
            pixels[:, rows, columns] = chunk.pixels[:, y - y[0]][..., x - x[0]]
            if chunk.nodata_mask is not None:
                nodata_mask[rows, columns] = chunk.nodata_mask[y - y[0]][:, x - x[0]]
        return MaskedPixels(pixels, nodata_mask if nodata_mask.any() else None)

    def merge_chunks(
        self, rect: PixelRect, chunks: list[tuple[PixelRect, MaskedPixels]]
    ) -> MaskedPixels:
        """Copy the part of each decoded chunk that overlaps `rect` into one array.

        Args:
            rect: The rectangle to return.
            chunks: The bounds and the pixels of each chunk.
        """
        x0, y0, x1, y1 = (edge // self.downsample_factor for edge in rect)
        pixels = np.zeros((len(self.config.bands), y1 - y0, x1 - x0), self.config.dtype)
        needs_mask = any(chunk.nodata_mask is not None for _, chunk in chunks)
        nodata_mask = np.ones(pixels.shape[1:], bool) if needs_mask else None
        for chunk_rect, chunk in chunks:
            left, top, right, bottom = (edge // self.downsample_factor for edge in chunk_rect)
            target = np.s_[..., max(top - y0, 0) : bottom - y0, max(left - x0, 0) : right - x0]
            source = np.s_[..., max(y0 - top, 0) : y1 - top, max(x0 - left, 0) : x1 - left]
            pixels[target] = chunk.pixels[source]
            if nodata_mask is not None:
                chunk_mask = chunk.nodata_mask
                nodata_mask[target] = False if chunk_mask is None else chunk_mask[source]
        if nodata_mask is None or not nodata_mask.any():
            return MaskedPixels(pixels, None)
        return MaskedPixels(pixels, nodata_mask)

    def _decode_tiles(self, rect: PixelRect) -> MaskedPixels:
        """Decode `rect` of a joined surface. Each pixel is from the first tile that images it."""
        profile, factor = self.config.profile, self.downsample_factor
        minima, maxima = np.tile(rect[:2], 2), np.tile(rect[2:], 2)
        shape = (rect[3] - rect[1]) // factor, (rect[2] - rect[0]) // factor
        pixels = np.zeros((len(self.config.bands), *shape), self.config.dtype)
        nodata_mask = np.ones(shape, bool)
        for tile_index in profile.find_tile_indices(rect):
            tile, tile_bounds = profile.tiles[tile_index], profile.member_bounds[tile_index]
            # Rounding assigns an output pixel that spans two tiles to the one with more of it.
            surface_rect = (np.clip(tile_bounds, minima, maxima) + factor // 2) // factor * factor
            x0, y0, x1, y1 = ((surface_rect - minima) // factor).tolist()
            target = pixels[:, y0:y1, x0:x1], nodata_mask[y0:y1, x0:x1]
            if not has_replaceable_pixels(*target):
                continue
            tile_rect = surface_rect - np.tile(tile_bounds[:2], 2)
            tile_rect = np.clip(tile_rect, 0, (tile.width, tile.height, tile.width, tile.height))
            try:
                paste_tile(
                    *target, self._decode_image(tile, tile_rect.tolist(), (y1 - y0, x1 - x0))
                )
            except RasterError as error:
                self.tile_errors[tile.source.name] = str(error)
        return MaskedPixels(pixels, nodata_mask if nodata_mask.any() else None)

    def _decode_image(
        self, image: RasterProfile, rect: PixelRect, out_shape: tuple[int, int]
    ) -> MaskedPixels:
        """Decode `rect` of one file or array, and apply every nodata rule except collars."""
        bands = list(self.config.bands)
        nodata = resolve_tile_nodata(self.config.nodata, self.config.profile, image)
        if image.palette is not None:
            indices, masks = self._read_bands(image, rect, out_shape, [1])
            rgba = np.moveaxis(image.palette.take(indices[0], axis=0, mode="clip"), 2, 0)
            pixels = rgba[[band - 1 for band in bands]]
            return MaskedPixels.from_masks(pixels, [*masks, rgba[3] == 0])

        if nodata.alpha_band:
            pixels, masks = self._read_bands(image, rect, out_shape, [*bands, nodata.alpha_band])
            masks.append(pixels[-1] == 0)
            pixels = pixels[:-1]
        else:
            pixels, masks = self._read_bands(image, rect, out_shape, bands)
        pixels, nodata_mask = MaskedPixels.from_masks(pixels, masks + nodata.compute_masks(pixels))
        if pixels.dtype.kind == "f":
            pixels = np.nan_to_num(pixels, copy=False, posinf=0, neginf=0)
        if image in self.config.conversions:
            gains, biases = self.config.conversions[image][..., None, None]
            # Nodata and a collar of zeros remain 0.
            pixels = np.where(pixels.any(axis=0), pixels * gains + biases, 0)
        return MaskedPixels(pixels.astype(self.config.dtype, copy=False), nodata_mask)

    def _read_bands(
        self, image: RasterProfile, rect: PixelRect, out_shape: tuple[int, int], bands: list[int]
    ) -> tuple[Array, list[Array]]:
        """Return the stored values of `bands`, and a list with the image's mask if it has one."""
        x0, y0, x1, y1 = rect
        if image.source.array is not None:
            array = image.source.array[[band - 1 for band in bands], y0:y1, x0:x1]
            if not image.has_mask_band:
                return np.ma.getdata(array), []
            return np.ma.getdata(array), [np.asarray(np.ma.getmaskarray(array).all(axis=0))]

        def read_window() -> tuple[Array, list[Array]]:
            window = Window(x0, y0, x1 - x0, y1 - y0)
            with self._acquire_dataset(image) as dataset:
                read = partial(
                    dataset.read, window=window, out_shape=out_shape, resampling=Resampling.average
                )
                # rasterio reads several bands at once only if they have one dtype.
                pixels = np.stack(list(map(read, bands))) if image.band_dtypes else read(bands)
                if not image.has_mask_band:
                    return pixels, []
                return pixels, [dataset.read_masks(1, window=window, out_shape=out_shape) == 0]

        options = {}
        if image.driver == "GTiff" and self.downsample_factor == 1 and not image.has_mask_band:
            # GDAL probes about 40 sidecar names, of which only masks and overviews affect pixels.
            options["GDAL_DISABLE_READDIR_ON_OPEN"] = "EMPTY_DIR"
        return run_gdal(image.source, read_window, **options)

    @contextmanager
    def _acquire_dataset(self, image: RasterProfile) -> Iterator[rasterio.DatasetReader]:
        """Yield a dataset for this thread alone. It is then cached, or closed after an error."""
        with self._lock:
            matching_indices = [
                index for index, (profile, _) in enumerate(self._idle_datasets) if profile is image
            ]
            dataset = self._idle_datasets.pop(matching_indices[-1])[1] if matching_indices else None
        if dataset is None:
            # Skip the CRS lookup, which takes as long as decoding a small GeoTIFF.
            options = {"GEOREF_SOURCES": "PAM"} if image.driver == "GTiff" else {}
            dataset = rasterio.open(image.source.path, sharing=False, **options)
        try:
            yield dataset
        except BaseException:
            dataset.close()
            raise
        with self._lock:
            self._idle_datasets.append((image, dataset))
            if len(self._idle_datasets) > _MAX_IDLE_DATASETS:
                _, oldest_dataset = self._idle_datasets.pop(0)
                oldest_dataset.close()


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _split_by_chunk(coordinates: Array, chunk_side: int) -> list[slice]:
    """Split ascending `coordinates` into one slice for each chunk that contains any."""
    boundaries = np.flatnonzero(np.diff(coordinates // chunk_side)) + 1
    return [slice(*pair) for pair in pairwise([0, *boundaries.tolist(), len(coordinates)])]
