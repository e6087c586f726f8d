"""The torch backend for Ultralytics models: their layers, with deepscan's decoding of the head.

The head's convolutions are Ultralytics'. Their output is decoded here, in float32 and only at the
cells where a class exceeds the score threshold. A window can have any number of detections.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepscan.cache_keys import CacheKey
from deepscan.models.accelerate.fusion import build_fused_copy
from deepscan.models.accelerate.tensor_formats import cast_floats
from deepscan.models.adapters.yolo.detector import (
    Candidates,
    YoloDetector,
    YoloTask,
    rotate_vectors,
)
from deepscan.models.adapters.yolo.layers import import_ultralytics
from deepscan.models.base import InferenceConfig, Model, ModelSpec


class HeadSpec(NamedTuple):
    """How to decode the output of one class of Ultralytics head."""

    task: YoloTask
    #: Angles are logits over the range from -45 to 135 degrees, instead of radians.
    angle_logits: bool = False
    #: The mask prototypes are computed from every pyramid level, instead of only the finest.
    multiscale_prototypes: bool = False


#: The supported heads, by class name.
HEAD_SPECS = {
    "Detect": HeadSpec("detect"),
    "v10Detect": HeadSpec("detect"),
    "OBB": HeadSpec("obb", angle_logits=True),
    "OBB26": HeadSpec("obb"),
    "Segment": HeadSpec("segment"),
    "Segment26": HeadSpec("segment", multiscale_prototypes=True),
}


class YoloNetwork(nn.Module):
    """An Ultralytics layer graph and the convolutions of its head, without decoding.

    Args:
        layers: The backbone and neck, in execution order.
        sources: For each layer, the index or indices of the layers whose output it takes, where -1
            is the input image. One more entry lists the pyramid levels that the head takes.
        branches: The class branch, the box branch, and any angle or mask-coefficient branch. Each
            has one child for each pyramid level.
        prototypes: The module that computes mask prototypes, or `None`.
        head: How to decode the outputs.
        one_to_one: The branches predict each object once, so they need no NMS.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        sources: Sequence[int | list[int]],
        branches: Sequence[nn.Module],
        prototypes: nn.Module | None,
        head: HeadSpec,
        one_to_one: bool,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.branches = nn.ModuleList(branches)
        self.sources = list(sources)
        self.prototypes = prototypes
        self.head = head
        self.one_to_one = one_to_one

    def forward(self, images: Tensor) -> tuple[list[list[Tensor]], Tensor | None]:
        """Return each branch's N x C x h x w output at each level, and any mask prototypes."""
        levels = self._compute_levels(images)
        branch_outputs = [
            [tower(level) for tower, level in zip(branch.children(), levels, strict=True)]
            for branch in self.branches
        ]
        if self.prototypes is None:
            return branch_outputs, None
        prototype_input = levels if self.head.multiscale_prototypes else levels[0]
        return branch_outputs, self.prototypes(prototype_input)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "YoloNetwork",
            {
                "sources": self.sources,
                "layers": self.layers,
                "branches": self.branches,
                "prototypes": self.prototypes,
                "head": (self.head.task, self.head.angle_logits, self.head.multiscale_prototypes),
                "one_to_one": self.one_to_one,
            },
        )

    def _compute_levels(self, images: Tensor) -> list[Tensor]:
        """Run the layers, and release each activation after its last consumer."""
        last_consumers = {}
        for index, source in enumerate(self.sources):
            for source_index in source if isinstance(source, list) else [source]:
                last_consumers[source_index] = index
        activations = {-1: images}
        # The final identity layer gathers the inputs of the head.
        for index, layer in enumerate([*self.layers, nn.Identity()]):
            source = self.sources[index]
            if isinstance(source, list):
                output = layer([activations[source_index] for source_index in source])
            else:
                output = layer(activations[source])
            activations = {
                source_index: activation
                for source_index, activation in activations.items()
                if last_consumers.get(source_index, 0) > index
            }
            activations[index] = output
        return output


