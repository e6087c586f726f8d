"""The metadata of a raster's bands: their colors, their scales and offsets, and their mask."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import rasterio
from rasterio import DatasetReader
from rasterio.enums import MaskFlags

from deepscan.raster.gdal import GDAL_ERRORS

RGB = ("red", "green", "blue")
#: The colors of bands that were not identified. "unknown" has a name that matches no pattern.
UNIDENTIFIED_COLORS = ("gray", "undefined", "unknown")

#: The pattern of each color's band names, the most specific first. Messages show the keys.
_COLOR_NAME_PATTERNS = {
    "red edge": r"red ?edge|far red|\bre\b",
    "infrared": r"\b(n|sw|lw|t)?ir\b|infra ?red|thermal",
    "coastal blue": r"coastal|deep blue|aerosol",
    "height": r"\b(dsm|dtm|dem|chm|elevation|height)\b",
    "an index": r"\b(g?ndvi|ndre|ndwi|evi)\b",
    "alpha": r"\b(alpha|mask)\b",
    "yellow": r"\byellow\b",
    "red": r"\bred\b|^(band )?r$",
    "green": r"\bgreen\b|^(band )?g$",
    "blue": r"\bblue\b|^(band )?b$",
    "quality": r"\b(qa|quality|udm|clear|cloud|haze|shadow|confidence)\b",
}
#: The minimum, ideal and maximum wavelength of each color.
_WAVELENGTHS_NM = {"red": (610, 650, 695), "green": (510, 550, 590), "blue": (440, 470, 509)}
#: Matches a satellite's band number, as in "B4", "SR_B4" or "T32TQM_B04_10m".
_BAND_CODE_PATTERN = re.compile(r"(?:^|_)((?:SR_)?B(\d{1,2}))(?:_\d+m)?$")
#: The band groups of a Maxar .IMD or .XML file, which are listed in the order of the bands.
_IMD_BAND_PATTERN = re.compile(r"(?:BEGIN_GROUP\s*=\s*|<)BAND_([A-Z]\w?)\b")
_IMD_COLORS = {
    "C": "coastal blue", "B": "blue", "G": "green", "Y": "yellow", "R": "red", "RE": "red edge",
    "N": "infrared", "N2": "infrared", "P": "pan",
}  # fmt: skip
_MAX_IMD_CHARACTERS = 2**20
#: The tags that may name a band, in lower case and without separators.
_NAME_TAGS = ("bandname", "name", "commonname", "longname", "description", "colorinterp")


def identify_band_colors(dataset: DatasetReader) -> tuple[str, ...]:
    """Identify each band by its name and wavelength, or else by its color interpretation.

    The color interpretation has the lowest priority because GDAL defaults it to red, green and blue
    for any three 8-bit bands.

    Returns:
        For each band, a key of `_COLOR_NAME_PATTERNS`, a wavelength such as "842 nm", one of
        `UNIDENTIFIED_COLORS`, or another of GDAL's color interpretations, such as "palette".
    """
    descriptions, colors, wavelengths = [], [], []
    for band in dataset.indexes:
        description, raw_tags = _read_band_metadata(dataset, band)
        tags = {re.sub(r"[\W_]", "", key.lower()): value for key, value in raw_tags.items()}
        names = [description, *(tags[key] for key in _NAME_TAGS if key in tags)]
        descriptions.append(description)
        colors.append(next(filter(None, map(_match_color_name, names)), None))
        wavelengths.append(_parse_wavelength_nm(tags, description))

    # "Band 2" is a default description on the second band, but is informative on any other.
    is_informative = [
        bool(description) and not re.search(rf"(?<!\d)0*{band}$", description)
        for band, description in enumerate(descriptions, 1)
    ]
    for stated_colors in (_read_imd_colors(dataset), _identify_band_codes(descriptions)):
        if len(stated_colors) == len(colors):
            colors = [color or stated for color, stated in zip(colors, stated_colors, strict=True)]
    colors = _assign_wavelength_colors(colors, wavelengths)

    resolved_colors = []
    for index, interpretation in enumerate(dataset.colorinterp):
        fallback = _match_color_name(interpretation.name) or interpretation.name
        if is_informative[index] and interpretation.name in UNIDENTIFIED_COLORS:
            fallback = "unknown"
        elif fallback in RGB and fallback in colors:  # Another band has this color by name.
            fallback = "undefined"
        resolved_colors.append(colors[index] or fallback)
    return tuple(resolved_colors)


def read_band_encodings(dataset: DatasetReader) -> tuple[tuple[float, float], ...]:
    """Return each band's scale and offset. It is empty if there are none, or for an 8-bit photo."""
    encodings = tuple(
        (scale, offset) if scale and math.isfinite(scale + offset) and dtype != "uint8" else (1, 0)
        for scale, offset, dtype in zip(
            dataset.scales, dataset.offsets, dataset.dtypes, strict=True
        )
    )
    return () if set(encodings) == {(1, 0)} else encodings


def has_mask_band(dataset: DatasetReader) -> bool:
    """Return whether all bands share a mask other than alpha: a stored one, or `NODATA_VALUES`."""
    flags = dataset.mask_flag_enums[0]
    return MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags


