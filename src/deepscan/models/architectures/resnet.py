"""The ResNet crop classifier: torchvision's network, at any depth."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from deepscan.errors import SettingsError
from deepscan.models.accelerate.tensor_formats import to_preferred_memory_format
from deepscan.models.base import Model, ModelSpec, TrainingBatch
from deepscan.models.classifier import CropClassifier, CropConfig
from deepscan.models.config import DEFAULT_BACKBONE, ModelConfig
from deepscan.models.learner import (
    ConfigFields,
    Learner,
    TrainingDefaults,
    copy_class_weights,
    require_three_bands,
)
from deepscan.models.preprocessing import Normalize
from deepscan.settings.training import TrainSettings


def is_resnet_weights(weights: Mapping[str, Tensor]) -> bool:
    """Return whether `weights` are those of a ResNet from torchvision or timm."""
    return {"conv1.weight", "layer3.1.conv2.weight", "fc.weight"} <= weights.keys()


def get_resnet_stages(resnet: Any) -> list[list[nn.Module]]:
    """Return the layers of each stage of a ResNet. The first stage includes the stem."""
    first_stage = [resnet.conv1, resnet.bn1, resnet.layer1]
    return [first_stage, [resnet.layer2], [resnet.layer3], [resnet.layer4]]


def build_resnet_classifier(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    size: Sequence[int] = CropConfig.size,
    expand: int = CropConfig.expand,
    interpolation: str = CropConfig.interpolation,
    normalise: Mapping[str, Sequence[float]] | None = None,
) -> CropClassifier:
    """Build a classifier with the depth and the class count of `weights`.

    The names of the parameters after `weights` are keys in the `network` section of `config.json`.
    `size`, `expand` and `interpolation` are the fields of `CropConfig`. `normalise` has each band's
    `mean` and `std`, if they are not ImageNet's.
    """
    block_class = Bottleneck if "layer1.0.conv3.weight" in weights else BasicBlock
    depths = [
        len({name.split(".")[1] for name in weights if name.startswith(f"layer{stage}.")})
        for stage in range(1, 5)
    ]
    with torch.device("meta"):
        network = ResNet(block_class, depths, num_classes=len(weights["fc.weight"]))
    network.load_state_dict(weights, assign=True)
    return CropClassifier(
        replace(spec, thread_safe=True),
        network.float().eval(),
        Normalize(**(normalise or {})),
        CropConfig(size, expand, interpolation),
    )


class ResNetClassifierLearner(Learner):
    """A ResNet crop classifier in training."""

    defaults = TrainingDefaults(window_size=128, batch_size=16, lr=1e-3, backbone_lr_scale=0.3)
    backbone_description = f"a ResNet such as {DEFAULT_BACKBONE}"

    def __init__(self, network: nn.Module, config: ModelConfig) -> None:
        super().__init__(network, config)
        self.normalize = Normalize(**config.network.get("normalise", {}))

    @classmethod
    def supports_backbone(cls, weights: Mapping[str, Tensor]) -> bool:
        return is_resnet_weights(weights)

    @classmethod
    def from_backbone(
        cls, weights: Mapping[str, Tensor], fields: ConfigFields, settings: TrainSettings
    ) -> Self:
        side = settings.window_size or cls.defaults.window_size
        config = ModelConfig.parse({"network": CropConfig((side, side)).to_config(), **fields})
        return cls._from_weights(weights, {}, config)

    @classmethod
    def supports_model(cls, model: Model) -> bool:
        return isinstance(model, CropClassifier) and "fc.weight" in model.network.state_dict()

    @classmethod
    def from_model(
        cls, model: CropClassifier, fields: ConfigFields, settings: TrainSettings
    ) -> Self:
        options = model.get_network_options()
        if settings.window_size:
            options["size"] = (settings.window_size, settings.window_size)
        config = ModelConfig.parse({"network": options, **fields})
        return cls._from_weights(model.network.state_dict(), model.spec.label_dict, config)

    @classmethod
    def _from_weights(
        cls, source: Mapping[str, Tensor], source_label_dict: Mapping[str, int], config: ModelConfig
    ) -> Self:
        """Copy `source`, with a new last layer for the classes of `config`."""
        require_three_bands(config, "Crop classifiers")
        if len(config.label_dict) < 2:
            (class_name,) = config.label_dict
            raise SettingsError(
                f"A classifier needs two classes or more, and every label is {class_name}. "
                "If the classes are in another column, name it as label_column."
            )
        weights = {name: tensor.clone() for name, tensor in source.items()}
        for name in ("fc.weight", "fc.bias"):
            weights[name] = torch.zeros(len(config.label_dict), *source[name].shape[1:])
            copy_class_weights(source[name], source_label_dict, weights[name], config.label_dict)
        return cls(build_resnet_classifier(config.to_spec(""), weights).network, config)

    def get_backbone_stages(self) -> list[list[nn.Module]]:
        return get_resnet_stages(self.network)

    def forward(self, batch: TrainingBatch) -> Tensor:
        images = to_preferred_memory_format(self.normalize(batch.images))
        return F.cross_entropy(self.network(images), torch.cat(batch.labels), label_smoothing=0.05)
