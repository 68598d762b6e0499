"""Linear layers for inference on a CPU, with their weights in the layout that oneDNN multiplies."""

import torch
from torch import Tensor, nn


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach()), layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.packed, self.bias, "none", [], "")


def pack_linear_layers(model: nn.Module) -> None:
    """Replaces a model's bfloat16 linear layers on the CPU, which rearrange their weights at each call.

    The new layers have no `weight` and no gradient, and cannot move to another device. Other layers stay.

    Args:
        model: It is changed in place.

    Example:
        >>> pack_linear_layers(model := nn.Sequential(nn.Linear(8, 4)).bfloat16())
    """
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.weight.is_cpu and child.weight.dtype == torch.bfloat16:
                setattr(parent, name, _PackedLinear(child))
