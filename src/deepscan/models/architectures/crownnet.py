"""CrownNet, the architecture of crowns-v1: three ResNet-18 stages, a pyramid and a heatmap head."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from deepscan.cache_keys import CacheKey
from deepscan.errors import ModelError
from deepscan.models.accelerate.tensor_formats import cast_floats, to_preferred_memory_format
from deepscan.models.architectures.heatmap import (
    Conv,
    HeatmapLearner,
    HeatmapModel,
    HeatmapOptions,
    add_upsampled,
    count_output_channels,
)
from deepscan.models.architectures.resnet import is_resnet_weights
from deepscan.models.config import DEFAULT_BACKBONE
from deepscan.models.learner import TrainingDefaults
from deepscan.models.preprocessing import Normalize, apply_binomial_blur

_BATCH_NORM_EPS = 1e-5


class CrownNetOptions(HeatmapOptions):
    """The `network` section of a CrownNet's `config.json`."""

    #: The channels of the backbone stages, at strides 4, 8 and 16.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (64, 128, 256)
    #: The channels of the pyramid levels, at the same strides.
    pyramid_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 64, 96)


class BasicBlock(nn.Module):
    """ResNet's basic block, with batch norm folded into the convolutions before training."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.first = Conv(in_channels, out_channels, stride=stride)
        self.second = Conv(out_channels, out_channels)
        self.shortcut = (
            Conv(in_channels, out_channels, 1, stride=stride, relu=False) if stride > 1 else None
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), self.shortcut(x) if self.shortcut else x)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "Block", {"first": self.first, "second": self.second, "shortcut": self.shortcut}
        )


class CrownNet(nn.Module):
    """The network. `heatmap` describes its input and output."""

    def __init__(
        self, band_count: int, class_count: int, options: CrownNetOptions | None = None
    ) -> None:
        super().__init__()
        options = options or CrownNetOptions()
        widths = options.widths
        fine, middle, coarse = options.pyramid_widths
        self.normalize = Normalize.from_band_count(band_count)
        self.stem = Conv(band_count, widths[0], 7, stride=2)
        in_widths, strides = (widths[0], *widths[:-1]), (1, 2, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(in_width, width, stride), BasicBlock(width, width))
            for in_width, width, stride in zip(in_widths, widths, strides, strict=True)
        )
        self.lateral = nn.ModuleList(
            Conv(width, pyramid_width, 1, norm=True)
            for width, pyramid_width in zip(widths, options.pyramid_widths, strict=True)
        )
        self.coarse = nn.Sequential(
            Conv(coarse, coarse, norm=True), Conv(coarse, middle, dilation=2, norm=True)
        )
        self.middle = nn.Sequential(
            Conv(middle, middle, norm=True),
            Conv(middle, middle, norm=True),
            Conv(middle, fine, 1, norm=True),
        )
        self.fine = Conv(fine, fine, norm=True)
        self.head = Conv(fine, count_output_channels(class_count), relu=False)

    def forward(self, images: Tensor) -> Tensor:
        # Resampling removes the highest frequencies. Without the blur, counts would depend on
        # whether a raster needed resampling.
        x = to_preferred_memory_format(self.normalize(apply_binomial_blur(images)))
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        levels = []
        for stage, lateral in zip(self.stages, self.lateral, strict=True):
            x = stage(x)
            levels.append(lateral(x))
        x = self.middle(add_upsampled(levels[1], self.coarse(levels[2])))
        x = self.fine(add_upsampled(levels[0], x))
        # In 16 bits, adjacent cells get equal logits, and one peak becomes two.
        with torch.autocast(x.device.type, enabled=False):
            return self.head(cast_floats(x, torch.float32))

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "CrownNet",
            {
                "normalise": self.normalize,
                "stem": self.stem,
                "stages": self.stages,
                "lateral": self.lateral,
                "coarse": self.coarse,
                "middle": self.middle,
                "fine": self.fine,
                "head": self.head,
            },
        )


class CrownNetModel(HeatmapModel):
    """A CrownNet for prediction."""

    network_class = CrownNet
    options_class = CrownNetOptions

    def get_cache_key(self) -> CacheKey:
        attributes = {"spec": self.spec, "network": self.network, **self.get_non_default_options()}
        return CacheKey("CrownNetModel", attributes)


class CrownNetLearner(HeatmapLearner):
    """A CrownNet in training."""

    model_class = CrownNetModel
    defaults = TrainingDefaults(window_size=160, batch_size=8, lr=1e-3, backbone_lr_scale=0.05)
    backbone_description = "a ResNet-18"
    input_weight_name = "stem.conv.weight"
    window_fields: ClassVar = {"patch_size": 768}

    @classmethod
    def supports_backbone(cls, weights: Mapping[str, Tensor]) -> bool:
        return is_resnet_weights(weights)

    @classmethod
    def convert_backbone(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return convert_resnet_weights(weights)

    def get_backbone_stages(self) -> list[list[nn.Module]]:
        first_stage, *later_stages = self.network.stages
        return [[self.network.stem, first_stage], *([stage] for stage in later_stages)]


def convert_resnet_weights(resnet_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a ResNet-18's weights to those of `CrownNet`'s stem and stages.

    Batch norm is folded into the convolutions. That freezes its statistics, which small batches
    need, and makes each step cheaper.

    Raises:
        ModelError: The weights are those of a deeper ResNet.
    """
    if "layer1.0.conv3.weight" in resnet_weights or "layer1.2.conv1.weight" in resnet_weights:
        raise ModelError(
            f"A new detector needs a ResNet-18 as backbone, such as {DEFAULT_BACKBONE}."
        )
    source_layers = {"stem": ("conv1", "bn1")}
    for stage in range(3):
        for block in range(2):
            target, source = f"stages.{stage}.{block}", f"layer{stage + 1}.{block}"
            source_layers[f"{target}.first"] = f"{source}.conv1", f"{source}.bn1"
            source_layers[f"{target}.second"] = f"{source}.conv2", f"{source}.bn2"
            if stage > 0 and block == 0:
                downsample = f"{source}.downsample"
                source_layers[f"{target}.shortcut"] = f"{downsample}.0", f"{downsample}.1"

    weights: dict[str, Tensor] = {}
    for target, (conv, norm) in source_layers.items():
        weight, bias = fuse_conv_bn_weights(
            conv_w=resnet_weights[f"{conv}.weight"],
            conv_b=None,
            bn_rm=resnet_weights[f"{norm}.running_mean"],
            bn_rv=resnet_weights[f"{norm}.running_var"],
            bn_eps=_BATCH_NORM_EPS,
            bn_w=resnet_weights[f"{norm}.weight"],
            bn_b=resnet_weights[f"{norm}.bias"],
        )
        weights[f"{target}.conv.weight"] = weight.detach()
        weights[f"{target}.conv.bias"] = bias.detach()
    return weights
