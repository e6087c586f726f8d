"""Fixtures for DeepForest's detector."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet50
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from tests import scenes


@pytest.fixture(scope="session")
def stock_retinanet():
    """torchvision's RetinaNet as DeepForest builds it, with random weights that detect boxes."""
    torch.manual_seed(0)
    layers = {"layer2": "0", "layer3": "1", "layer4": "2"}
    body = resnet50(norm_layer=FrozenBatchNorm2d)
    backbone = BackboneWithFPN(body, layers, [512, 1024, 2048], 256, LastLevelP6P7(256, 256))
    network = RetinaNet(backbone, 1, score_thresh=0.1, nms_thresh=0.05).eval().requires_grad_(False)
    for layer in body.modules():
        if isinstance(layer, FrozenBatchNorm2d):
            layer.weight.uniform_(0.3, 0.9)
            layer.bias.normal_(0, 0.1)
            layer.running_mean.normal_(0, 0.1)
    for name, weight in network.head.named_parameters():
        if name.endswith("weight"):
            weight *= 3
    head = network.head.classification_head
    head.cls_logits.bias.zero_()
    image = (
        torch.from_numpy(scenes.draw_boxes(scenes.generate_boxes(0, 5, 160, 160), 160, 160)) / 255
    )
    logits = head(list(backbone(network.transform.normalize(image)[None]).values()))
    head.cls_logits.weight /= logits.std()
    head.cls_logits.bias -= logits.quantile(0.99) / logits.std() + 2.2  # A score of 0.1.
    return network


@pytest.fixture(scope="session")
def deepforest_directory(stock_retinanet, tmp_path_factory):
    """A directory with `stock_retinanet` in the format of DeepForest's hub repositories."""
    directory = tmp_path_factory.mktemp("livestock")
    save_file(
        {f"model.{k}": v for k, v in stock_retinanet.state_dict().items()},
        directory / "model.safetensors",
    )
    (directory / "config.json").write_text(
        json.dumps({"label_dict": {"Livestock": 0}, "num_classes": 1})
    )
    return directory
