"""ImageNet ResNets ("Deep Residual Learning for Image Recognition") as ONNX graphs, from timm's checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.convolution import add_folded_convolution
from segsprout.features.onnx_runtime import IMAGENET_MEAN, IMAGENET_STD, GraphBuilder, Runtime
from segsprout.features.weights import Checkpoint

CHECKPOINTS = {
    18: Checkpoint(
        repository="timm/resnet18.a1_in1k",
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    50: Checkpoint(
        repository="timm/resnet50.a1_in1k",
        revision="767268603ca0cb0bfe326fa87277f19c419566ef",
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


def normalize_imagenet(pixels: Array) -> Array:
    """Standardize (..., 3) RGB values from 0 to 255 by ImageNet's mean and standard deviation. Returns float32."""
    return np.asarray((pixels - IMAGENET_MEAN) / IMAGENET_STD, np.float32)


@dataclass(frozen=True)
class ResNet:
    """A ResNet whose `depth` is a key of `CHECKPOINTS`, truncated after `stage_count` of its four stages."""

    runtime: Runtime
    depth: int = 18
    stage_count: int = 4

    def compute_feature_maps(self, images: Array) -> list[Array]:
        """Run (B, H, W, 3) images from `normalize_imagenet` through the network, on the calling thread.

        Returns the non-negative (B, D, h, w) float32 output of each stage.
        """
        build_graph = partial(build_resnet_graph, stage_count=self.stage_count)
        session = self.runtime.get_session(CHECKPOINTS[self.depth], f"stages-{self.stage_count}", build_graph)
        return list(session.run(None, {"images": images}))


def build_resnet_graph(tensors: Mapping[str, Array], stage_count: int) -> bytes:
    """Build a ResNet from a state dict, whose keys determine the number and type of the blocks.

    Input: `images`, (B, H, W, 3). Outputs: `stage1` to `stage<stage_count>`, each (B, D, h, w).
    """
    graph = GraphBuilder()
    x = graph.add_node("Transpose", "images", perm=[0, 3, 1, 2])
    x = add_folded_convolution(graph, tensors, x, "conv1", "bn1", stride=2)
    x = graph.add_node("Relu", x)
    x = graph.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    output_names = []
    for stage in range(1, stage_count + 1):
        block_index = 0
        while f"layer{stage}.{block_index}.conv1.weight" in tensors:
            stride = 2 if stage > 1 and block_index == 0 else 1
            x = _add_residual_block(graph, tensors, x, f"layer{stage}.{block_index}", stride)
            block_index += 1
        output_names.append(graph.add_node("Identity", x, output=f"stage{stage}"))
    return graph.serialize({"images": 4}, output_names)


def _add_residual_block(graph: GraphBuilder, tensors: Mapping[str, Array], inputs: str, block: str, stride: int) -> str:
    """Add the block whose tensor names start with `block`, and return the name of its output.

    A basic block has two convolutions and a bottleneck block has three. In both, the second to last has the stride.
    """
    convolution_count = 3 if f"{block}.conv3.weight" in tensors else 2
    residual = inputs
    for number in range(1, convolution_count + 1):
        layer_stride = stride if number == convolution_count - 1 else 1
        residual = add_folded_convolution(
            graph, tensors, residual, f"{block}.conv{number}", f"{block}.bn{number}", layer_stride
        )
        if number < convolution_count:
            residual = graph.add_node("Relu", residual)
    shortcut = inputs
    if f"{block}.downsample.0.weight" in tensors:
        shortcut = add_folded_convolution(
            graph, tensors, inputs, f"{block}.downsample.0", f"{block}.downsample.1", stride
        )
    return graph.add_node("Relu", graph.add_node("Add", residual, shortcut))
