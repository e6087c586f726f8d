"""Streaming writer of class maps and class probabilities as Cloud Optimized GeoTIFFs (COGs)."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from affine import Affine
from rasterio.features import geometry_mask
from rasterio.io import DatasetWriter
from rasterio.windows import Window

from deepscan.errors import OutputError
from deepscan.geo.detections import NODATA_CLASS
from deepscan.geo.geometry import Array
from deepscan.raster.gdal import GDAL_ERRORS, gdal_session
from deepscan.raster.profile import RasterProfile
from deepscan.raster.sources import CLASSES_SUFFIX, PROBABILITIES_SUFFIX

_BLOCK_SIZE = 256
_COG_OPTIONS = {"bigtiff": "IF_SAFER", "compress": "DEFLATE", "level": 1, "num_threads": "ALL_CPUS"}
# In both tuples, the first item applies to the class map and the second to the probabilities.
_OVERVIEW_RESAMPLING = ("NEAREST", "AVERAGE")
_NODATA_VALUES = (NODATA_CLASS, np.nan)


def build_class_map_paths(
    output: Path, profiles: Sequence[RasterProfile], is_single_output: bool, probabilities: bool
) -> list[list[Path]]:
    """Return the output paths of each raster: its class map, then any probabilities file.

    Args:
        output: The output path that the user requested.
        profiles: The predicted rasters.
        is_single_output: Whether the class map is written to `output` itself. Otherwise each file
            name includes its raster's stem, and also its index if stems are not unique.
        probabilities: Whether probabilities are written too.
    """
    stems = [Path(profile.members[0].source.name).stem for profile in profiles]
    if len(set(stems)) < len(stems):
        stems = [f"{index}-{stem}" for index, stem in enumerate(stems)]
    paths = []
    for stem in stems:
        prefix = output.with_suffix("" if is_single_output else f".{stem}")
        raster_paths = [output if is_single_output else Path(f"{prefix}{CLASSES_SUFFIX}")]
        if probabilities:
            raster_paths.append(Path(f"{prefix}{PROBABILITIES_SUFFIX}"))
        paths.append(raster_paths)
    return paths


def write_class_map(
    paths: Sequence[Path],
    profile: RasterProfile,
    strips: Iterable[tuple[Array, Array]],
    class_names: dict[int, str],
    aoi: shapely.Geometry | None,
) -> None:
    """Write a class map, and optionally its probabilities, and verify them by reading them back.

    Args:
        paths: The path of the class map, then optionally that of the probabilities.
        profile: The raster whose size and georeference the outputs take.
        strips: Full-width strips from top to bottom, each as class indices of shape (H, W) and
            probabilities of shape (C, H, W).
        class_names: The name of each class index.
        aoi: A geometry in the raster's pixel coordinates. Pixels outside it become nodata.

    Raises:
        OutputError: A file could not be written, or its checksum differs when it is read back.
    """
    # GDAL writes a COG without holding it in memory only when it copies a finished file.
    temporary_paths = [path.with_suffix(".plain.tiff") for path in paths]
    try:
        with gdal_session:
            expected_checksums = _write_geotiffs(temporary_paths, profile, strips, class_names, aoi)
            for source, path, resampling in zip(
                temporary_paths, paths, _OVERVIEW_RESAMPLING, strict=False
            ):
                rasterio.shutil.copy(
                    source, path, driver="COG", resampling=resampling, **_COG_OPTIONS
                )
                source.unlink()
            # GDAL ignores some failed writes, and reads a missing block as nodata.
            if [_compute_checksum(path) for path in paths] != expected_checksums:
                raise OutputError(f"{paths[0].name} did not read back whole. Is the disk full?")
    except GDAL_ERRORS as error:
        raise OutputError(f"Cannot write {paths[0].name}: {error.__cause__ or error}") from error


def _write_geotiffs(
    paths: Sequence[Path],
    profile: RasterProfile,
    strips: Iterable[tuple[Array, Array]],
    class_names: dict[int, str],
    aoi: shapely.Geometry | None,
) -> list[int]:
    """Write `strips` to tiled GeoTIFFs, and return the checksum of each file's pixels."""
    checksums = [0] * len(paths)
    with ExitStack() as stack:
        datasets: list[DatasetWriter] = []
        top = 0
        for layers in _align_strips_to_blocks(strips):
            height, width = layers[0].shape[1:]
            for index, path in enumerate(paths):
                pixels, nodata = layers[index], _NODATA_VALUES[index]
                if top == 0:
                    dataset = _create_geotiff(path, profile, len(pixels), pixels.dtype, nodata)
                    datasets.append(stack.enter_context(dataset))
                if aoi is not None:
                    is_outside = aoi.is_empty or geometry_mask(
                        [aoi], (height, width), Affine.translation(0, top)
                    )
                    np.copyto(pixels, nodata, casting="unsafe", where=is_outside)
                datasets[index].write(pixels, window=Window(0, top, profile.width, height))
                checksums[index] = _update_checksum(checksums[index], pixels)
            top += height
        datasets[0].update_tags(**{f"CLASS_{index}": name for index, name in class_names.items()})
        for dataset in datasets[1:]:
            dataset.descriptions = [
                class_names.get(index, str(index)) for index in range(dataset.count)
            ]
    return checksums


def _create_geotiff(
    path: Path, profile: RasterProfile, band_count: int, dtype: np.dtype, nodata: float
) -> DatasetWriter:
    georeference = {}
    if profile.is_georeferenced:
        georeference = {"transform": profile.transform, "crs": profile.crs}
    return rasterio.open(
        path, "w", "GTiff", profile.width, profile.height, band_count, dtype=dtype,
        tiled=True, blockxsize=_BLOCK_SIZE, blockysize=_BLOCK_SIZE, compress="zstd", zstd_level=1,
        bigtiff="IF_SAFER", nodata=nodata, **georeference,
    )  # fmt: skip


def _align_strips_to_blocks(strips: Iterable[tuple[Array, Array]]) -> Iterator[list[Array]]:
    """Regroup strips into multiples of the block height, so that no block is written twice.

    Yields:
        The class indices, of shape (1, H, W), and the probabilities, of shape (C, H, W).
    """
    buffers: list[Array] = []
    for classes, probabilities in strips:
        layers = [classes[None], probabilities]
        if buffers:
            layers = [np.concatenate(pair, axis=1) for pair in zip(buffers, layers, strict=True)]
        buffers = layers
        aligned_height = buffers[0].shape[1] // _BLOCK_SIZE * _BLOCK_SIZE
        if aligned_height:
            yield [layer[:, :aligned_height] for layer in buffers]
            buffers = [layer[:, aligned_height:].copy() for layer in buffers]
    if buffers[0].shape[1]:
        yield buffers


def _update_checksum(checksum: int, pixels: Array) -> int:
    """Add a (C, H, W) strip to a CRC-32 row by row, so that the strip height has no effect."""
    return zlib.crc32(np.ascontiguousarray(pixels.transpose(1, 0, 2)).data, checksum)


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with rasterio.open(path) as dataset:
        block_height = dataset.block_shapes[0][0]
        for top in range(0, dataset.height, block_height):
            pixels = dataset.read(window=Window(0, top, dataset.width, block_height))
            checksum = _update_checksum(checksum, pixels)
    return checksum
