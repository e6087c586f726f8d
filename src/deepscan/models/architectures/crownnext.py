"""CrownNeXt, the architecture of crowns-v2: three ConvNeXt stages, a pyramid and a heatmap head.

The stages are those of ConvNeXt-Atto. The pyramid has an extra level at stride 32 for large crowns.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.cache_keys import CacheKey
from deepscan.errors import ModelError
from deepscan.models.accelerate.fusion import FusedConv
from deepscan.models.accelerate.int8 import quantize_network
from deepscan.models.accelerate.onednn import DepthwiseConv
from deepscan.models.accelerate.tensor_formats import (
    cast_floats,
    get_memory_format,
    to_preferred_memory_format,
)
from deepscan.models.architectures.heatmap import (
    CLASS_CHANNELS,
    STRIDE,
    Conv,
    HeatmapLearner,
    HeatmapModel,
    HeatmapOptions,
    add_upsampled,
    count_output_channels,
)
from deepscan.models.base import InferenceConfig, ModelSpec
from deepscan.models.learner import TrainingDefaults
from deepscan.models.muon import Muon
from deepscan.models.preprocessing import Normalize, apply_binomial_blur
from deepscan.settings.base import PositiveNumber

_BACKBONE_HUB_ID = "timm/convnext_atto.d2_in1k"
#: Class logits start near zero when a model is fine-tuned. This gain makes them converge faster.
_CLASS_LOGIT_GAIN = 8
#: `x * sigmoid(_SWISH_BETA * x)` is within 0.02 of GELU.
_SWISH_BETA = 1.702


class CrownNeXtOptions(HeatmapOptions):
    """The `network` section of a CrownNeXt's `config.json`."""

    #: The raw heatmap seldom exceeds 0.7. This default spreads the scores over [0, 1].
    calibration: tuple[PositiveNumber, float] = (2.7, 0.2)
    #: The channels of the backbone stages, at strides 4, 8 and 16.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (40, 80, 160)
    #: The number of blocks in each backbone stage.
    depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 2, 6)
    #: The channels of the pyramid levels, at strides 4, 8 and 16.
    pyramid_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 48, 96)
    #: The channels between the two top-down convolutions at stride 16.
    hidden_width: PositiveInt = 64


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of N x C x H x W."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        pixels, shape = x.permute(0, 2, 3, 1), self.normalized_shape
        # On a CPU, fewer than 64 channels are twice as fast in float32, casts included.
        dtype = torch.float32 if x.is_cpu and shape[0] < 64 else x.dtype
        weight, bias = self.weight.to(dtype), self.bias.to(dtype)
        pixels = F.layer_norm(pixels.to(dtype), shape, weight, bias, self.eps)
        return to_preferred_memory_format(pixels.to(x.dtype).permute(0, 3, 1, 2))

    def get_cache_key(self) -> CacheKey:
        return CacheKey("ChannelNorm", None)


