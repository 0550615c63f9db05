"""MobileNetV4-Conv-S ("MobileNetV4: Universal Models for the Mobile Ecosystem") as ONNX nodes, from timm's weights."""

from collections.abc import Mapping

from segsprout.core.arrays import Array
from segsprout.features.convolution import add_folded_convolution
from segsprout.features.onnx_runtime import IMAGENET_MEAN, IMAGENET_STD, GraphBuilder
from segsprout.features.weights import Checkpoint

CHECKPOINT = Checkpoint(
    repository="timm/mobilenetv4_conv_small.e2400_r224_in1k",
    revision="331fb803779522b685cf942e15f914fb6741c1eb",
    sha256="7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
)
STAGE_STRIDES = (4, 8, 16, 32, 32)
"""Cell (i, j) of a stage's output is centered on the pixel (stride × i, stride × j)."""
_BLOCK_COUNTS = (2, 2, 6, 6, 1)


def add_mobilenet(graph: GraphBuilder, tensors: Mapping[str, Array], rgb: str) -> list[str]:
    """Add the network for the (N, 3, H, W) tensor `rgb`, whose values run from 0 to 255.

    Returns the names of the five stages' outputs, which have 32, 64, 96, 128 and 960 channels.
    """
    x = graph.add_node("Sub", rgb, IMAGENET_MEAN[:, None, None])
    x = graph.add_node("Mul", x, 1 / IMAGENET_STD[:, None, None])
    x = graph.add_node("Relu", add_folded_convolution(graph, tensors, x, "conv_stem", "bn1", stride=2))
    outputs = []
    input_stride = 2
    for stage, (output_stride, block_count) in enumerate(zip(STAGE_STRIDES, _BLOCK_COUNTS, strict=True)):
        for block_index in range(block_count):
            block = f"blocks.{stage}.{block_index}"
            stride = output_stride // input_stride
            if f"{block}.conv.weight" in tensors:
                x = add_folded_convolution(graph, tensors, x, f"{block}.conv", f"{block}.bn1", stride)
                x = graph.add_node("Relu", x)
            else:
                x = _add_inverted_bottleneck(graph, tensors, x, block, stride)
            input_stride = output_stride
        outputs.append(x)
    return outputs


def _add_inverted_bottleneck(
    graph: GraphBuilder, tensors: Mapping[str, Array], inputs: str, block: str, stride: int
) -> str:
    """Add a universal inverted bottleneck. Both of its depthwise layers are optional, and the second has the stride."""
    x = inputs
    for layer in ("dw_start", "pw_exp", "dw_mid", "pw_proj"):
        prefix = f"{block}.{layer}"
        if f"{prefix}.conv.weight" not in tensors:
            continue
        layer_stride = stride if layer == "dw_mid" else 1
        x = add_folded_convolution(
            graph, tensors, x, f"{prefix}.conv", f"{prefix}.bn", layer_stride, is_depthwise=layer.startswith("dw")
        )
        if layer in ("pw_exp", "dw_mid"):
            x = graph.add_node("Relu", x)
    return graph.add_node("Add", x, inputs) if stride == 1 else x
