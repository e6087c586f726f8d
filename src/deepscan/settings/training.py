"""Settings of `train` and of its command."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from deepscan.cache_keys import sort_settings
from deepscan.settings.base import (
    Accelerator,
    Bands,
    BatchSize,
    CRSLike,
    Devices,
    DrawnOn,
    FillValue,
    Fraction,
    LabelsLike,
    ModelLike,
    PathLike,
    PositiveNumber,
    RasterLike,
    Settings,
    VectorLike,
    WorkerCount,
    validate_stretch,
)

TrainTask = Literal["auto", "boxes", "points", "classifier"]
TrainPrecision = Literal["auto", "float32", "bfloat16", "float16"]


class TrainSettings(Settings):
    """Settings of a training run. `None` leaves the choice to the architecture, data or machine."""

    task: TrainTask = "auto"
    """What to train: `boxes`, `points` or `classifier`. `auto` trains a classifier from a directory
    for each class, and otherwise a detector of what the labels are."""
    model: ModelLike | None = None
    """The model to fine-tune: a bundled name, a hub id, a model directory or a checkpoint. Unset, a
    detector starts from the bundled `crowns-v2`."""
    backbone: PathLike | None = None
    """Start a new model from these weights instead: a hub id, directory or file of a ResNet or a
    ConvNeXt-Atto, or `random`. Unset, a new classifier downloads `timm/resnet18.a1_in1k`."""

    image: RasterLike | None = None
    """The labeled raster, or the directory of the rasters, as in `read_annotations`. It applies to
    the validation labels too."""
    aoi: VectorLike | None = None
    """The outlines of the plots that you labeled, or `all` if every object is labeled. Nothing is
    learned outside them."""
    label_column: str | None = None
    """The column of the labels that holds the class names."""
    layer: str | None = None
    """The layer to read, from a label file that has several."""
    validation: LabelsLike | None = None
    """Labels of other images or plots, which are used to score the model and choose its
    threshold."""
    holdout: dict[str, object] | None = None
    """Validate on the images that have these values in a column, such as `{"site": ["north"]}`, or
    on these checked plots, such as `{"plot": [1, 2]}`."""
    bands: Bands | None = None
    """The bands to use, counted from 1, such as `[1,2,3,4]`. They are saved with the model."""
    value_offset: float | None = None
    """The stored pixel value that the model sees as black, such as 1000 for reflectance with that
    offset and no tag for it."""
    value_scale: float | None = None
    """The stored pixel value that the model sees as white."""
    gsd: PositiveNumber | None = None
    """The resolution that every raster is resampled to, in meters per pixel. Unset, it is the
    starting model's, unless the imagery or the size of the objects needs another."""
    image_gsd: PositiveNumber | None = None
    """The resolution of images with no CRS, in meters per pixel."""
    image_crs: CRSLike | None = None
    """The CRS of rasters that state none, or only a local grid."""
    fill: FillValue = "auto"
    """The value of pixels with no imagery, or `None` for only those that the file marks."""
    drawn_on: DrawnOn = "auto"
    """What pixel coordinates refer to: the photo as a viewer rotates it (`upright`), or the raster
    as it is stored (`raster`)."""
    ignore_label: str | None = None
    """The label of boxes or polygons that mark regions to leave out. They are neither learned as
    background nor scored."""
    label_scores: tuple[Fraction, Fraction] | None = None
    """Two values of the labels' `score` column, such as `[0.25,0.45]`. A label under the first is
    ignored, one between them is learned as a likely object, and any other as a certain one."""
    source_column: str | None = None
    """A column that names each image's site or flight. Each of its values gets an equal share of a
    detector's training."""
    source_weights: dict[str, Annotated[float, Field(ge=0)]] | None = None
    """The relative shares of the values in `source_column`, such as `{"north": 3}`. A value that is
    not named has a weight of 1."""

    window_size: Annotated[int, Field(ge=64, le=4096)] | None = None
    """The side of a training window, in the model's pixels, which should hold your largest objects.
    A classifier's crops are resized to it."""
    background: Annotated[float, Field(ge=0, le=0.95)] = 0.5
    """The fraction of windows that are placed anywhere. The others each hold an object."""
    zoom: tuple[PositiveNumber, PositiveNumber] = (0.6, 1.4)
    """The smallest and the largest factor by which a window is enlarged."""
    closeups: Fraction = 0.0
    """The fraction of windows that are enlarged a further 1.6 to 2.8 times, to teach large
    objects."""
    flips: bool = True
    """Mirror windows at random, and rotate them by right angles."""
    rotate: Fraction | None = None
    """The fraction of windows that are also rotated by any angle, which suits rounded objects.
    Unset, it is 0.5 when `crowns-v2` learns from a few plots, and otherwise 0."""
    colour_jitter: Annotated[float, Field(ge=0, le=3)] = 1.0
    """How much color and sharpness vary between windows, from 0 (not at all) to 3."""
    degrade: Fraction = 0.0
    """The probability of each of four defects in a window: blur, harsh contrast, darkness and
    noise."""
    undergrowth: Fraction = 0.0
    """The probability of adding synthetic shrubs or grass between the objects. It reduces false
    detections of trees on open ground."""

    max_steps: PositiveInt | None = None
    """The length of the run, in steps of one batch. Unset, it is 1,000, or fewer for a few
    plots."""
    batch_size: BatchSize | None = None
    """The number of windows in one step, on each device. Unset, it depends on the model."""
    lr: Annotated[float, Field(gt=0, le=1)] | None = None
    """The peak learning rate. It rises, holds for half of the run, and then falls."""
    backbone_lr_scale: Annotated[float, Field(gt=0, le=1)] | None = None
    """The learning rate of the network's pretrained layers, as a fraction of `lr`."""
    frozen_stages: Annotated[int, Field(ge=0, le=4)] | None = None
    """How many of the network's first stages do not learn. Unset, it is 1, or 0 if the backbone is
    random or the number of bands changes."""
    weight_decay: Fraction = 0.05
    """How strongly the weights are pulled toward zero."""
    retain: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of the starting weights that is mixed back into the result. Unset, it is 0.3
    when `crowns-v2` learns trees from a few plots, and otherwise 0."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of the random windows and of any new weights."""
    score_thresh: Fraction | None = None
    """The score threshold to save with a detector. Unset, it is the one with the best F1 on the
    validation labels."""

    validate_every: PositiveInt = 500
    """The number of steps between validations."""
    checkpoint_every: PositiveInt = 100
    """The number of steps between checkpoints, and between lines of the log."""
    preload_images: bool | None = None
    """Keep the rasters in memory. Unset, each process keeps up to 1 GB, starting with those that
    are slowest to read."""
    precision: TrainPrecision = "auto"
    """The number format to compute in: `float32`, `bfloat16` or `float16`."""
    workers: WorkerCount | None = None
    """The number of threads that read windows. Unset, there are none on a CPU and up to 8 for each
    GPU."""
    accelerator: Accelerator = "auto"
    """The kind of device: `cpu`, `cuda`, `mps` or `gpu`."""
    devices: Devices = 1
    """How many GPUs to use, a list of their indices, or -1 for all."""
    progress: bool = True
    """Show a progress bar in a terminal."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        validate_stretch(self.value_offset, self.value_scale)
        if self.model is not None and self.backbone is not None:
            raise ValueError("model continues a model and backbone starts a new one. Set only one.")
        if self.validation is not None and self.holdout:
            raise ValueError("validation and holdout both choose what to score on. Set only one.")
        for name, bounds in (("zoom", self.zoom), ("label_scores", self.label_scores)):
            if bounds and bounds[0] > bounds[1]:
                raise ValueError(f"{name}={list(bounds)} should be in ascending order.")
        if self.source_weights and not self.source_column:
            raise ValueError("source_weights needs source_column, the column that names sources.")
        return self

    def get_fingerprint_values(self) -> dict[str, object]:
        """Return the settings that must be unchanged for a run to resume from a checkpoint."""
        fields = type(self).model_fields
        default_names = {
            name for name in _HASHED_WHEN_SET if getattr(self, name) == fields[name].default
        }
        values = self.model_dump(exclude=_NOT_HASHED | default_names)
        return sort_settings(values, _FINGERPRINT_ORDER)


#: The order in which settings are hashed. It is part of the checkpoint format.
_FINGERPRINT_ORDER = (
    "task", "label_column", "layer", "holdout", "bands", "value_scale", "gsd", "image_gsd", "fill",
    "ignore_label", "label_scores", "source_column", "source_weights", "window_size", "background",
    "zoom", "closeups", "flips", "rotate", "colour_jitter", "degrade", "undergrowth", "max_steps",
    "lr", "backbone_lr_scale", "frozen_stages", "weight_decay", "seed",
)  # fmt: skip
#: Settings that may change between a stop and a resume. The labels and weights that they name
#: are hashed separately, as is the total batch size.
_NOT_HASHED = {
    "model", "backbone", "image", "validation", "score_thresh", "validate_every",
    "checkpoint_every", "preload_images", "precision", "workers", "accelerator", "devices",
    "batch_size", "progress", "image_crs", "drawn_on", "aoi", "retain",
}  # fmt: skip
#: Settings that are hashed only if they differ from their default, so that the checkpoints of a
#: release that lacks them stay valid.
_HASHED_WHEN_SET = {
    "ignore_label", "label_scores", "source_column", "source_weights", "closeups", "degrade",
    "fill", "rotate", "value_offset",
}  # fmt: skip
