"""Resolution of a raster's read parameters: bands, stretch, nodata rules and pixel size.

Each parameter comes from a setting, the file's metadata or its pixels, and has a `Provenance`.
Prediction, training, summaries, plots, `inspect` and the sidecar all use the same `ReadConfig`.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array
from deepscan.raster.bands import RGB, UNIDENTIFIED_COLORS
from deepscan.raster.coordinates import compute_pixel_size_m
from deepscan.raster.decoder import DecodeConfig
from deepscan.raster.nodata import MaskedPixels, NodataConfig
from deepscan.raster.profile import RasterProfile
from deepscan.raster.provenance import INSPECT_HINT, Provenance
from deepscan.raster.scaling import ZERO_IS_BLACK, Level, Stretch, estimate_stretch, sample_squares
from deepscan.raster.tile_gains import group_tiles_by_gain, select_tile
from deepscan.settings.base import FillValue, Settings

UNKNOWN_RESOLUTION = Provenance(
    "assumed",
    "the resolution is unknown, and taken to be the model's. Set image_gsd",
    is_uncertain=True,
)

_NO_TAGGED_NODATA = Provenance("tag", "none is tagged")
_ASSUMED_RGB_ORDER = Provenance("assumed", "the first three bands are taken as red, green and blue")
#: The stretch of a group of tiles with one gain is estimated from about this many of them.
_SAMPLED_TILE_COUNT = 4
#: The range of pixel sizes of aerial and satellite imagery.
_MIN_PLAUSIBLE_GSD_M, _MAX_PLAUSIBLE_GSD_M = 0.001, 100
#: In a true alpha band, more than this fraction of the pixels is fully transparent or opaque.
_MIN_BINARY_ALPHA_FRACTION = 0.8
#: Only this many pixels at the top of a sequential file are sampled for the alpha test, because a
#: sample of the full height would decode the whole file.
_MAX_SEQUENTIAL_SAMPLE_PIXELS = 2**21


@dataclass(frozen=True)
class ReadOverrides:
    """The settings that override what the file specifies. Each field has its setting's name."""

    bands: Sequence[int] | None = None
    value_scale: float | None = None
    fill: FillValue = "auto"
    image_gsd: float | None = None
    value_offset: float | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> ReadOverrides:
        """Extract the overrides from a command's settings. Those that it lacks keep the default."""
        return cls(**settings.model_dump(include={field.name for field in fields(cls)}))


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadConfig(DecodeConfig):
    """A raster with all of its resolved read parameters. Its CRS is `profile.crs`.

    Attributes:
        white_point: The decoded value that is scaled to 1 for the model.
        black_point: The decoded value that is scaled to 0.
        pixel_size_m: The (2,) width and height of a pixel in meters, or `None` if it is unknown.
        provenance: The source of each parameter, under the sidecar's keys "bands", "black",
            "white", "fill", "crs" and "resolution".
    """

    white_point: float
    black_point: float = 0
    pixel_size_m: Array | None
    provenance: Mapping[str, Provenance]

    @property
    def value_range(self) -> float:
        """The divisor that scales the result of `subtract_black_point` to [0, 1]."""
        return self.white_point - self.black_point

    @property
    def bytes_per_pixel(self) -> int:
        """The size of one pixel after `subtract_black_point`, over all of `bands`."""
        return 4 * len(self.bands) if self.black_point else super().bytes_per_pixel

    @property
    def stretch_key(self) -> object:
        """The stretch for a fingerprint. Stored ones have only the white point if that suffices."""
        if not (self.black_point or self.conversions):
            return self.white_point
        conversions = [self.conversions.get(member) for member in self.profile.members]
        return self.white_point, self.black_point, conversions

    def subtract_black_point(self, decoded: MaskedPixels) -> MaskedPixels:
        """Return `decoded` relative to the black point. Nodata pixels remain 0, which is black."""
        if not self.black_point:
            return decoded
        pixels = np.subtract(decoded.pixels, self.black_point, dtype=np.float32)
        if decoded.nodata_mask is not None:
            pixels[:, decoded.nodata_mask] = 0
        return MaskedPixels(pixels, decoded.nodata_mask)

    def get_stored_stretch(self, member: RasterProfile) -> tuple[float, float]:
        """Return the black point and the white point in the stored values of one member."""
        if member not in self.conversions:
            return self.black_point, self.white_point
        gain, bias = self.conversions[member][:, 0].tolist()
        black, white = ((value - bias) / gain for value in (self.black_point, self.white_point))
        return float(f"{black:.6g}"), float(f"{white:.6g}")

    def select_bands(self, bands: Sequence[int] | None, band_count: int) -> ReadConfig:
        """Return the configuration for other bands, with their own stretch unless it was set.

        Args:
            bands: The 1-based bands, or `None` for the default choice of `band_count` bands.
            band_count: The number of bands that the model takes.
        """
        key = tuple(bands or ()), band_count
        if key not in self._band_variants:
            is_set = {name: entry.basis == "setting" for name, entry in self.provenance.items()}
            overrides = ReadOverrides(
                bands,
                value_scale=self.white_point if is_set["white"] else None,
                value_offset=self.black_point if is_set["black"] else None,
            )
            variant = resolve_read_config(self.profile, overrides, band_count)
            self._band_variants[key] = replace(variant, nodata=self.nodata)
        return self._band_variants[key]

    @cached_property
    def _band_variants(self) -> dict[tuple[tuple[int, ...], int], ReadConfig]:
        return {}

    @property
    def pixel_area_m2(self) -> float | None:
        """The area of a pixel, or `None` if the resolution is unknown."""
        return None if self.pixel_size_m is None else float(self.pixel_size_m.prod())

    def merge_provenance(
        self, collar_provenance: Provenance | None = None
    ) -> dict[str, Provenance]:
        """Return `provenance` with the result of the collar scan merged into its "fill" entry.

        Args:
            collar_provenance: The result of a scan in another process, such as a rank. The default
                is `self.collar_provenance`.
        """
        merged = dict(self.provenance)
        tagged, scanned = merged["fill"], collar_provenance or self.collar_provenance
        if scanned and tagged.basis == "tag" and tagged is not _NO_TAGGED_NODATA:
            merged["fill"] = scanned._replace(text=f"{tagged.text}; {scanned.text}")
        elif scanned:
            merged["fill"] = scanned
        return merged


