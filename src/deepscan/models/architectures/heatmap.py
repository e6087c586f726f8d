"""The center-heatmap detector that the bundled architectures share: decoding, loss and training.

A network maps N x bands x H x W in [0, 1] to N x channels x ceil(H / 4) x ceil(W / 4) in float32.
Each output cell has a center logit, the distances to the four sides of a box, and class logits. A
detection is a local maximum of the center logits. A point is the center of a small box, so one head
serves both geometries.

A network's last layer is a `Conv` named `head`, and its input normalization is named `normalize`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from deepscan.cache_keys import CacheKey
from deepscan.models.accelerate.fusion import FusedConv, copy_for_inference
from deepscan.models.accelerate.tensor_formats import get_memory_format
from deepscan.models.base import InferenceConfig, Model, ModelSpec, TrainingBatch
from deepscan.models.config import ModelConfig
from deepscan.models.learner import (
    ConfigFields,
    Learner,
    copy_class_weights,
    get_inference_fields,
    resize_input_channels,
)
from deepscan.models.nms import apply_batch_nms
from deepscan.settings.base import PositiveNumber, Settings
from deepscan.settings.training import TrainSettings

#: The output stride, in input pixels.
STRIDE = 4
#: The output channels: the center logit; the left, top, right and bottom distances; any classes.
CENTER_CHANNEL = 0
BOX_CHANNELS = slice(1, 5)
CLASS_CHANNELS = slice(5, None)

_DEFAULT_NMS_THRESH = 0.3
#: The distance to a side is `_DISTANCE_SCALE * exp(output)` pixels.
_DISTANCE_SCALE = 16
_MAX_LOG_DISTANCE = 4

#: The initial center bias: about the logit of the fraction of cells that an object covers.
_CENTER_PRIOR_LOGIT = -2.5
#: The standard deviation of an object's Gaussian: a fraction of its size, and a minimum in pixels.
_SIGMA_FRACTION = 0.15
_MIN_SIGMA = 2.5
#: Cells where an object's Gaussian exceeds this value are trained on its box and class.
_POSITIVE_THRESHOLD = 0.1
_HEATMAP_LOSS_WEIGHT = 4
_BOX_LOSS_WEIGHT = 2
_CLASS_LOSS_WEIGHT = 1
#: About the sum of two small Gaussians, so that a nearly empty batch does not dominate.
_MIN_HEATMAP_NORMALIZER = 20


class HeatmapOptions(Settings):
    """The `network` section of a heatmap detector's `config.json`.

    A stored config may omit any key, so a default must never change.
    """

    #: The slope and intercept in `score = sigmoid(slope * center_logit + intercept)`.
    calibration: tuple[PositiveNumber, float] = (1.0, 0.0)


class Conv(nn.Module):
    """A convolution with an optional batch norm, residual and ReLU. Called like `FusedConv`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        norm: bool = False,
        relu: bool = True,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel_size // 2)
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, bias=not norm
        )
        self.norm = nn.BatchNorm2d(out_channels) if norm else None
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.conv(x)
        if self.norm:
            x = self.norm(x)
        if residual is not None:
            x = x.add_(residual)
        return x.relu_() if self.relu else x

    def get_cache_key(self) -> CacheKey:
        return CacheKey("Conv", {"conv": self.conv, "norm": self.norm, "relu": self.relu})


def add_upsampled(level: Tensor, coarser_level: Tensor) -> Tensor:
    """Add `coarser_level`, upsampled by 2 and cropped to fit, to a feature pyramid's `level`."""
    upsampled = F.interpolate(coarser_level, scale_factor=2)
    return level + upsampled[..., : level.shape[2], : level.shape[3]]


def count_output_channels(class_count: int) -> int:
    """Return the number of output channels. A single class needs no class logit."""
    return CLASS_CHANNELS.start + (class_count if class_count > 1 else 0)


