"""Convolution layers of timm's checkpoints as ONNX nodes."""

from collections.abc import Mapping

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.onnx_runtime import GraphBuilder

_BATCH_NORM_EPSILON = np.float32(1e-5)


def add_folded_convolution(
    graph: GraphBuilder,
    tensors: Mapping[str, Array],
    inputs: str,
    convolution: str,
    batch_norm: str,
    stride: int,
    is_depthwise: bool = False,
) -> str:
    """Add the layer `convolution` with the layer `batch_norm` folded into it, and return the name of its output."""
    scale = tensors[f"{batch_norm}.weight"] / np.sqrt(tensors[f"{batch_norm}.running_var"] + _BATCH_NORM_EPSILON)
    weight = tensors[f"{convolution}.weight"] * scale[:, None, None, None]
    bias = tensors[f"{batch_norm}.bias"] - tensors[f"{batch_norm}.running_mean"] * scale
    padding = weight.shape[2] // 2
    group_count = len(weight) if is_depthwise else 1
    return graph.add_node("Conv", inputs, weight, bias, strides=[stride, stride], pads=[padding] * 4, group=group_count)
