"""A complete architecture in one module, for the registry tests."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from deepscan.models.architectures.heatmap import (
    STRIDE,
    Conv,
    HeatmapLearner,
    HeatmapModel,
    HeatmapOptions,
    count_output_channels,
)
from deepscan.models.learner import TrainingDefaults


class TinyOptions(HeatmapOptions):
    width: PositiveInt = 8


class TinyNetwork(nn.Module):
    def __init__(self, band_count, class_count, options):
        super().__init__()
        self.stem = Conv(band_count, options.width, 5, stride=STRIDE)
        self.head = Conv(options.width, count_output_channels(class_count), 7, relu=False)

    def forward(self, images):
        return self.head(self.stem(images).float())


class TinyModel(HeatmapModel):
    network_class = TinyNetwork
    options_class = TinyOptions


class TinyLearner(HeatmapLearner):
    model_class = TinyModel
    defaults = TrainingDefaults(window_size=64, batch_size=4, lr=0.02, backbone_lr_scale=0.1)
    backbone_description = "a tiny stem"
    input_weight_name = "stem.conv.weight"
    window_fields: ClassVar = {"patch_size": 128}

    @classmethod
    def supports_backbone(cls, weights):
        return "tiny_stem" in weights

    @classmethod
    def convert_backbone(cls, weights):
        return {"stem.conv.weight": weights["tiny_stem"]}

    def get_backbone_stages(self):
        return [[self.network.stem]]
