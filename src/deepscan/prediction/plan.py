"""Planning: load the models, read the raster headers and lay out the windows of a run."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from deepscan.errors import InputError, ModelError, RasterError, SettingsError
from deepscan.geo.crs import parse_crs, parse_crs_setting
from deepscan.geo.detections import normalize_label_dict
from deepscan.geo.grid import WindowSpan
from deepscan.io.aoi import AreaOfInterest, read_aoi
from deepscan.models.accelerate.tensor_formats import resolve_precision
from deepscan.models.base import InferenceConfig, Model
from deepscan.models.classifier import CropClassifier
from deepscan.models.devices import choose_worker_count, list_available_devices
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.loading import load_classifier, load_model
from deepscan.prediction.windows import RasterPlan, plan_raster
from deepscan.raster.coordinates import check_reprojection
from deepscan.raster.discovery import find_auxiliary_rasters
from deepscan.raster.gdal import gdal_session
from deepscan.raster.inputs import ResolvedInputs, resolve_inputs
from deepscan.raster.joining import join_tiles
from deepscan.raster.overlaps import find_overlaps, log_overlaps
from deepscan.raster.profile import read_profile
from deepscan.raster.provenance import log_grouped
from deepscan.raster.read_config import UNKNOWN_RESOLUTION
from deepscan.raster.reader import open_reader_pool, wait_for_result
from deepscan.raster.sources import RasterSource
from deepscan.settings.base import RasterLike
from deepscan.settings.prediction import PredictSettings, list_crop_models

logger = logging.getLogger(__name__)

#: The lower bound of the merge tier that follows the model's default threshold.
_LOW_SCORE_TIER = 0.05


@dataclass(frozen=True, eq=False)
class Plan:
    """The work of a run. It depends on the inputs and settings, never on the number of ranks.

    Attributes:
        settings: The settings, with `model`, `crop_model` and `aoi` cleared.
        model: The detector or segmentation model.
        classifiers: The crop classifiers.
        precision: The model's precision, with `auto` resolved.
        image_names: The `image_path` of every input, including those that failed.
        rasters: The window layout of each usable raster. Joined tiles share one.
        failures: The error message for each input that cannot be predicted, by image name.
        excluded_files: The reason for each file in an input directory that is not imagery.
        aoi: The area of interest.
        crs: The CRS of the result, as WKT.
        is_segmentation: Whether the result is a class map, rather than a table of objects.
    """

    settings: PredictSettings
    model: Model
    classifiers: list[CropClassifier]
    precision: str
    image_names: list[str]
    rasters: list[RasterPlan]
    failures: dict[str, str]
    excluded_files: dict[str, str]
    aoi: AreaOfInterest | None
    crs: str | None
    is_segmentation: bool

    @property
    def spans(self) -> list[WindowSpan]:
        """Every window to predict, as one span for each raster that has any."""
        return [
            WindowSpan(raster_index, 0, len(raster))
            for raster_index, raster in enumerate(self.rasters)
            if len(raster)
        ]

    @property
    def label_names(self) -> dict[int, str]:
        """The name of each class index that has one."""
        return normalize_label_dict(self.settings.label_dict or self.model.spec.label_dict)

    @property
    def score_thresh(self) -> float:
        """The minimum score in the result."""
        requested = self.settings.score_thresh
        return self.model.spec.score_thresh if requested is None else requested

    @property
    def score_tiers(self) -> list[float]:
        """The lower bounds of the merge tiers, descending. The last is the model's cutoff.

        They are independent of `score_thresh`, so raising it gives the same rows as filtering.
        """
        tiers = []
        for threshold in sorted({self.model.spec.score_thresh, _LOW_SCORE_TIER}, reverse=True):
            tiers.append(threshold)
            if threshold <= self.score_thresh:
                return tiers
        return [*tiers, self.score_thresh]

    def build_inference_config(self, device: torch.device) -> InferenceConfig:
        """Return the configuration with which the model runs on `device`."""
        settings, spec = self.settings, self.model.spec
        return InferenceConfig(
            device,
            self.precision,
            self.score_tiers[-1],
            spec.nms_thresh if settings.nms_thresh is None else settings.nms_thresh,
            settings.patch_size or spec.patch_size,
        )

    @cached_property
    def model_fingerprint(self) -> str:
        """A hash of the model and of the settings that change its output. It is a stored key."""
        config = self.build_inference_config(torch.device("cpu"))
        return compute_fingerprint(
            [
                self.model.get_fingerprint_state(),
                (config.precision, self.score_thresh, config.nms_thresh, config.patch_size),
                self.settings.transform,
                self.settings.probabilities,
            ]
        )

    @cached_property
    def checkpoint_keys(self) -> list[str]:
        """For each raster, a hash of everything that determines the model's output for it."""
        return [self._compute_checkpoint_key(raster) for raster in self.rasters]

    def _compute_checkpoint_key(self, raster: RasterPlan) -> str:
        # The values and their order are part of the run directory's format.
        config, profile, grid = raster.read_config, raster.profile, raster.grid
        # Checkpoints hash the joined tiles under their own windows, so that replacing one tile
        # invalidates only those windows.
        content = profile.member_bounds if profile.tiles else profile.fingerprint
        decoding = profile.source.name, config.bands, config.stretch_key, config.nodata.alpha_band
        axes = [(axis.length, axis.window_size, axis.stride) for axis in (grid.x, grid.y)]
        layout = axes, raster.scale, raster.decimation, raster.padded_size, raster.selection
        state: list[object] = [self.model_fingerprint, content, decoding, layout]
        if self.settings.fill != "auto":
            state += ["fill", self.settings.fill]
        return compute_fingerprint(state)[:32]


