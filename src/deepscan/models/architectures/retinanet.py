"""DeepForest's detector: torchvision's RetinaNet on ResNet-50, with a faster inference path."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet50
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.retinanet import RetinaNet
from torchvision.ops import FrozenBatchNorm2d, box_iou
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from deepscan.cache_keys import CacheKey
from deepscan.errors import SettingsError
from deepscan.models.accelerate.fusion import (
    FusedConv,
    FusedResNetBlock,
    copy_for_inference,
    fuse_layers,
)
from deepscan.models.accelerate.int8 import quantize_network
from deepscan.models.accelerate.sparse import SparseTower
from deepscan.models.accelerate.tensor_formats import (
    cast_floats,
    get_memory_format,
    to_preferred_memory_format,
)
from deepscan.models.accelerate.winograd import replace_with_winograd
from deepscan.models.architectures.resnet import get_resnet_stages
from deepscan.models.base import InferenceConfig, Model, ModelSpec, TrainingBatch
from deepscan.models.config import ModelConfig
from deepscan.models.learner import (
    ConfigFields,
    Learner,
    TrainingDefaults,
    copy_class_weights,
    get_inference_fields,
    require_three_bands,
)
from deepscan.models.nms import apply_batch_nms
from deepscan.models.preprocessing import Normalize
from deepscan.settings.training import TrainSettings

DEFAULT_SCORE_THRESH = 0.1
DEFAULT_NMS_THRESH = 0.05
#: The first activations of a larger window exceed 32 MB, which glibc maps anew for each batch.
LARGEST_PATCH = 496
CLASS_BIAS_NAME = "head.classification_head.cls_logits.bias"
_CLASS_WEIGHT_NAME = "head.classification_head.cls_logits.weight"
ANCHORS_PER_CELL = 9

#: The side that DeepForest resizes every window to, in pixels.
_INPUT_SIDE = 800
_LEVEL_STRIDES = (8, 16, 32, 64, 128)
#: Three anchor sizes per octave, for each pyramid level.
_ANCHOR_SIZES = [[int(32 * 2 ** (level + step / 3)) for step in range(3)] for level in range(5)]
#: As in DeepForest, only this many anchors of each level are candidates for NMS.
_TOP_K_PER_LEVEL = 1000
#: Anchors with this score are candidates too, or a flock or a dense stand would lose objects.
_CONFIDENT_SCORE = 0.3


class RetinaNetModel(Model):
    """A RetinaNet for prediction. `network` is the plain torchvision module."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
        super().__init__(
            replace(
                spec,
                kind="boxes",
                resizes_input=True,
                size_multiple=16,
                thread_safe=True,
                precisions=("float16", "bfloat16", "float32", "int8"),
            )
        )
        anchors = AnchorGenerator(_ANCHOR_SIZES, [(0.5, 1.0, 2.0)] * len(_ANCHOR_SIZES))
        with torch.device("meta"):  # Random initialization takes longer than loading the weights.
            backbone = BackboneWithFPN(
                resnet50(norm_layer=FrozenBatchNorm2d),
                {"layer2": "0", "layer3": "1", "layer4": "2"},
                [512, 1024, 2048],
                256,
                LastLevelP6P7(256, 256),
            )
            class_count = len(weights[CLASS_BIAS_NAME]) // ANCHORS_PER_CELL
            self.network = RetinaNet(backbone, class_count, _INPUT_SIDE, anchor_generator=anchors)
        # A plain dict has no version metadata, so torchvision also accepts its older tensor names.
        state_dict = {name: tensor.float() for name, tensor in weights.items()}
        self.network.load_state_dict(state_dict, assign=True)
        self.network.eval()

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        detector = _RetinaNetDetector(copy_for_inference(self.network), config)
        if config.precision == "int8":
            # Calibrate at the standard scale, and without a threshold so that the box head runs.
            detector.config = replace(config, score_thresh=-1, patch_size=_INPUT_SIDE // 2)
            detector.quantize()
            detector.config = config
        return detector.to(config.device)

    def get_fingerprint_state(self) -> object:
        return self.spec.kind, sorted(self.network.state_dict().items())

    def get_cache_key(self) -> CacheKey:
        return CacheKey("RetinaNetModel", {"spec": self.spec, "network": self.network})


class _RetinaNetDetector(nn.Module):
    """Runs a fused RetinaNet, with the box head only on cells that have a candidate."""

    #: Levels x anchors x 4: the anchor boxes around the origin.
    anchors: Tensor

    def __init__(self, network: RetinaNet, config: InferenceConfig) -> None:
        super().__init__()
        self.config = config
        self.normalize = Normalize()
        dense = _DenseLayers(network)
        is_cpu = config.device.type == "cpu"
        if is_cpu and config.precision in ("float32", "bfloat16"):
            replace_with_winograd(dense, config.dtype)
        self.dense = dense.to(config.dtype).to(memory_format=get_memory_format(config.device))
        head = network.head.regression_head
        convs = [*(layer[0] for layer in head.conv), head.bbox_reg]
        self.box_head = SparseTower(convs, sparse=is_cpu).to(config.dtype)
        self.decode_boxes = network.box_coder.decode_single
        self.register_buffer("anchors", torch.stack(network.anchor_generator.cell_anchors))
        self._cell_layouts: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        config = self.config
        batch_size, _, height, width = images.shape
        scale = _INPUT_SIDE / config.patch_size
        scaled_height, scaled_width = max(1, round(height * scale)), max(1, round(width * scale))
        x = to_preferred_memory_format(self.normalize(images))
        x = F.interpolate(x, [scaled_height, scaled_width], mode="bilinear")
        if scaled_height % 32 or scaled_width % 32:
            x = F.pad(x, (0, -scaled_width % 32, 0, -scaled_height % 32))
        levels, logits = self.dense(x)

        scores = cast_floats(logits, torch.float32).sigmoid_()
        scores = scores.view(batch_size, logits.shape[1], ANCHORS_PER_CELL, -1)
        is_candidate = _select_candidates(scores, levels) & (scores > config.score_thresh)
        image_indices, cell_indices, anchor_indices, labels = is_candidate.nonzero(as_tuple=True)
        scores = scores[image_indices, cell_indices, anchor_indices, labels]

        deltas = cast_floats(self.box_head(levels, image_indices, cell_indices), torch.float32)
        candidate_indices = torch.arange(len(anchor_indices), device=anchor_indices.device)
        deltas = deltas.view(-1, ANCHORS_PER_CELL, 4)[candidate_indices, anchor_indices]
        cell_levels, cell_offsets = self._get_cell_layout(levels)
        anchors = self.anchors[cell_levels[cell_indices], anchor_indices]
        boxes = self.decode_boxes(deltas, anchors + cell_offsets[cell_indices])
        boxes[:, 0::2].clamp_(0, scaled_width).mul_(width / scaled_width)
        boxes[:, 1::2].clamp_(0, scaled_height).mul_(height / scaled_height)

        class_count = logits.shape[2] // ANCHORS_PER_CELL
        group_ids = image_indices * class_count + labels
        nms_thresh = DEFAULT_NMS_THRESH if config.nms_thresh is None else config.nms_thresh
        detections = {"boxes": boxes, "scores": scores, "labels": labels}
        return apply_batch_nms(detections, boxes, image_indices, group_ids, batch_size, nms_thresh)

    def quantize(self) -> None:
        """Convert to int8 in place. The heads read int8, so all pyramid levels share one scale."""
        dense = self.dense
        inner_layers = set(dense.output_convs)
        for layer in self.modules():
            if type(layer) is FusedResNetBlock:
                inner_layers.update(layer.modules())
        has_int8_output: dict[nn.Module, bool] = {
            layer: layer.activation == "relu" or layer in inner_layers
            for layer in self.modules()
            if isinstance(layer, FusedConv)
        }
        level_consumers = dense.class_head[0], dense.p6, self.box_head.layers[0]
        shared_scales = [(conv, "output") for conv in dense.output_convs]
        shared_scales += [(conv, "input") for conv in level_consumers]
        quantize_network(self, has_int8_output, shared_scales)

    def _get_cell_layout(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each pyramid cell's level index, and its (x, y, x, y) in the resized image."""
        key = levels[0].shape[2:]
        if key not in self._cell_layouts:
            level_indices, positions = [], []
            for index, (level, stride) in enumerate(zip(levels, _LEVEL_STRIDES, strict=True)):
                y = _compute_anchor_positions(level.shape[2], stride)
                x = _compute_anchor_positions(level.shape[3], stride)
                positions.append(torch.cartesian_prod(y, x))
                level_indices.append(torch.full((len(y) * len(x),), index))
            offsets = torch.cat(positions).flip(1).repeat(1, 2)
            cell_levels = torch.cat(level_indices).to(self.anchors.device)
            self._cell_layouts[key] = cell_levels, offsets.to(self.anchors)
        return self._cell_layouts[key]


def _compute_anchor_positions(cell_count: int, stride: int) -> Tensor:
    """Return the anchor positions along one axis of a level, in pixels of the resized image.

    torchvision spaces anchors by floor(800 / cell_count), so on the coarsest levels they drift from
    their cells, and the weights expect that. A larger input gets the mean drift everywhere.
    """
    standard_cell_count = math.ceil(_INPUT_SIDE / stride)
    drift_per_cell = stride - _INPUT_SIDE // standard_cell_count
    indices = torch.arange(cell_count, dtype=torch.float32)
    if cell_count <= standard_cell_count:
        return indices * stride - drift_per_cell * indices
    return indices * stride - drift_per_cell * (standard_cell_count - 1) / 2


def _select_candidates(scores: Tensor, levels: list[Tensor]) -> Tensor:
    """Mask the N x cells x anchors x classes `scores` that are confident or in a level's top k."""
    area_ratio = levels[0].shape[2:].numel() * (_LEVEL_STRIDES[0] / _INPUT_SIDE) ** 2
    top_k = round(_TOP_K_PER_LEVEL * max(1, area_ratio))
    masks = []
    for level_scores in scores.split([level.shape[2:].numel() for level in levels], dim=1):
        flat_scores = level_scores.flatten(1)
        top_scores = flat_scores.topk(min(top_k, flat_scores.shape[1]), sorted=False).values
        thresholds = top_scores.amin(dim=1).clamp(max=_CONFIDENT_SCORE)
        masks.append(level_scores >= thresholds.view(-1, 1, 1, 1))
    return torch.cat(masks, dim=1)


class _DenseLayers(nn.Module):
    """The layers that run on every cell: the backbone, the pyramid and the class head."""

    def __init__(self, network: RetinaNet) -> None:
        super().__init__()
        pyramid, head = network.backbone.fpn, network.head.classification_head
        self.body = fuse_layers(network.backbone.body)
        self.lateral_convs = nn.ModuleList(FusedConv(block[0]) for block in pyramid.inner_blocks)
        self.output_convs = nn.ModuleList(FusedConv(block[0]) for block in pyramid.layer_blocks)
        self.p6 = FusedConv(pyramid.extra_blocks.p6)
        self.p7 = FusedConv(pyramid.extra_blocks.p7)
        tower = (FusedConv(layer[0], activation="relu") for layer in head.conv)
        self.class_head = nn.Sequential(*tower, FusedConv(head.cls_logits))

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the pyramid levels, finest first, and N x cells x (anchors * classes) logits."""
        levels: list[Tensor] = []
        top_down = None
        for index, features in reversed(list(enumerate(self.body(x).values()))):
            if top_down is not None:
                top_down = F.interpolate(top_down, features.shape[2:], mode="nearest")
            top_down = self.lateral_convs[index](features, top_down)
            levels.insert(0, self.output_convs[index](top_down))
        levels.append(self.p6(levels[-1]))
        levels.append(self.p7(levels[-1].relu()))
        logits = [self.class_head(level).permute(0, 2, 3, 1).flatten(1, 2) for level in levels]
        return levels, torch.cat(logits, dim=1)


class RetinaNetLearner(Learner):
    """A RetinaNet in training. It can only be fine-tuned."""

    defaults = TrainingDefaults(window_size=400, batch_size=2, lr=1e-4, backbone_lr_scale=0.1)

    @classmethod
    def supports_model(cls, model: Model) -> bool:
        return isinstance(model, RetinaNetModel)

    @classmethod
    def from_model(
        cls, model: RetinaNetModel, fields: ConfigFields, settings: TrainSettings
    ) -> Self:
        config = ModelConfig.parse({**get_inference_fields(model.spec), **fields})
        if config.kind != "boxes":
            raise SettingsError(
                "DeepForest's detectors learn boxes only. For points, leave model unset."
            )
        require_three_bands(config, "DeepForest's detectors")
        weights = {name: tensor.clone() for name, tensor in model.network.state_dict().items()}
        class_count = len(config.label_dict)
        for name in (CLASS_BIAS_NAME, _CLASS_WEIGHT_NAME):
            source = weights[name].unflatten(0, (ANCHORS_PER_CELL, -1)).transpose(0, 1)
            # A new class starts from the mean of the existing classes, not from noise, with the
            # odds divided among the classes.
            target = source.mean(dim=0, keepdim=True).repeat_interleave(class_count, dim=0)
            if name == CLASS_BIAS_NAME:
                target -= math.log(class_count)
            copy_class_weights(source, model.spec.label_dict, target, config.label_dict)
            weights[name] = target.transpose(0, 1).flatten(0, 1).contiguous()
        return cls(RetinaNetModel(config.to_spec(""), weights).network, config)

    def get_backbone_stages(self) -> list[list[nn.Module]]:
        return get_resnet_stages(self.network.backbone.body)

    def forward(self, batch: TrainingBatch) -> Tensor:
        network = self.network
        # A window of any size is scaled by the same factor as a full-size window in prediction.
        scale = _INPUT_SIDE / self.config.patch_size
        side = round(batch.images.shape[-1] * scale)
        network.transform.min_size, network.transform.max_size = (side,), side
        targets = [
            {"boxes": boxes, "labels": labels}
            for boxes, labels in zip(batch.boxes, batch.labels, strict=True)
        ]
        images, targets = network.transform(list(batch.images), targets)
        pixels = to_preferred_memory_format(images.tensors)
        levels = list(network.backbone(pixels).values())
        outputs = cast_floats(network.head(levels), torch.float32)
        # Anchors get the data type of the features, and 16 bits would move them by whole pixels.
        with torch.autocast(pixels.device.type, enabled=False):
            anchors = network.anchor_generator(images, [level[:1, :1].float() for level in levels])
            matches = [
                self._match_anchors(image_anchors, target["boxes"], ignore_mask, side)
                for image_anchors, target, ignore_mask in zip(
                    anchors, targets, batch.ignore_masks, strict=True
                )
            ]
            losses = network.head.compute_loss(targets, outputs, anchors, matches)
        return losses["classification"] + losses["bbox_regression"]

    def _match_anchors(
        self, anchors: Tensor, boxes: Tensor, ignore_mask: Tensor, side: int
    ) -> Tensor:
        """Return the index of each anchor's box, in an image resized to `side` pixels.

        An unmatched anchor is background, unless its center lies in `ignore_mask`.
        """
        matcher = self.network.proposal_matcher
        background, ignored = matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS
        if len(boxes):
            matches = matcher(box_iou(boxes, anchors))
        else:
            matches = torch.full((len(anchors),), background, device=anchors.device)
        centers = (anchors[:, :2] + anchors[:, 2:]) / 2 * len(ignore_mask) / side
        x, y = centers.long().clamp(0, len(ignore_mask) - 1).T
        return matches.masked_fill((matches == background) & ignore_mask[y, x], ignored)