def decode_boxes(log_distances: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return K x 4 boxes in input pixels, from the K x 4 `BOX_CHANNELS` of the given cells."""
    centers = _compute_cell_centers(torch.stack([columns, rows], dim=1))
    distances = log_distances.clamp(max=_MAX_LOG_DISTANCE).exp() * _DISTANCE_SCALE
    return torch.cat([centers - distances[:, :2], centers + distances[:, 2:]], dim=1)


def _compute_cell_centers(indices: Tensor) -> Tensor:
    """Return the input pixel coordinate of the center of each output row or column."""
    return (indices + 0.5) * STRIDE


class HeatmapModel(Model):
    """Base class of the heatmap detectors.

    Args:
        spec: Gives the kind (boxes or points), the classes and the number of bands.
        weights: The state dict of `network_class`.
        **options: The fields of `options_class`.
    """

    #: Called with the band count, the class count and an instance of `options_class`.
    network_class: ClassVar[type[nn.Module]]
    options_class: ClassVar[type[HeatmapOptions]] = HeatmapOptions

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Tensor], **options: object) -> None:
        super().__init__(replace(spec, size_multiple=16, thread_safe=True))
        self.options: Any = self.options_class.parse(options)
        # Random initialization must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]):
            self.network = self.network_class(
                spec.band_count or 3, len(spec.label_dict), self.options
            )
        self.network.load_state_dict(weights)
        self.network.eval()

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        network = copy_for_inference(self.network)
        for name, layer in list(network.named_modules()):
            if fused_layer := self.fuse_layer(layer):
                network.set_submodule(name, fused_layer)
        for name, child in network.named_children():
            dtype = torch.float32 if name in ("normalize", "head") else config.dtype
            child.to(dtype=dtype, memory_format=get_memory_format(config.device))
        returns_points = self.spec.kind == "points"
        detector = _HeatmapDetector(network, config, returns_points, self.options.calibration)
        return detector.to(config.device)

    def fuse_layer(self, layer: nn.Module) -> nn.Module | None:
        """Return the module that replaces `layer` for inference, or `None` to keep it."""
        if not isinstance(layer, Conv):
            return None
        return FusedConv(layer.conv, layer.norm, "relu" if layer.relu else "none")

    def get_fingerprint_state(self) -> object:
        weights = sorted(self.network.state_dict().items())
        return self.spec.kind, weights, *self.get_non_default_options().items()

    def get_non_default_options(self) -> dict[str, object]:
        """Return the options that enter a fingerprint.

        Defaults are left out, so that a config has the same fingerprint with and without them.
        """
        return dict(sorted(self.options.model_dump(exclude_defaults=True).items()))


class _HeatmapDetector(nn.Module):
    """Runs a prepared network, and decodes its output into detections."""

    def __init__(
        self,
        network: nn.Module,
        config: InferenceConfig,
        returns_points: bool,
        calibration: tuple[float, float],
    ) -> None:
        super().__init__()
        self.network = network
        self.score_thresh = config.score_thresh
        self.nms_thresh = _DEFAULT_NMS_THRESH if config.nms_thresh is None else config.nms_thresh
        self.returns_points = returns_points
        self.slope, self.intercept = calibration

    @torch.no_grad()
    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        batch_size, _, height, width = images.shape
        output = self.network(images)
        logits = output[:, CENTER_CHANNEL].contiguous()
        heatmap = (logits * self.slope + self.intercept).sigmoid()
        is_peak = (logits == F.max_pool2d(logits, 3, 1, 1)) & (heatmap >= self.score_thresh)
        image_indices, rows, columns = is_peak.nonzero(as_tuple=True)
        scores = heatmap[image_indices, rows, columns]
        cells = output[image_indices, :, rows, columns]
        boxes = decode_boxes(cells[:, BOX_CHANNELS], rows, columns)
        class_logits = cells[:, CLASS_CHANNELS]
        if class_logits.shape[1]:
            labels = class_logits.argmax(dim=1)
        else:
            labels = torch.zeros_like(image_indices)

        if self.returns_points:
            key, coordinates = "points", (boxes[:, :2] + boxes[:, 2:]) / 2
        else:
            key, coordinates = "boxes", boxes
        coordinates[:, 0::2].clamp_(0, width)
        coordinates[:, 1::2].clamp_(0, height)
        detections = {key: coordinates, "scores": scores, "labels": labels}
        # Each image is one NMS group, so that detections of different classes suppress each other.
        return apply_batch_nms(
            detections, boxes, image_indices, image_indices, batch_size, self.nms_thresh
        )


class HeatmapLearner(Learner):
    """Base class of the learners of heatmap detectors, for boxes or points."""

    storage_dtype = torch.float16
    model_class: ClassVar[type[HeatmapModel]]
    #: The name of the weight that reads the input bands.
    input_weight_name: ClassVar[str]
    #: The `ModelConfig` fields of a new model that set its window size.
    window_fields: ClassVar[Mapping[str, int]] = {}

    @classmethod
    def convert_backbone(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a backbone's `weights` to a partial state dict of the network."""
        raise NotImplementedError

    @classmethod
    def from_backbone(
        cls, weights: Mapping[str, Tensor], fields: ConfigFields, settings: TrainSettings
    ) -> Self:
        defaults = {
            "patch_overlap": 0.1,
            "score_thresh": 0.35,  # Validation replaces this with the best threshold.
            "nms_thresh": _DEFAULT_NMS_THRESH,
            "network": cls.model_class.options_class().model_dump(mode="json"),
        }
        config = ModelConfig.parse({**defaults, **cls.window_fields, **fields})
        return cls._from_weights(cls.convert_backbone(weights), {}, config)

    @classmethod
    def supports_model(cls, model: Model) -> bool:
        return type(model) is cls.model_class

    @classmethod
    def from_model(cls, model: HeatmapModel, fields: ConfigFields, settings: TrainSettings) -> Self:
        options = model.options.model_dump(mode="json")
        config = ModelConfig.parse(
            {**get_inference_fields(model.spec), "network": options, **fields}
        )
        return cls._from_weights(model.network.state_dict(), model.spec.label_dict, config)

    @classmethod
    def _from_weights(
        cls, source: Mapping[str, Tensor], source_label_dict: Mapping[str, int], config: ModelConfig
    ) -> Self:
        """Build the network for `config`, and initialize the layers that `source` has."""
        options = cls.model_class.options_class.parse(config.network)
        network = cls.model_class.network_class(config.band_count, len(config.label_dict), options)
        weights = network.state_dict()
        weights["head.conv.weight"].normal_(std=0.01)
        weights["head.conv.bias"].zero_()
        weights["head.conv.bias"][CENTER_CHANNEL] = _CENTER_PRIOR_LOGIT
        has_class_logits = len(source_label_dict) > 1 and len(config.label_dict) > 1
        for name, tensor in source.items():
            if name.startswith("head."):
                weights[name][: CLASS_CHANNELS.start] = tensor[: CLASS_CHANNELS.start]
                if has_class_logits:
                    class_rows = weights[name][CLASS_CHANNELS]
                    copy_class_weights(
                        tensor[CLASS_CHANNELS], source_label_dict, class_rows, config.label_dict
                    )
            elif name == cls.input_weight_name:
                weights[name] = resize_input_channels(tensor, config.band_count)
            else:
                weights[name] = tensor
        network.load_state_dict(weights)
        return cls(network, config)

    def forward(self, batch: TrainingBatch) -> Tensor:
        output = self.network(batch.images)
        with torch.autocast(output.device.type, enabled=False):
            return compute_heatmap_loss(output, batch)


def compute_heatmap_loss(output: Tensor, batch: TrainingBatch) -> Tensor:
    """Return the sum of the heatmap, box and class losses of a network's `output` for `batch`.

    The heatmap target is a whole Gaussian for each object, not only its peak cell, because the
    center of a crown is ambiguous. Its height is the label's confidence. Within ignored regions,
    only the cells of labeled objects contribute.
    """
    logits = output[:, CENTER_CHANNEL]
    heatmap = torch.zeros_like(logits)
    confidences = torch.ones_like(logits)
    cell_weights = torch.zeros_like(logits)
    object_indices = torch.zeros_like(logits, dtype=torch.long)
    object_count = 0
    for index, boxes in enumerate(batch.boxes):
        if len(boxes):
            gaussians = _render_gaussians(boxes, output.shape[2], output.shape[3])
            heatmap[index], nearest = gaussians.max(dim=0)
            confidences[index] = batch.confidences[index][nearest]
            # Dividing by the Gaussian's sum gives each object the same weight, whatever its size.
            gaussian_sums = gaussians.sum(dim=(1, 2))[nearest]
            cell_weights[index] = heatmap[index] * confidences[index] / gaussian_sums
            object_indices[index] = nearest + object_count
            object_count += len(boxes)

    targets = heatmap * confidences
    is_masked = F.max_pool2d(batch.ignore_masks.float(), STRIDE, ceil_mode=True).bool()
    is_ignored = is_masked & (heatmap <= _POSITIVE_THRESHOLD)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal_losses = (cross_entropy * (logits.sigmoid() - targets) ** 2).masked_fill(is_ignored, 0)
    heatmap_loss = focal_losses.sum() / targets.sum().clamp(min=_MIN_HEATMAP_NORMALIZER)

    positives = (heatmap > _POSITIVE_THRESHOLD).nonzero(as_tuple=True)
    image_indices, rows, columns = positives
    cells = output[image_indices, :, rows, columns]
    predicted_boxes = decode_boxes(cells[:, BOX_CHANNELS], rows, columns)
    target_boxes = torch.cat(batch.boxes)[object_indices[positives]]
    cell_losses = _BOX_LOSS_WEIGHT * generalized_box_iou_loss(predicted_boxes, target_boxes)
    class_logits = cells[:, CLASS_CHANNELS]
    if class_logits.numel():
        labels = torch.cat(batch.labels)[object_indices[positives]]
        cell_losses += _CLASS_LOSS_WEIGHT * F.cross_entropy(class_logits, labels, reduction="none")
    object_loss = (cell_losses * cell_weights[positives]).sum() / max(1, object_count)
    return _HEATMAP_LOSS_WEIGHT * heatmap_loss + object_loss


def _render_gaussians(boxes: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return K x `row_count` x `column_count`: a Gaussian for each box, whose maximum cell is 1."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sigmas = ((boxes[:, 2:] - boxes[:, :2]) * _SIGMA_FRACTION).clamp(min=_MIN_SIGMA)
    profiles = []
    for axis, cell_count in enumerate((column_count, row_count)):
        positions = _compute_cell_centers(torch.arange(cell_count, device=boxes.device))
        squared_distances = ((positions - centers[:, axis, None]) / sigmas[:, axis, None]) ** 2
        offsets = squared_distances.amin(dim=1, keepdim=True)
        profiles.append(torch.exp((offsets - squared_distances) / 2))
    x_profiles, y_profiles = profiles
    return y_profiles[:, :, None] * x_profiles[:, None]