def resolve_path_or_image(path: RasterLike | None, image: RasterLike | None) -> ResolvedInputs:
    """Resolve the rasters of whichever argument is given.

    Raises:
        SettingsError: Both or neither are given.
    """
    if (path is None) == (image is None):
        raise SettingsError(
            "Pass exactly one of path and image. The model is the keyword model=, and "
            "predict_to_file writes a file."
        )
    return resolve_inputs(image if path is None else path)


def build_plan(
    inputs: ResolvedInputs, settings: PredictSettings, is_segmentation: bool = False
) -> Plan:
    """Plan a run, check all that can be checked without predicting, and log what was inferred.

    Raises:
        RasterError: No raster is usable.
        InputError: The area of interest intersects no raster.
        SettingsError: A setting does not suit the model or the rasters.
        ModelError: A model cannot be loaded, or is of the wrong kind.
    """
    plan = build_unchecked_plan(inputs, settings, is_segmentation)
    if not plan.rasters:
        message = next(iter(plan.failures.values()))
        if len(plan.failures) > 1:
            message += f" The other {len(plan.failures) - 1} failed too."
        raise RasterError(message)
    if plan.aoi and not plan.spans:
        raise InputError("The aoi lies outside every raster. Check its coordinates and its CRS.")
    if plan.crs and not find_first_crs(plan.rasters):
        raise SettingsError(
            "output_crs is set, but no raster has a CRS to convert from. Name theirs as image_crs."
        )
    profiles = [raster.profile for raster in plan.rasters]
    uses_image_crs = any(profile.crs_provenance.basis == "setting" for profile in profiles)
    if settings.image_crs and not uses_image_crs:
        logger.warning("image_crs is not used. It is for map coordinates that have no known CRS.")
    for profile in profiles:
        check_reprojection(profile, plan.crs)
    _log_decisions(plan)
    report_overlaps(plan)
    return plan


def build_unchecked_plan(
    inputs: ResolvedInputs, settings: PredictSettings, is_segmentation: bool
) -> Plan:
    """Plan a run without logging its decisions. The plan may have no usable raster."""
    device = list_available_devices(settings)[0]
    aoi = None if settings.aoi is None else read_aoi(settings.aoi)
    output_crs = parse_crs_setting("output_crs", settings.output_crs)
    image_crs = parse_crs_setting("image_crs", settings.image_crs)
    model = load_model(settings.model, weights=settings.weights)
    classifiers = [load_classifier(source) for source in list_crop_models(settings.crop_model)]
    _check_model(model, settings, is_segmentation)
    precision = resolve_precision(settings.precision, device, model.spec.precisions)

    sources, excluded_files = inputs
    # Local headers are read fastest serially. Remote reads are dominated by latency.
    thread_count = 4 * choose_worker_count() if any(source.is_remote for source in sources) else 0
    with gdal_session:
        profiles, header_failures = _map_collecting_failures(
            partial(read_profile, image_crs=image_crs),
            sources,
            get_sources=lambda source: [source],
            thread_count=thread_count,
        )
        highest_band = max(settings.bands or model.spec.bands or [model.spec.band_count or 3])
        if highest_band > 1:
            excluded_files = excluded_files | find_auxiliary_rasters(profiles)
            profiles = [
                profile for profile in profiles if profile.source.name not in excluded_files
            ]
        rasters, layout_failures = _map_collecting_failures(
            lambda profile: plan_raster(profile, model.spec, settings, aoi, is_segmentation),
            join_tiles(profiles) if settings.join_tiles else profiles,
            get_sources=lambda profile: [member.source for member in profile.members],
            thread_count=thread_count,
        )
    # The plan is pickled for other ranks, and holds these settings in their loaded form.
    replaced_settings = {"model": None, "crop_model": None, "aoi": None, "image_crs": image_crs}
    return Plan(
        settings=settings.model_copy(update=replaced_settings),
        model=model,
        classifiers=classifiers,
        precision=precision,
        image_names=[source.name for source in sources if source.name not in excluded_files],
        rasters=rasters,
        failures=header_failures | layout_failures,
        excluded_files=excluded_files,
        aoi=aoi,
        crs=output_crs or find_first_crs(rasters),
        is_segmentation=is_segmentation,
    )