def resolve_read_config(
    profile: RasterProfile, overrides: ReadOverrides, band_count: int | None = 3
) -> ReadConfig:
    """Resolve the read parameters once for the whole raster. This may sample its pixels.

    Args:
        profile: The raster.
        overrides: The user's settings.
        band_count: The number of bands that the model takes. 3 and `None` select red, green and
            blue, and any other number selects that many bands from the first.

    Raises:
        RasterError: The bands are ambiguous or out of range, or the file cannot be read.
    """
    alpha_band = find_alpha_band(profile, overrides.bands or ())
    bands, bands_provenance = _resolve_bands(profile, overrides.bands, band_count, alpha_band)
    if alpha_band in bands:
        alpha_band = None
    nodata, nodata_provenance = _resolve_nodata(profile, alpha_band, overrides.fill)
    pixel_size_m, pixel_size_provenance = _resolve_pixel_size(profile, overrides.image_gsd)
    stretch, tile_transforms = _resolve_stretch(DecodeConfig(profile, bands, nodata), overrides)
    if bands_provenance is _ASSUMED_RGB_ORDER and stretch.is_deep_color and profile.source.path:
        # Photos and arrays are RGB by convention, but a sensor's own files are often blue first.
        text = f"{bands_provenance.text}. If blue comes first, use bands=[3,2,1], or else [1,2,3]"
        bands_provenance = Provenance("assumed", text, is_uncertain=True)
    if nodata.detect_untagged and profile.nodata == stretch.white.value:
        # Saturated imagery has this value too, so only a collar or a large hole of it is nodata.
        nodata = replace(nodata, values=())
    return ReadConfig(
        profile,
        bands,
        nodata,
        tile_transforms,
        white_point=stretch.white.value,
        black_point=stretch.black.value,
        pixel_size_m=pixel_size_m,
        provenance={
            "bands": bands_provenance,
            "black": stretch.black.provenance,
            "white": stretch.white.provenance,
            "fill": nodata_provenance,
            "crs": profile.crs_provenance,
            "resolution": pixel_size_provenance,
        },
    )


def resolve_display_config(profile: RasterProfile, overrides: ReadOverrides) -> ReadConfig:
    """Resolve the read parameters for display, using the first bands if RGB is ambiguous."""
    with suppress(RasterError):
        return resolve_read_config(profile, overrides, None)
    first_bands = (1, 2, 3) if profile.band_count >= 3 else (1, 1, 1)
    return resolve_read_config(profile, replace(overrides, bands=overrides.bands or first_bands))


