"""Rendering and saving of figures with Matplotlib, without pyplot or its global state."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from deepscan.errors import OutputError
from deepscan.geo.geometry import Array
from deepscan.io.sidecar import JsonObject
from deepscan.plotting.panels import Colorbar, FigureSpec, LegendEntry, Panel
from deepscan.raster.coordinates import compute_pixel_size_m
from deepscan.raster.gdal import gdal_session
from deepscan.raster.nodata import PixelRect
from deepscan.raster.profile import RasterProfile
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.reader import WindowReader, open_reader_pool
from deepscan.raster.sources import PLOT_MARKER
from deepscan.system.files import write_atomically

_DPI = 150
_READER_THREAD_COUNT = 2
_SINGLE_PANEL_INCHES = 8.0
_GRID_PANEL_INCHES = 4.5
#: The side of the inset in raster pixels, which is also about its side in figure pixels.
_INSET_SIZE = 600
#: Objects whose median size in figure pixels is smaller are drawn as dots.
_MIN_OUTLINE_SIZE = 4
_NODATA_COLOR = "#d9d9d9"

# Raster formats carry PLOT_MARKER, so that a directory scan never takes a figure for imagery.
_JPEG_OPTIONS = {"pil_kwargs": {"comment": PLOT_MARKER, "quality": 90}}
_SAVE_OPTIONS_BY_SUFFIX: dict[str, JsonObject] = {
    ".png": {"metadata": {"Software": PLOT_MARKER}},
    ".jpg": _JPEG_OPTIONS,
    ".jpeg": _JPEG_OPTIONS,
    ".pdf": {},
    ".svg": {},
}


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def check_figure_suffix(path: Path) -> None:
    """Raise `OutputError` unless the extension of `path` is a supported figure format."""
    if path.suffix.lower() not in _SAVE_OPTIONS_BY_SUFFIX:
        raise OutputError(
            f"{path} has no supported figure extension. End it in .png, .jpg, .pdf or .svg."
        )


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format that the extension of `path` names."""
    check_figure_suffix(path)
    options = _SAVE_OPTIONS_BY_SUFFIX[path.suffix.lower()]
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, bbox_inches="tight", **options)


# Math parsing is off because file and class names can contain dollar signs.
@matplotlib.rc_context({"text.parse_math": False, "font.size": 9})
def draw_windows(images: Sequence[Array], titles: Sequence[str]) -> Figure:
    """Draw height x width x RGB `images` in rows of three, each under its title."""
    column_count, row_count = min(3, len(images)), math.ceil(len(images) / 3)
    size_inches = 4 * column_count, 4.4 * row_count
    figure = NotebookFigure(size_inches, _DPI, layout="constrained", facecolor="white")
    for position, (image, title) in enumerate(zip(images, titles, strict=True), start=1):
        axes = figure.add_subplot(
            row_count, column_count, position, title=title, xticks=[], yticks=[]
        )
        axes.imshow(image)
    return figure