class YoloModel(Model):
    """The adapter for a `YoloNetwork`, whose coarsest level has cells of `stride` pixels."""

    def __init__(self, spec: ModelSpec, network: YoloNetwork, stride: int) -> None:
        super().__init__(replace(spec, thread_safe=True))
        self.network = network.eval()
        self.stride = stride

    def __reduce__(self) -> tuple[object, ...]:
        # Another rank must call `import_ultralytics` before it unpickles the layers. Otherwise
        # pickle would import Ultralytics online, with its side effects.
        return _create_empty_model, (), vars(self)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "YoloModel", {"spec": self.spec, "stride": self.stride, "network": self.network}
        )

    def get_fingerprint_state(self) -> object:
        return self.spec.patch_size, self.network

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        backend = _TorchBackend(self.network, config)
        size_multiples = self.stride, self.stride
        task = self.network.head.task
        return YoloDetector(backend, task, self.spec.patch_size, size_multiples, config)


def _create_empty_model() -> YoloModel:
    import_ultralytics("A YOLO model")
    return YoloModel.__new__(YoloModel)


class _TorchBackend(nn.Module):
    """Runs a fused copy of a `YoloNetwork`, and decodes its outputs into `Candidates`."""

    def __init__(self, network: YoloNetwork, config: InferenceConfig) -> None:
        super().__init__()
        self.head = network.head
        self.one_to_one = network.one_to_one
        self.dtype = config.dtype
        self.network = build_fused_copy(network, config.device, config.dtype)

    def forward(self, images: Tensor, score_thresh: float) -> Candidates:
        branch_outputs, prototypes = self.network(images.to(self.dtype))
        class_levels, box_levels, *extra_branches = branch_outputs
        class_scores = cast_floats(_flatten_levels(class_levels), torch.float32).sigmoid_()
        if self.one_to_one:  # A cell may report several classes.
            is_candidate = class_scores > score_thresh
            image_indices, cell_indices, labels = is_candidate.nonzero(as_tuple=True)
        else:
            is_candidate = class_scores.amax(dim=2) > score_thresh
            image_indices, cell_indices = is_candidate.nonzero(as_tuple=True)
            labels = class_scores[image_indices, cell_indices].argmax(dim=1)
        scores = class_scores[image_indices, cell_indices, labels]

        def gather_candidates(levels: list[Tensor]) -> Tensor:
            return cast_floats(_flatten_levels(levels)[image_indices, cell_indices], torch.float32)

        distances = _decode_distances(gather_candidates(box_levels))
        extras = gather_candidates(extra_branches[0]) if extra_branches else distances[:, :0]
        center_offsets = (distances[:, 2:] - distances[:, :2]) / 2
        sizes = distances[:, 2:] + distances[:, :2]
        if self.head.task == "obb":
            if self.head.angle_logits:
                extras = (extras.sigmoid() - 0.25) * math.pi
            center_offsets = rotate_vectors(center_offsets, extras[:, 0])
        anchors = _compute_anchors(class_levels, images.shape[2])
        anchors = anchors.to(cell_indices.device)[cell_indices]
        cell_centers, strides = anchors[:, :2], anchors[:, 2:]
        boxes = torch.cat([cell_centers + center_offsets, sizes], dim=1) * strides
        prototypes = cast_floats(prototypes, torch.float32)
        return Candidates(image_indices, boxes, scores, labels, extras, prototypes)


def _decode_distances(box_outputs: Tensor) -> Tensor:
    """Return K x 4 distances, in cells, from a cell's center to the left, top, right and bottom.

    `box_outputs` is K x (4 * bins). With several bins, it has the logits of a distribution over
    integer distances for each side, and the distance is that distribution's mean.
    """
    bin_count = box_outputs.shape[1] // 4
    if bin_count <= 1:
        return box_outputs
    bin_distances = torch.arange(bin_count, dtype=box_outputs.dtype, device=box_outputs.device)
    probabilities = box_outputs.unflatten(1, (4, bin_count)).softmax(dim=2)
    return (probabilities * bin_distances).sum(dim=2)


def _flatten_levels(levels: list[Tensor]) -> Tensor:
    """Concatenate N x C x h x w feature maps into N x cells x C, each in row-major order."""
    return torch.cat([level.flatten(2).mT for level in levels], dim=1)


def _compute_anchors(levels: list[Tensor], input_height: int) -> Tensor:
    """Return cells x 3 values: a cell's center x and y, in cells, and its stride in pixels."""
    anchors = []
    for level in levels:
        row_count, column_count = level.shape[2:]
        y, x = torch.meshgrid(
            torch.arange(row_count) + 0.5, torch.arange(column_count) + 0.5, indexing="ij"
        )
        strides = torch.full_like(x, input_height / row_count)
        anchors.append(torch.stack([x, y, strides], dim=2).flatten(0, 1))
    return torch.cat(anchors)