def _resolve_stretch(
    config: DecodeConfig, overrides: ReadOverrides
) -> tuple[Stretch, dict[RasterProfile, tuple[float, float]]]:
    """Return the stretch from the settings, the tags or the pixels, and the `tile_transforms`.

    Raises:
        RasterError: `value_scale` is not above the tagged black point.
    """
    scale, offset = config.encoding
    black = Level(0, ZERO_IS_BLACK)
    if overrides.value_offset is not None:
        black = Level(overrides.value_offset, Provenance.from_setting("value_offset"))
    elif offset:
        text = f"the value that its scale {scale:g} and offset {offset:g} convert to 0"
        black = Level(float(f"{-offset / scale:.7g}"), Provenance("tag", text))
    if overrides.value_scale is not None:
        if overrides.value_scale <= black.value:
            raise RasterError(
                f"{config.profile.source} has its black point at {black.value:g}, so "
                f"value_scale={overrides.value_scale:g} is too low. Give it as a stored pixel "
                "value, before the scale and offset, or set value_offset too."
            )
        white = Level(overrides.value_scale, Provenance.from_setting("value_scale"))
        return Stretch(black, white), {}

    is_deep_surface = config.profile.tiles and config.stored_dtype != np.uint8
    groups = group_tiles_by_gain(config, black.value) if is_deep_surface else []
    if len(groups) < 2:
        return estimate_stretch([config], black), {}
    stretches = []
    for group in groups:
        sampled_indices = group[:: max(1, len(group) // _SAMPLED_TILE_COUNT)]
        tiles = [select_tile(config, index) for index in sampled_indices]
        stretches.append(estimate_stretch(tiles, black))
    reference = stretches[0]
    tile_transforms: dict[RasterProfile, tuple[float, float]] = {}
    for group, stretch in zip(groups, stretches, strict=True):
        gain = reference.value_range / stretch.value_range
        bias = reference.black.value - gain * stretch.black.value
        tile_transforms |= {config.profile.members[index]: (gain, bias) for index in group}
    return reference, tile_transforms


def find_alpha_band(profile: RasterProfile, requested_bands: Sequence[int]) -> int | None:
    """Return the 1-based index of the band that is tagged as alpha, if it is a transparency mask.

    Near-infrared is often tagged as alpha, so the values must be mostly transparent or opaque. A
    band in `requested_bands` is imagery.
    """
    if "alpha" not in profile.band_colors:
        return None
    band = profile.band_colors.index("alpha") + 1
    if band in requested_bands:
        return None
    if profile.is_sequential:
        max_height = max(1, _MAX_SEQUENTIAL_SAMPLE_PIXELS // profile.width)
        profile = replace(profile, height=min(profile.height, max_height))
    values = sample_squares(DecodeConfig(profile, (band,)))
    opaque_value = values.max(initial=0)
    if not opaque_value:
        return band
    binary_fraction = np.mean((values == 0) | (values == opaque_value))
    return band if binary_fraction > _MIN_BINARY_ALPHA_FRACTION else None


def _resolve_bands(
    profile: RasterProfile,
    requested_bands: Sequence[int] | None,
    band_count: int | None,
    alpha_band: int | None,
) -> tuple[tuple[int, ...], Provenance]:
    if requested_bands:
        bands = tuple(requested_bands)
        provenance = Provenance.from_setting("bands, or by the model")
    elif band_count is None or band_count == 3:
        bands, provenance = _select_rgb_bands(profile, alpha_band)
    else:
        bands = tuple(range(1, band_count + 1))
        provenance = Provenance("assumed", "the first bands, as many as the model takes")
    available_count = profile.band_count if profile.palette is None else 3
    if max(bands) > available_count:
        raise RasterError(
            f"{profile.source} has {available_count} band(s), but the model requires bands "
            f"{list(bands)}. Set bands to indices from 1 to {available_count}. {INSPECT_HINT}"
        )
    return bands, provenance


def _select_rgb_bands(
    profile: RasterProfile, alpha_band: int | None
) -> tuple[tuple[int, ...], Provenance]:
    """Select the 1-based indices of the red, green and blue bands, ignoring `alpha_band`.

    Raises:
        RasterError: A color is missing, or there are too many unidentified bands to assume an
            order. The message suggests a value for `bands`.
    """
    if profile.palette is not None:
        return (1, 2, 3), Provenance("tag", "the colours of its palette")
    color_by_band = {
        band: color for band, color in enumerate(profile.band_colors, 1) if band != alpha_band
    }
    # Reversed, so that the first of several bands with the same color is selected.
    band_by_color = {color: band for band, color in reversed(color_by_band.items())}
    if all(color in band_by_color for color in RGB):
        bands = tuple(band_by_color[color] for color in RGB)
        return bands, Provenance("tag", "named red, green and blue in the file")

    band_count = len(color_by_band)
    if band_count == 1:
        ((band, color),) = color_by_band.items()
        return (band, band, band), _describe_single_band(color, profile.dtype)

    first_bands = tuple(color_by_band)[:3]
    could_be_rgb = band_count >= 3 and all(
        color_by_band[band] in (*UNIDENTIFIED_COLORS, color)
        for band, color in zip(first_bands, RGB, strict=True)
    )
    # Over 8 bits, a fourth band indicates a multispectral sensor, whose first band is often blue.
    max_assumed_count = 5 if profile.dtype == "uint8" else 3
    if could_be_rgb and band_count <= max_assumed_count:
        has_unknown_name = any(color_by_band[band] == "unknown" for band in first_bands)
        if band_count == 5 or has_unknown_name:
            text = f"{_ASSUMED_RGB_ORDER.text}. If they are not, set bands"
            return first_bands, Provenance("assumed", text, is_uncertain=True)
        return first_bands, _ASSUMED_RGB_ORDER

    if could_be_rgb:
        problem = f"has {band_count} bands and does not say which are red, green and blue"
        remedy = "bands=[3,2,1] if blue comes first, as from most cameras, or else bands=[1,2,3]"
    else:
        substitute_band = next(
            (band_by_color[color] for color in ("green", "red", "blue") if color in band_by_color),
            1,
        )
        suggestion = ",".join(str(band_by_color.get(color, substitute_band)) for color in RGB)
        missing_colors = " or ".join(color for color in RGB if color not in band_by_color)
        present_colors = ", ".join(list(color_by_band.values())[:12])
        problem = f"has no {missing_colors} band: its bands are {present_colors}"
        remedy = f"bands=[{suggestion}] to substitute another band, and check the result"
    raise RasterError(f"{profile.source} {problem}. Set {remedy}. {INSPECT_HINT}")


def _describe_single_band(color: str, dtype: str) -> Provenance:
    """Describe the use of one band as RGB, which is uncertain unless it is a grayscale photo."""
    text = "its one band serves as red, green and blue"
    is_unidentified = color in UNIDENTIFIED_COLORS
    if color == "pan" or (is_unidentified and dtype == "uint8"):
        return Provenance("assumed", text)
    content = "may be heights or infrared" if is_unidentified else f"is {color}"
    text += f", though it {content}. If that is meant, set bands=[1,1,1]"
    return Provenance("assumed", text, is_uncertain=True)


def _resolve_nodata(
    profile: RasterProfile, alpha_band: int | None, fill: FillValue
) -> tuple[NodataConfig, Provenance]:
    """Combine the nodata tags of the file with the `fill` setting."""
    # NaN pixels are always nodata, and cannot be matched by value.
    values = () if profile.nodata is None or math.isnan(profile.nodata) else (profile.nodata,)
    if fill is None:
        provenance = Provenance("setting", "only tagged fill, as set by fill")
        return NodataConfig(alpha_band, values), provenance
    if fill != "auto":
        provenance = Provenance.from_setting("fill")
        return NodataConfig(alpha_band, (*values, fill), user_value=fill), provenance

    tags = [f"nodata {value:g}" for value in values]
    if profile.has_mask_band:
        tags.append("its mask")
    if alpha_band:
        tags.append(f"alpha in band {alpha_band}")
    provenance = Provenance("tag", " and ".join(tags)) if tags else _NO_TAGGED_NODATA
    is_photo = profile.camera is not None  # Only a mosaic can have a collar.
    return NodataConfig(alpha_band, values, detect_untagged=not is_photo), provenance


def _resolve_pixel_size(
    profile: RasterProfile, image_gsd: float | None
) -> tuple[Array | None, Provenance]:
    """Return the (2,) pixel size in meters from the CRS, `image_gsd`, EXIF or the transform."""
    sizes_m = compute_pixel_size_m(profile)
    if sizes_m is not None:
        return sizes_m[0], Provenance("tag", "from its georeferencing")
    if image_gsd:
        return np.full(2, image_gsd), Provenance.from_setting("image_gsd")
    camera = profile.camera
    if camera and camera.gsd:
        return np.full(2, camera.gsd), camera.provenance
    a, b, _, d, e, _ = profile.transform[:6]
    map_size = np.hypot([a, b], [d, e])
    is_plausible = ((map_size > _MIN_PLAUSIBLE_GSD_M) & (map_size < _MAX_PLAUSIBLE_GSD_M)).all()
    if not profile.crs and (map_size != 1).any() and is_plausible:
        text = "its map coordinates are taken to be in metres. If not, set image_crs or image_gsd"
        return map_size, Provenance("assumed", text, is_uncertain=True)
    return None, UNKNOWN_RESOLUTION
