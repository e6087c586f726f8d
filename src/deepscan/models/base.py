"""The interface between models and the prediction and training pipelines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from deepscan.cache_keys import CacheKey
from deepscan.errors import SettingsError
from deepscan.geo.detections import OutputKind

#: A model's output for a batch: a dict of columns for each image, or a tensor of class scores.
ModelOutput = list[dict[str, Tensor]] | Tensor

#: The attributes that `nn.Module.__init__` sets on every module.
MODULE_INTERNAL_ATTRIBUTES = frozenset(vars(nn.Module()))

#: The remedy in error messages about a network that has no adapter.
WRAP_MODULE_HINT = (
    "To run it, load it with its own library and wrap it in a module that returns scores, labels "
    'and boxes, points, masks or polygons. See "Your own module" in docs/models.md.'
)


@dataclass(frozen=True)
class ModelSpec:
    """The metadata that the pipeline needs about a model."""

    name: str
    revision: str | None = None
    #: `None` if the kind is known only from the model's output.
    kind: OutputKind | None = None
    #: The class index for each class name.
    label_dict: Mapping[str, int] = field(default_factory=dict)
    #: The number of input bands. `None` accepts whatever the `bands` setting selects, or else RGB.
    band_count: int | None = 3
    #: The 1-based raster bands of the training data. `None` means red, green and blue.
    bands: tuple[int, ...] | None = None
    #: The resolution of the training data, in meters per pixel.
    gsd: float | None = None
    #: The window side, in pixels at `gsd`.
    patch_size: int = 400
    patch_overlap: float = 0.05
    score_thresh: float = 0.0
    nms_thresh: float | None = None
    #: Whether it resizes each window to a fixed size, so that `patch_size` sets the scale.
    resizes_input: bool = False
    #: It accepts any input whose sides are multiples of this. `None` requires full-size windows.
    size_multiple: int | None = None
    #: Whether several threads may call the result of `Model.prepare_for_inference` at once.
    thread_safe: bool = False
    #: The supported values of `precision`. `auto` selects the first that the device supports.
    precisions: tuple[str, ...] = ("float16", "bfloat16", "float32")
    #: Unless `patch_size` is set, windows of up to this side are fitted to the raster, at the same
    #: scale and with the same overlap in pixels. `None` keeps them all at `patch_size`.
    largest_patch: int | None = field(default=None, compare=False)
    #: The IDs of the checked plots in the training data.
    trained_on: tuple[str, ...] = field(default=(), compare=False)
    #: Why `gsd` is a guess, if it is one. A run logs this wherever `gsd` has an effect.
    gsd_warning: str | None = field(default=None, compare=False)
    #: Why a raster's first bands may be the wrong input. A run logs this unless `bands` is set.
    bands_warning: str | None = field(default=None, compare=False)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "ModelSpec",
            {
                "name": self.name,
                "revision": self.revision,
                "kind": self.kind,
                "label_dict": self.label_dict,
                "band_count": self.band_count,
                "bands": self.bands,
                "gsd": self.gsd,
                "patch_size": self.patch_size,
                "patch_overlap": self.patch_overlap,
                "score_thresh": self.score_thresh,
                "nms_thresh": self.nms_thresh,
                "resizes": self.resizes_input,
                "size_multiple": self.size_multiple,
                "concurrent": self.thread_safe,
                "precisions": self.precisions,
            },
        )


@dataclass(frozen=True)
class InferenceConfig:
    """The options of one inference run, with every default resolved."""

    device: torch.device
    precision: str
    score_thresh: float
    nms_thresh: float | None
    #: The side of a full-size window in the model's input, in pixels.
    patch_size: int

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the network's activations."""
        return torch.float32 if self.precision == "int8" else getattr(torch, self.precision)


class Model(nn.Module):
    """Base class of all models: a module in torchvision's convention, with a `ModelSpec`.

    `forward` takes N x C x H x W float32 in [0, 1]. For each image, a detector returns a dict with
    `scores`, `labels` and one of `boxes`, `points`, `masks` or `polygons`, in input pixels. A
    segmentation model returns N x classes x h x w scores.
    """

    #: Validation searches for the best `score_thresh` among detections down to this score.
    min_validation_score: ClassVar[float] = 0.05

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        # These assignments configure a DeepForest model, but would be silently ignored here.
        if name in ("score_thresh", "nms_thresh", "label_dict", "gsd"):
            raise SettingsError(
                f"Setting model.{name} would do nothing. Pass {name}= to predict_tile."
            )
        super().__setattr__(name, value)

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        """Return an optimized copy on `config.device` that is called like `forward`."""
        raise NotImplementedError

    def get_fingerprint_state(self) -> object:
        """Return the state that determines the output. Prediction checkpoints are keyed by it."""
        return self

    def forward(self, images: Tensor) -> ModelOutput:
        """Run one batch in float32, with the thresholds in `spec`.

        This prepares the network on every call. The pipeline uses `prepare_for_inference` instead.
        """
        spec = self.spec
        config = InferenceConfig(
            images[0].device, "float32", spec.score_thresh, spec.nms_thresh, spec.patch_size
        )
        return self.prepare_for_inference(config)(torch.stack(list(images)))


class TrainingBatch(NamedTuple):
    """A batch of N training samples, each with its own number K of objects.

    Attributes:
        images: N x C x H x W floats in [0, 1].
        boxes: For each image, K x 4 (xmin, ymin, xmax, ymax) in its pixels.
        labels: For each image, K class indices.
        confidences: For each image, K label confidences in [0, 1].
        ignore_masks: N x H x W, true where a pixel must not be trained as background.
    """

    images: Tensor
    boxes: list[Tensor]
    labels: list[Tensor]
    confidences: list[Tensor]
    ignore_masks: Tensor
