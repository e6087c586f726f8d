"""Fuse each convolution with its batch norm, residual sum and activation, without compiling."""

import copy
from collections.abc import Container
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from deepscan.models.accelerate import onednn
from deepscan.models.accelerate.tensor_formats import get_memory_format, to_preferred_memory_format

#: The activation layers that `fuse_layers` fuses into a convolution, with oneDNN's names for them.
_FUSIBLE_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "swish"}


class FusedConv(nn.Module):
    """Computes `activation(norm(conv(x)) + residual)`, for inference only.

    On an x86 CPU that is one oneDNN kernel, whose packed weights are cached.

    Args:
        conv: A convolution with numeric zero padding.
        norm: A batch norm, whose running statistics are folded into the weights, or `None`.
        activation: "relu", "gelu", "swish" or "none".
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, norm: Any = None, activation: str = "none") -> None:
        super().__init__()
        weight = conv.weight.detach().float()
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach().float()
        if norm is not None:
            weight, bias = fuse_conv_bn_weights(
                weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", bias.detach())
        padding = cast(tuple[int, int], conv.padding)
        self.geometry = onednn.ConvGeometry(conv.stride, padding, conv.dilation, conv.groups)
        self.activation = activation
        self._packed_weights = onednn.PackedWeightCache()

    def convert_input(self, x: Tensor) -> Tensor:
        """Cast `x` to the dtype of the weights."""
        return x.to(self.weight.dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve the N x C x H x W tensor `x`. The result may overwrite `residual`."""
        x = to_preferred_memory_format(self.convert_input(x))
        if not (x.is_cpu and onednn.supports_fused_conv(x.dtype)):
            return onednn.apply_reference_conv(
                x, self.weight, self.bias, self.geometry, self.activation, residual
            )
        packed_weight = self._packed_weights.get_or_pack(
            x.shape, lambda: onednn.pack_weight(self.weight, self.geometry, x.shape)
        )
        return onednn.apply_fused_conv(
            x, packed_weight, self.bias, self.geometry, self.activation, residual
        )


class FusedResNetBlock(nn.Module):
    """A torchvision ResNet block, rebuilt from `FusedConv` layers.

    Args:
        block: The block whose weights are used.
        inplace: The output may overwrite the input, because no other layer reads it.
    """

    def __init__(self, block: BasicBlock | Bottleneck, inplace: bool) -> None:
        super().__init__()
        conv_count = 3 if isinstance(block, Bottleneck) else 2
        convs = [
            FusedConv(getattr(block, f"conv{number}"), getattr(block, f"bn{number}"), "relu")
            for number in range(1, conv_count + 1)
        ]
        self.output_conv = convs[-1]
        self.hidden_convs = nn.Sequential(*convs[:-1])
        self.shortcut = FusedConv(*block.downsample) if block.downsample else None
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        if self.shortcut is not None:
            residual = self.shortcut(x)
        else:
            residual = x if self.inplace else x.clone()
        return self.output_conv(self.hidden_convs(x), residual)


def build_fused_copy(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return a fused copy of `module` on `device` in `dtype`. The caller must cast its inputs."""
    fused = fuse_layers(copy_for_inference(module))
    return fused.to(memory_format=get_memory_format(device)).to(device, dtype)


def fuse_layers(module: nn.Module) -> nn.Module:
    """Replace convolutions with `FusedConv` layers, in place and recursively.

    Only containers whose execution order is known are changed: `nn.Sequential` and torchvision's
    ResNets.

    Args:
        module: A result of `copy_for_inference`. Move and cast it only after it is fused.

    Returns:
        `module`.
    """
    is_detector_backbone = type(module).__name__ == "IntermediateLayerGetter"
    if is_detector_backbone or type(module) in (nn.Sequential, Conv2dNormActivation, ResNet):
        layers: Any = module._modules
        names = list(layers)
        returned_names = getattr(module, "return_layers", {})
        for index, name in enumerate(names):
            layer = layers[name]
            if type(layer) in (BasicBlock, Bottleneck) and _is_batch_norm(layer.bn1):
                # Inside a stage, no other layer reads a block's input.
                layers[name] = FusedResNetBlock(layer, inplace=index > 0 and not returned_names)
            elif _is_fusible_conv(layer):
                _fuse_conv(layers, names[index:], returned_names)
    for child in module.children():
        fuse_layers(child)
    return module


def _fuse_conv(layers: dict[str, Any], names: list[str], returned_names: Container[str]) -> None:
    """Fuse a convolution with a batch norm and an activation that follow it, if there are any.

    Args:
        layers: The children of a container. The absorbed layers become `nn.Identity`.
        names: The name of the convolution, then those of the later layers, in execution order.
        returned_names: The layers whose output the container returns. No later layer is fused
            into one of them, since that would change its output.
    """
    fused_count = 1

    def get_next_layer() -> nn.Module | None:
        if fused_count == len(names) or names[fused_count - 1] in returned_names:
            return None
        return layers[names[fused_count]]

    norm = None
    if _is_batch_norm(get_next_layer()):
        norm = get_next_layer()
        fused_count += 1
    activation = _FUSIBLE_ACTIVATIONS.get(type(get_next_layer()), "none")
    if activation != "none":
        fused_count += 1
    layers[names[0]] = FusedConv(layers[names[0]], norm, activation)
    for name in names[1:fused_count]:
        layers[name] = nn.Identity()


def _is_batch_norm(layer: Any) -> bool:
    return type(layer) in (nn.BatchNorm2d, FrozenBatchNorm2d) and layer.running_mean is not None


def _is_fusible_conv(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def copy_for_inference(module: nn.Module) -> Any:
    """Return a copy in eval mode that can be moved, cast and fused without changing `module`.

    The copy shares the storage of the parameters. It also shares public data attributes, which
    may be large or impossible to copy.
    """
    memo: dict[int, object] = {}  # `deepcopy` substitutes these objects instead of copying.
    for layer in module.modules():
        for name, value in vars(layer).items():
            if not (name.startswith("_") or callable(value) or _contains_callables(value)):
                memo[id(value)] = value
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    return copy.deepcopy(module, memo).eval()


def _contains_callables(value: object) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list | tuple) and any(map(callable, items))
