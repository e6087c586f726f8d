"""Settings of `predict_tile`, `predict_to_file` and `inspect`, and of their commands."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepscan.settings.base import (
    MAX_PATCH_OVERLAP,
    MAX_PATCH_SIZE,
    Accelerator,
    Bands,
    BatchSize,
    CropModels,
    CRSLike,
    Devices,
    FillValue,
    Fraction,
    ModelLike,
    PathLike,
    PositiveNumber,
    Precision,
    Settings,
    Strategy,
    Transform,
    VectorLike,
    WorkerCount,
    validate_stretch,
)


class PredictSettings(Settings):
    """Settings of a prediction. `None` leaves the choice to the model, raster or machine."""

    model: ModelLike | None = None
    """A bundled name, a hub id, a model directory, a weights file or a module. Unset, it is the
    bundled `crowns-v2`."""
    weights: PathLike | None = None
    """A file of weights for your own module."""
    crop_model: CropModels = None
    """One or several classifiers, each of which labels the crop under every detection."""
    label_dict: dict[str, int] | dict[int, str] | None = None
    """Class names, as `{"Egret": 0}` or `{0: "Egret"}`."""
    transform: Transform | None = None
    """A function that is applied to each batch before the model."""

    patch_size: Annotated[int, Field(ge=8, le=MAX_PATCH_SIZE)] | None = None
    """The side of a window, in the raster's pixels. Unset, `crowns-v2` and DeepForest's detectors
    get windows that fit the raster, and a model that states no size gets 400 of its own pixels."""
    patch_overlap: Annotated[float, Field(ge=0, le=MAX_PATCH_OVERLAP)] | None = None
    """How far windows overlap, as a fraction of their side, or of the model's usual side where
    they are fitted. A model that states none gets 0.05."""
    gsd: PositiveNumber | None = None
    """The resolution that the model expects, in metres per pixel. Imagery is resampled to it."""
    image_gsd: PositiveNumber | None = None
    """The resolution of images with no CRS, in metres per pixel."""
    bands: Bands | None = None
    """The bands to use, counted from 1, such as `[3,2,1]`."""
    value_offset: float | None = None
    """The stored pixel value that the model sees as black, such as 1000 for reflectance with that
    offset and no tag for it."""
    value_scale: float | None = None
    """The stored pixel value that the model sees as white."""
    fill: FillValue = "auto"
    """The value of pixels with no imagery, or `None` for only those that the file marks."""
    image_crs: CRSLike | None = None
    """The CRS of rasters that state none, or only a local grid."""
    aoi: VectorLike | None = None
    """Polygons of the area to search."""
    join_tiles: bool = True
    """Predict adjacent tiles as one surface."""

    score_thresh: Fraction | None = None
    """The lowest score to keep. Each model has its own, which is usually 0.1 for DeepForest's
    models and 0.5 for `transformers` models."""
    nms_thresh: Fraction | None = None
    """Of two boxes in one window that overlap by more than this IoU, only the better is kept."""
    iou_threshold: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The IoU above which the detections of two windows are merged into one object."""
    point_distance: PositiveNumber = 5.0
    """The distance within which the points of two windows are merged, in the model's pixels."""
    output_crs: CRSLike | None = None
    """The result's CRS, such as `EPSG:4326`."""
    probabilities: bool = False
    """With a class map, also write each class's probability."""

    precision: Precision = "auto"
    """`float32`, `bfloat16`, `float16` or `int8`. `int8` is the fastest on a CPU, and changes the
    boxes a little."""
    dataloader_strategy: Strategy = "auto"
    """How imagery is read: `single`, `batch` or `window`. The result is the same."""
    batch_size: BatchSize | None = None
    """Windows in each batch. It is halved whenever a GPU runs out of memory."""
    workers: WorkerCount | None = None
    """Threads that read imagery, for each rank. Unset, there are 2 to 8, and 0 means none."""
    pin_memory: bool | None = None
    """Set it to false to stop reserving memory for copies to a GPU."""
    accelerator: Accelerator = "auto"
    """The kind of device: `cpu`, `cuda`, `mps` or `gpu`."""
    devices: Devices = "auto"
    """How many GPUs to use, a list of their indices, or -1 for all."""
    progress: bool = True
    """Show a progress bar, or in a log file a line every 30 seconds."""

    @model_validator(mode="after")
    def _check_stretch(self) -> Self:
        validate_stretch(self.value_offset, self.value_scale)
        return self


class PredictCommandSettings(PredictSettings):
    """Settings of `deepscan predict`, which can share a job with other processes."""

    shard: Literal["auto", "array", "none"] = "auto"
    """On the command line only. `auto` shares the job among the tasks of `srun` or `torchrun`,
    `array` also among those of a SLURM job array, and `none` runs all of it in this process."""
    slurm: dict[str, object] | None = None
    """On the command line only. The resources that `deepscan slurm` requests. `deepscan predict`
    ignores them, so that one YAML file serves both commands."""


def list_crop_models(crop_model: CropModels) -> list[ModelLike]:
    """Return the value of a `crop_model` setting as a list, which is empty for `None`."""
    if crop_model is None:
        return []
    if isinstance(crop_model, Sequence) and not isinstance(crop_model, str):
        return list(crop_model)
    return [crop_model]