@matplotlib.rc_context({"text.parse_math": False, "font.size": 9})
def draw_figure(spec: FigureSpec, bands: Sequence[int] | None, title: str | None) -> Figure:
    """Draw the panels of `spec` in a grid. A single large raster gets a full-resolution inset.

    Args:
        spec: The content, with at least one panel.
        bands: The 1-based bands to show as red, green and blue, or `None` for the default.
        title: The text above the whole figure.
    """
    panels = spec.panels
    column_count = len(panels) if len(panels) < 4 else math.ceil(math.sqrt(len(panels)))
    row_count = math.ceil(len(panels) / column_count)
    panel_inches = _SINGLE_PANEL_INCHES if len(panels) == 1 else _GRID_PANEL_INCHES
    max_aspect = max(
        panel.profile.height / panel.profile.width * _compute_pixel_aspect(panel.profile)
        for panel in panels
    )
    panel_width = panel_inches * np.clip(1 / max_aspect, 0.55, 1)
    panel_height = panel_inches * np.clip(max_aspect, 0.25, 1)
    raster_size = max(panels[0].profile.width, panels[0].profile.height)
    has_inset = len(panels) == 1 and raster_size > 1.5 * panel_inches * _DPI
    inset_inches = _INSET_SIZE / _DPI if has_inset else 0
    width = column_count * panel_width + inset_inches + 0.2
    height = row_count * (max(panel_height, inset_inches) + 0.5) + 0.8

    figure = NotebookFigure((width, height), _DPI, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    if has_inset:
        grid = figure.add_gridspec(1, 2, width_ratios=[panel_width, inset_inches])
    else:
        grid = figure.add_gridspec(row_count, column_count)
    for index, panel in enumerate(panels):
        profile = panel.profile
        read_config = spec.resolver.get_read_config(profile, bands) if panel.has_imagery else None
        axes = figure.add_subplot(grid[index])
        full_rect = 0, 0, profile.width, profile.height
        _draw_panel(axes, panel, read_config, full_rect, panel_inches * _DPI)
        axes.set_title(panel.title, fontsize=9)
        if has_inset:
            _draw_inset(axes, figure.add_subplot(grid[1]), panel, read_config)
    _draw_legend(figure, spec.legend)
    if title:
        figure.suptitle(title, fontsize=11)
    return figure


def _draw_legend(figure: Figure, legend: list[LegendEntry] | Colorbar) -> None:
    if isinstance(legend, Colorbar):
        figure.colorbar(
            legend.mappable,
            ax=figure.axes,
            label=legend.label,
            location="bottom",
            shrink=0.5,
            aspect=40,
            pad=0.02,
        )
    elif legend:
        handles = [
            Patch(facecolor=tuple(entry.color), edgecolor="black", linewidth=0.5)
            for entry in legend
        ]
        texts = [entry.text for entry in legend]
        entry_inches = 0.6 + 0.075 * max(map(len, texts))
        column_count = max(1, int(figure.get_figwidth() / entry_inches))
        figure.legend(handles, texts, loc="outside lower center", ncols=column_count, frameon=False)


def _draw_inset(
    overview_axes: Axes, inset_axes: Axes, panel: Panel, read_config: ReadConfig | None
) -> None:
    """Draw the densest part of `panel` at full resolution, and mark it on the overview."""
    rect = _find_densest_rect(panel)
    x0, y0, x1, y1 = rect
    for color, line_width in (("black", 2.5), ("white", 1.2)):
        outline = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=color, lw=line_width)
        overview_axes.add_patch(outline).set_zorder(4)
    _draw_panel(inset_axes, panel, read_config, rect, _INSET_SIZE)
    inset_axes.set_title("The white square, at full resolution", fontsize=9)