class ConvNeXtBlock(nn.Module):
    """ConvNeXt's block, with timm's attribute names."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw = DepthwiseConv(width, 7)
        self.norm = ChannelNorm(width)
        self.fc1 = nn.Conv2d(width, 4 * width, 1)
        self.fc2 = nn.Conv2d(4 * width, width, 1)
        self.gamma = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.fc2(F.gelu(self.fc1(self.norm(self.conv_dw(x)))))
        return x + residual * self.gamma.to(residual.dtype).view(-1, 1, 1)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "Block",
            {
                "gamma": self.gamma,
                "conv_dw": self.conv_dw,
                "norm": self.norm,
                "fc1": self.fc1,
                "fc2": self.fc2,
            },
        )


class FusedConvNeXtBlock(nn.Module):
    """A `ConvNeXtBlock` in four kernels, for inference. It overwrites its input."""

    def __init__(self, block: ConvNeXtBlock) -> None:
        super().__init__()
        self.conv_dw = FusedConv(block.conv_dw)
        self.norm = block.norm
        self.fc1 = FusedConv(block.fc1, activation="gelu")
        self.fc2 = FusedConv(block.fc2)
        self.fc2.weight = self.fc2.weight * block.gamma.view(-1, 1, 1, 1)
        self.fc2.bias = self.fc2.bias * block.gamma

    def replace_gelu_with_swish(self) -> None:
        """Approximate GELU, which the int8 kernels lack, with a scaled swish."""
        self.fc1.weight = self.fc1.weight * _SWISH_BETA
        self.fc1.bias = self.fc1.bias * _SWISH_BETA
        self.fc1.activation = "swish"
        self.fc2.weight = self.fc2.weight / _SWISH_BETA

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(self.norm(self.conv_dw(x))), x)


class ConvNeXtStage(nn.Module):
    """A strided convolution, blocks, and the norm that the next stage and the pyramid share."""

    def __init__(self, in_channels: int, width: int, depth: int, is_stem: bool) -> None:
        super().__init__()
        stride = STRIDE if is_stem else 2
        self.reduce = nn.Conv2d(in_channels, width, stride, stride)
        self.first_norm = ChannelNorm(width) if is_stem else nn.Identity()
        self.blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))
        self.norm = ChannelNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.first_norm(self.reduce(x))))

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "Stage",
            {
                "reduce": self.reduce,
                "first_norm": self.first_norm,
                "blocks": self.blocks,
                "norm": self.norm,
            },
        )


class CrownNeXt(nn.Module):
    """The network. `heatmap` describes its input and output."""

    def __init__(
        self, band_count: int, class_count: int, options: CrownNeXtOptions | None = None
    ) -> None:
        super().__init__()
        options = options or CrownNeXtOptions()
        widths, hidden = options.widths, options.hidden_width
        fine, middle, coarse = options.pyramid_widths
        self.normalize = Normalize.from_band_count(band_count)
        self.stages = nn.ModuleList(
            ConvNeXtStage(in_channels, widths[index], options.depths[index], is_stem=index == 0)
            for index, in_channels in enumerate((band_count, *widths[:-1]))
        )
        self.lateral = nn.ModuleList(
            Conv(width, pyramid_width, 1, norm=True)
            for width, pyramid_width in zip(widths, options.pyramid_widths, strict=True)
        )
        self.coarsest = nn.Sequential(
            Conv(coarse, coarse, stride=2, norm=True),
            Conv(coarse, coarse, norm=True),
            Conv(coarse, coarse, norm=True),
        )
        self.coarse = nn.Sequential(
            Conv(coarse, hidden, norm=True), Conv(hidden, middle, norm=True)
        )
        self.middle = nn.Sequential(Conv(middle, middle, norm=True), Conv(middle, fine, norm=True))
        self.fine = Conv(fine, fine, norm=True)
        self.head = Conv(fine, count_output_channels(class_count), 1, relu=False)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if height % 16 or width % 16:
            images = F.pad(images, (0, -width % 16, 0, -height % 16))
        dtype = next(self.stages.parameters()).dtype
        x = self.normalize(apply_binomial_blur(images))
        x = x.to(dtype, memory_format=get_memory_format(images.device))
        levels = []
        for stage, lateral in zip(self.stages, self.lateral, strict=True):
            x = stage(x)
            levels.append(lateral(x))
        x = self.coarse(add_upsampled(levels[2], self.coarsest(levels[2])))
        x = self.middle(add_upsampled(levels[1], x))
        x = self.fine(add_upsampled(levels[0], x))
        with torch.autocast(x.device.type, enabled=False):
            output = self.head(cast_floats(x, torch.float32))
        output[:, CLASS_CHANNELS] *= _CLASS_LOGIT_GAIN
        return output[..., : math.ceil(height / STRIDE), : math.ceil(width / STRIDE)]

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "CrownNeXt",
            {
                "normalise": self.normalize,
                "stages": self.stages,
                "lateral": self.lateral,
                "coarsest": self.coarsest,
                "coarse": self.coarse,
                "middle": self.middle,
                "fine": self.fine,
                "head": self.head,
            },
        )


class CrownNeXtModel(HeatmapModel):
    """A CrownNeXt for prediction. With three bands, it also supports int8."""

    network_class = CrownNeXt
    options_class = CrownNeXtOptions
    min_validation_score = 0.01  # Its calibration spreads the scores over a wider range.

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Tensor], **options: object) -> None:
        precisions = ModelSpec.precisions
        if spec.band_count == 3:  # The int8 ranges are calibrated on an RGB test image.
            precisions = (*precisions, "int8")
        super().__init__(replace(spec, precisions=precisions), weights, **options)

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        detector = super().prepare_for_inference(config)
        if config.precision == "int8":
            _quantize(detector.get_submodule("network"))
        return detector

    def fuse_layer(self, layer: nn.Module) -> nn.Module | None:
        if isinstance(layer, ConvNeXtBlock):
            return FusedConvNeXtBlock(layer)
        return super().fuse_layer(layer)

    def get_cache_key(self) -> CacheKey:
        attributes = {"spec": self.spec, "network": self.network, **self.get_non_default_options()}
        return CacheKey("CrownNeXtModel", attributes)


def _quantize(network: Any) -> None:
    """Convert a fused `CrownNeXt` to int8 in place.

    The depthwise layers, the head, and the inputs of every norm and sum stay in float32.
    """
    has_int8_output = dict.fromkeys([*network.lateral, network.fine], False)
    for convs in (network.coarsest, network.coarse, network.middle):
        has_int8_output |= {conv: conv is not convs[-1] for conv in convs}
    for stage in network.stages:
        for block in stage.blocks:
            block.replace_gelu_with_swish()
            has_int8_output |= {block.fc1: True, block.fc2: False}
    quantize_network(network, has_int8_output)


class CrownNeXtLearner(HeatmapLearner):
    """A CrownNeXt in training."""

    model_class = CrownNeXtModel
    defaults = TrainingDefaults(window_size=192, batch_size=6, lr=1e-3, backbone_lr_scale=0.1)
    optimizer_class = Muon
    backbone_description = "a ConvNeXt-Atto"
    input_weight_name = "stages.0.reduce.weight"
    window_fields: ClassVar = {"patch_size": 896, "largest_patch": 896}
    plot_min_steps = 600
    plot_rotate = 0.5
    plot_retain = 0.3

    @classmethod
    def supports_backbone(cls, weights: Mapping[str, Tensor]) -> bool:
        names = {"stem.1.weight", "stages.3.downsample.0.weight", "stages.0.blocks.0.gamma"}
        return names <= weights.keys()

    @classmethod
    def convert_backbone(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take the first three stages of a ConvNeXt-Atto from timm."""
        options = CrownNeXtOptions()
        if len(weights["stem.1.weight"]) != options.widths[0]:
            raise ModelError(
                f"A new detector needs a ConvNeXt-Atto as backbone, such as {_BACKBONE_HUB_ID}."
            )
        converted = {}
        source_layers = {"stages.0.first_norm": "stem.1"}
        for stage_index, depth in enumerate(options.depths):
            stage = f"stages.{stage_index}"
            source_layers[f"{stage}.reduce"] = f"{stage}.downsample.1" if stage_index else "stem.0"
            source_layers[f"{stage}.norm"] = f"stages.{stage_index + 1}.downsample.0"
            for block_index in range(depth):
                block = f"{stage}.blocks.{block_index}"
                converted[f"{block}.gamma"] = weights[f"{block}.gamma"]
                for layer in ("conv_dw", "norm", "mlp.fc1", "mlp.fc2"):
                    source_layers[f"{block}.{layer.removeprefix('mlp.')}"] = f"{block}.{layer}"
        for target, source in source_layers.items():
            converted[f"{target}.weight"] = weights[f"{source}.weight"]
            converted[f"{target}.bias"] = weights[f"{source}.bias"]
        return converted

    def get_backbone_stages(self) -> list[list[nn.Module]]:
        return [[stage] for stage in self.network.stages]

    def get_low_lr_parameters(self) -> list[Tensor]:
        # Most weights of a spatial filter are smaller than one step at the backbone's rate.
        parameters: list[Tensor] = [
            layer.weight for layer in self.network.modules() if isinstance(layer, DepthwiseConv)
        ]
        if not self.config.bands:  # For other bands than RGB, the stem has to adapt.
            parameters.append(self.network.stages[0].reduce.weight)
        return parameters