def report_overlaps(plan: Plan) -> dict[str, str]:
    """Warn about separate images of the same ground, and return the result of `find_overlaps`."""
    configs = [raster.read_config for raster in plan.rasters]
    with gdal_session:
        overlaps = find_overlaps(configs)
    log_overlaps(configs, overlaps)
    return overlaps


def find_first_crs(rasters: Iterable[RasterPlan]) -> str | None:
    """Return the CRS of the first raster that has one."""
    return next((raster.profile.crs for raster in rasters if raster.profile.crs), None)


def _map_collecting_failures[T, U](
    function: Callable[[T], U],
    items: Sequence[T],
    get_sources: Callable[[T], list[RasterSource]],
    thread_count: int,
) -> tuple[list[U], dict[str, str]]:
    """Apply `function` to each item, on `thread_count` threads or, for 0, serially.

    Returns:
        The results in order, without the items that raised `RasterError`; and the error message for
        each source of those items, by image name.
    """

    def try_item(item: T) -> U | RasterError:
        try:
            return function(item)
        except RasterError as error:
            return error

    with open_reader_pool(thread_count) as pool:
        if pool:
            futures = [pool.submit(try_item, item) for item in items]
            results = [wait_for_result(future) for future in futures]
        else:
            results = [try_item(item) for item in items]
    successes: list[U] = []
    failures: dict[str, str] = {}
    for item, result in zip(items, results, strict=True):
        if isinstance(result, RasterError):
            failures |= {source.name: str(result) for source in get_sources(item)}
        else:
            successes.append(result)
    return successes, failures


def _check_model(model: Model, settings: PredictSettings, is_segmentation: bool) -> None:
    spec = model.spec
    if isinstance(model, CropClassifier):
        raise ModelError(f"{spec.name} is a crop classifier. Pass it as crop_model.")
    if settings.bands and spec.band_count not in (None, len(settings.bands)):
        raise SettingsError(f"{spec.name} takes {spec.band_count} bands, not {settings.bands}.")
    if is_segmentation and spec.kind not in (None, "segmentation"):
        raise ModelError(f"{spec.name} finds {spec.kind}. Write them to a .gpkg, not a raster.")
    if is_segmentation and (settings.crop_model is not None or settings.output_crs is not None):
        raise SettingsError("crop_model and output_crs do not apply to a class map.")
    if settings.probabilities and not is_segmentation:
        raise SettingsError("probabilities is for segmentation models, written to a .tif.")


def _log_decisions(plan: Plan) -> None:
    """Log the excluded files and each raster's inferred parameters, grouped by message."""
    messages = {logging.WARNING: list(plan.excluded_files.items()), logging.INFO: []}
    for raster in plan.rasters:
        for level, text in _iter_decisions(raster, plan):
            messages[level].append((str(raster.profile.source), text))
    for level, level_messages in messages.items():
        log_grouped(level_messages, level)


def _iter_decisions(raster: RasterPlan, plan: Plan) -> Iterator[tuple[int, str]]:
    """Yield a log level and a message for each inferred parameter. Uncertain ones are warnings."""
    config, profile, spec = raster.read_config, raster.profile, plan.model.spec
    settings = plan.settings
    gsd = settings.gsd or spec.gsd
    if spec.resizes_input and settings.patch_size:
        gsd = None
    for name, provenance in config.provenance.items():
        if provenance.is_uncertain and (gsd or provenance is not UNKNOWN_RESOLUTION):
            yield logging.WARNING, provenance.text
        elif name in ("black", "white") and provenance.basis == "inferred":
            yield logging.INFO, provenance.text
    if profile.band_count > 3 or config.bands != (1, 2, 3):
        yield logging.INFO, f"reading bands {list(config.bands)}: {config.provenance['bands'].text}"
    if gsd and config.pixel_size_m is not None and raster.scale != (1, 1):
        change = "enlarged" if raster.scale[0] < 1 else "reduced"
        yield logging.INFO, f"{config.pixel_size_m.mean():.2g} m pixels {change} to {gsd:g} m"
        if spec.gsd_warning and not settings.gsd:
            text = f"resampled to {gsd:g} m, which is a guess for this model: {spec.gsd_warning}"
            yield logging.WARNING, f"{text}. Set gsd to the resolution that it was trained at"
    if spec.bands_warning and not settings.bands and profile.band_count > 1:
        yield logging.WARNING, f"{spec.bands_warning}. Set bands to those that it was trained on"
    if profile.extra_subdatasets:
        text = "only the first of the images in the file is read. The others can be passed by name"
        yield logging.WARNING, text
    if plan.crs and not profile.crs:
        yield logging.WARNING, "no CRS, so the rows have pixel coordinates and no geometry"
    elif plan.crs and profile.crs != plan.crs and parse_crs(profile.crs) != parse_crs(plan.crs):
        yield logging.INFO, f"reprojected to {parse_crs(plan.crs).name}. Take sizes from area_m2"