def _read_imd_colors(dataset: DatasetReader) -> list[str | None]:
    """Return the colors that the Maxar metadata file beside a local raster lists, if it has one."""
    for path in map(Path, dataset.files):
        if path.suffix.lower() in (".imd", ".xml") and path.stem == Path(dataset.name).stem:
            with suppress(OSError), path.open(encoding="latin-1") as file:
                if codes := _IMD_BAND_PATTERN.findall(file.read(_MAX_IMD_CHARACTERS)):
                    return [_IMD_COLORS.get(code) for code in codes]
    return []


def _identify_band_codes(descriptions: Sequence[str]) -> list[str | None]:
    """Return the colors of Sentinel-2 or Landsat band codes, or `[]` if they are ambiguous."""
    matches = [_BAND_CODE_PATTERN.search(description) for description in descriptions]
    codes = {match[1] for match in matches if match}
    numbers = [int(match[2]) if match else 0 for match in matches]
    if {"SR_B1", "SR_B7"} <= codes and "SR_B6" not in codes:
        blue_number = 1  # Landsat 4 to 7, whose band 6 is thermal.
    elif codes & {"B02", "SR_B6"} or 1 not in numbers:
        blue_number = 2
    elif 8 in numbers and numbers != list(range(1, len(numbers) + 1)):
        blue_number = 2  # Sentinel-2, unless the codes merely count the bands.
    else:
        return []
    color_by_number = dict(enumerate(reversed(RGB), blue_number))
    if not color_by_number.keys() <= set(numbers):
        return []
    return [color_by_number.get(number) for number in numbers]


def _assign_wavelength_colors(
    colors: list[str | None], wavelengths: Sequence[float]
) -> list[str | None]:
    """Assign red, green and blue to the band nearest each one's ideal wavelength.

    A band that is named as a different color is not a candidate. Any band that remains without a
    color is named after its wavelength, if it has one.
    """
    colors = list(colors)
    for color, (minimum, ideal, maximum) in _WAVELENGTHS_NM.items():
        candidates = [
            index
            for index, wavelength in enumerate(wavelengths)
            if minimum <= wavelength <= maximum and colors[index] in (None, color)
        ]
        nearest = min(candidates, key=lambda index: abs(wavelengths[index] - ideal), default=None)
        for index in candidates:
            colors[index] = color if index == nearest else None
    for index, wavelength in enumerate(wavelengths):
        if wavelength and not colors[index]:
            colors[index] = f"{wavelength:g} nm"
    return colors


def _read_band_metadata(dataset: DatasetReader, band: int) -> tuple[str, dict[str, str]]:
    """Read the description and the tags of the 1-based `band`.

    gdalbuildvrt copies neither, so a VRT band without a description inherits from its first source.
    """
    description = dataset.descriptions[band - 1] or ""
    tags = dataset.tags(band) | dataset.tags(band, "IMAGERY")
    # GDAL aborts the process if it is asked for the sources of a `vrt://` dataset.
    if description or dataset.driver != "VRT" or dataset.name.startswith("vrt://"):
        return description, tags
    element = ElementTree.fromstring(dataset.tags(band, "vrt_sources").get("source_0", "<none/>"))
    source_path = Path(dataset.name).parent / element.findtext("SourceFilename", "")
    with suppress(*GDAL_ERRORS, OSError, ValueError, IndexError):
        if source_path.is_file() and source_path.suffix.lower() != ".vrt":
            with rasterio.open(source_path) as source:
                source_band = int(element.findtext("SourceBand", "1"))
                description, source_tags = _read_band_metadata(source, source_band)
                tags = source_tags | tags
                if not description and source.count == 1 and dataset.count > 1:
                    # There is one file per band, with a name such as field_nir.tif.
                    last_word = re.sub(r".*[\W_](?!edge$)", "", source_path.stem, flags=re.I)
                    if _match_color_name(last_word):
                        description = last_word
                    elif code := _BAND_CODE_PATTERN.search(source_path.stem):
                        description = code[1]
    return description, tags


@lru_cache(maxsize=256)
def _match_color_name(name: str) -> str | None:
    """Return the color that a band name such as "B5_RedEdge1" denotes, or `None`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    # Keep the digits of a code such as "B2", which would otherwise match "b" for blue.
    word_pattern = r"[a-z]+\d*" if re.fullmatch(r"\w\d+", name) else "[a-z]+"
    words = " ".join(re.findall(word_pattern, spaced_name))
    for color, pattern in _COLOR_NAME_PATTERNS.items():
        if re.search(pattern, words):
            return color
    return None


def _parse_wavelength_nm(tags: Mapping[str, str], description: str) -> float:
    """Return the wavelength in nanometers from `tags` or `description`, or 0 if there is none."""
    tag_value = next(
        (value for key, value in tags.items() if re.search("wavelength(um|nm)?$", key)), ""
    )
    match = re.match(r"\s*(\d*\.?\d+)", tag_value) or re.search(
        r"(\d*\.?\d+) ?(?:nm|nanom|[uµμ]m|microm)", description, re.IGNORECASE
    )
    if not match:
        return 0
    wavelength = float(match[1])
    is_micrometers = wavelength < 50
    return wavelength * 1000 if is_micrometers else wavelength