def _find_densest_rect(panel: Panel) -> PixelRect:
    """Return the inset's rectangle: around the most objects, or else at the raster's center."""
    raster_size = np.array([panel.profile.width, panel.profile.height])
    center = raster_size / 2
    if len(panel.geometries):
        centroids = shapely.get_coordinates(shapely.centroid(panel.geometries))
        cell_keys = (centroids // _INSET_SIZE).astype(np.int64) @ (1, 2**32)
        unique_keys, counts = np.unique(cell_keys, return_counts=True)
        center = centroids[cell_keys == unique_keys[counts.argmax()]].mean(axis=0)
    inset_size = np.minimum(raster_size, _INSET_SIZE)
    x, y = np.clip(center - inset_size / 2, 0, raster_size - inset_size).astype(int).tolist()
    return x, y, x + int(inset_size[0]), y + int(inset_size[1])


def _draw_panel(
    axes: Axes, panel: Panel, read_config: ReadConfig | None, rect: PixelRect, axes_size: float
) -> None:
    """Draw `rect`, in raster pixels, on axes whose side is about `axes_size` figure pixels."""
    x0, y0, x1, y1 = rect
    width, height = x1 - x0, y1 - y0
    scale = max(width, height) / axes_size
    decimation = max(1, min(int(scale), width, height))
    read_x1, read_y1 = x1 - width % decimation, y1 - height % decimation
    read_rect = x0, y0, read_x1, read_y1
    extent = x0, read_x1, read_y1, y0
    if read_config:
        axes.imshow(_read_rgba(read_config, read_rect, decimation), extent=extent, origin="upper")
    if panel.read_overlay:
        overlay = panel.read_overlay(read_rect, (height // decimation, width // decimation))
        axes.imshow(overlay, extent=extent, origin="upper", interpolation="nearest")
    bounds = shapely.bounds(panel.geometries)
    is_visible = ((bounds[:, 2:] >= (x0, y0)) & (bounds[:, :2] <= (x1, y1))).all(axis=1)
    if is_visible.any():
        geometries, colors = panel.geometries[is_visible], panel.colors[is_visible]
        _draw_objects(axes, geometries, colors, scale, axes_size)
    if len(panel.zones):
        _draw_zones(axes, panel.zones)
    is_south_up = panel.profile.is_georeferenced and panel.profile.transform.e > 0
    axes.set(xlim=(x0, x1), ylim=(y0, y1) if is_south_up else (y1, y0), xticks=[], yticks=[])
    axes.set(aspect=_compute_pixel_aspect(panel.profile), facecolor=_NODATA_COLOR)
    _draw_scale_bar(axes, panel.profile, width)


def _read_rgba(read_config: ReadConfig, rect: PixelRect, decimation: int) -> Array:
    """Read `rect` downsampled by `decimation` as height x width x RGBA uint8, nodata at alpha 0."""
    # A file is downsampled by the reader, and an in-memory array by striding.
    is_in_memory = read_config.profile.source.array is not None
    reader_decimation, stride = (1, decimation) if is_in_memory else (decimation, 1)
    with (
        gdal_session,
        open_reader_pool(_READER_THREAD_COUNT) as pool,
        WindowReader(read_config, reader_decimation, pool) as reader,
    ):
        pixels, nodata_mask = reader.read(rect)
    band_indices = np.arange(3) % len(pixels)
    rgb = np.moveaxis(pixels[:, ::stride, ::stride], 0, -1)[..., band_indices]
    if nodata_mask is None:
        alpha = np.ones(rgb.shape[:2], bool)
    else:
        alpha = ~nodata_mask[..., ::stride, ::stride]
    rgba = np.dstack([(rgb / read_config.value_range).clip(0, 1), alpha])
    return (rgba * 255).round().astype(np.uint8)


def _draw_objects(
    axes: Axes, geometries: Array, colors: Array, scale: float, axes_size: float
) -> None:
    """Draw outlines, or dots if they are too small. `scale` is raster pixels per figure pixel."""
    bounds = shapely.bounds(geometries)
    drawn_size = np.median(bounds[:, 2:] - bounds[:, :2]) / scale
    if drawn_size >= _MIN_OUTLINE_SIZE:
        rings, geometry_rows = _extract_rings(geometries)
        width = np.clip(drawn_size / 30, 0.45, 1.1)
        axes.add_collection(LineCollection(rings, colors=colors[geometry_rows], linewidths=width))
        return
    # The diameter decreases with the number of dots, so that the imagery stays visible.
    max_diameter = _MIN_OUTLINE_SIZE if drawn_size else 9
    diameter = np.clip(0.35 * axes_size / np.sqrt(len(geometries)), 1, max_diameter)
    diameter_pt = diameter * 72 / _DPI
    edge_width = 0.4 if diameter_pt > 2.5 else 0
    x, y = ((bounds[:, :2] + bounds[:, 2:]) / 2).T
    axes.scatter(
        x, y, diameter_pt**2, colors, edgecolors="black", linewidths=edge_width, rasterized=True
    )


def _draw_zones(axes: Axes, zones: Array) -> None:
    """Draw outlines, and crosses for points, in white on black for contrast with any imagery."""
    is_point = shapely.get_dimensions(zones) == 0
    rings, _ = _extract_rings(zones[~is_point])
    x, y = shapely.get_coordinates(zones[is_point]).T
    for color, line_width, line_style in (("black", 2, "-"), ("white", 1.3, "--")):
        axes.add_collection(LineCollection(rings, colors=color, lw=line_width, ls=line_style))
        axes.scatter(x, y, s=90, c=color, marker="+", linewidths=line_width, zorder=3)


def _extract_rings(polygons: Array) -> tuple[list[Array], Array]:
    """Return the K x 2 vertices of each ring, and the row of the polygon that it belongs to."""
    rings, polygon_rows = shapely.get_parts(shapely.boundary(polygons), return_index=True)
    ring_starts = shapely.get_num_coordinates(rings).cumsum()[:-1]
    return np.split(shapely.get_coordinates(rings), ring_starts), polygon_rows


def _compute_pixel_aspect(profile: RasterProfile) -> float:
    """Return a pixel's height over its width on the ground, or 1 without a CRS."""
    pixel_size_m = compute_pixel_size_m(profile)
    return 1.0 if pixel_size_m is None else float(pixel_size_m[0, 1] / pixel_size_m[0, 0])


def _draw_scale_bar(axes: Axes, profile: RasterProfile, view_width: int) -> None:
    """Draw a round length of up to a quarter of `view_width` pixels, in meters if possible."""
    pixel_size_m = compute_pixel_size_m(profile)
    units_per_pixel = 1.0 if pixel_size_m is None else float(pixel_size_m[0, 0])
    max_length = view_width * units_per_pixel / 4 * 1.01
    decade = 10.0 ** math.floor(math.log10(max_length))
    length = max(multiple * decade for multiple in (1, 2, 5) if multiple * decade <= max_length)
    if pixel_size_m is None:
        text = f"{length:g} px"
    elif length >= 1000:
        text = f"{length / 1000:g} km"
    else:
        text = f"{length:g} m"
    scale_bar = AnchoredSizeBar(
        axes.transData,
        length / units_per_pixel,
        text,
        "lower left",
        pad=0.4,
        borderpad=0.6,
        sep=3,
        label_top=True,
    )
    scale_bar.size_bar.get_children()[0].set_linewidth(2.5)
    scale_bar.patch.set(alpha=0.85, edgecolor="none")
    axes.add_artist(scale_bar)
