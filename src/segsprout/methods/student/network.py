"""The student's architecture, as one ONNX graph of standard operators.

Three grids cover the image. For a `cell_size` of f pixels, the backbone sees the image scaled by 4 / f, so that:

- the token grid has a spacing of 2 f. The token classifier reads the hypercolumn of each point: the backbone's stages,
  interpolated bilinearly ("Hypercolumns for Object Segmentation and Fine-grained Localization");
- the cell grid has a spacing of f, and holds the backbone's first stage;
- the output grid has a spacing of `refiner_stride`. There the refiner corrects the interpolated token logits, from a
  patch of the image's whitened bands and the features of the cells.

Point (i, j) of a grid lies on the pixel (spacing × i, spacing × j). The first layer of an MLP commutes with
interpolation, so the graph applies it to each feature map at that map's own resolution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.mobilenet import CHECKPOINT, add_mobilenet
from segsprout.features.onnx_runtime import GraphBuilder, Runtime, open_session
from segsprout.solvers.mlp import MLPClassifier
from segsprout.solvers.pca import PCATransform

TOKEN_MAP_SPACINGS = (2, 2, 2, 4, 8, 8, 8)
"""The spacing, in cells, of each feature map of the token classifier."""
RGB_BAND_COUNT = 3
_TOKEN_MAP_CHANNELS = (32, 64, 96, 128)
_BACKBONE_CELL_SIZE = 4
_CONTEXT_WINDOW = 9
"""The side, in points of the coarsest map, of the window over which the context is averaged."""


@dataclass(frozen=True)
class FeatureMaps:
    """The names of tensors in a graph, or their (h, w, channels) values for one image."""

    components: Any
    """The whitened bands of the padded image."""
    token_maps: Sequence[Any]
    """The inputs of the token classifier. The last two are the semantic components and their context."""
    refiner_maps: Sequence[Any]
    """The refiner's inputs on the cell grid: the backbone's first stage, and the mean components."""
    token_logits: Any
    """None if there is no token classifier yet."""


@dataclass(frozen=True, kw_only=True)
class StudentNetwork:
    """The trained parts of a student for K classes. Training fills in the optional ones in order. Picklable."""

    runtime: Runtime
    cell_size: int
    """An even number of pixels."""
    band_transform: PCATransform
    semantic_transform: PCATransform | None = None
    """Reduces the 960 channels of the backbone's last stage."""
    token_classifier: MLPClassifier | None = None
    refiner: MLPClassifier | None = None
    """Its inputs are a patch of the components, in (component, row, column) order, and then `refiner_maps`."""
    refiner_stride: int = 1
    inverse_temperature: float = 1

    @property
    def band_count(self) -> int:
        return len(self.band_transform.basis)

    @property
    def component_count(self) -> int:
        return int(self.band_transform.basis.shape[1])

    @property
    def patch_size(self) -> int:
        """The side of the refiner's patch. The larger one would take most of the time on a coarse grid."""
        return 5 if self.refiner_stride == 1 and self.component_count <= RGB_BAND_COUNT else 3

    def __reduce__(self) -> tuple[Any, ...]:
        # `replace` leaves out the sessions, which cannot be pickled.
        return object.__new__, (StudentNetwork,), vars(replace(self))

    def compute_feature_maps(self, bands: Array) -> FeatureMaps:
        """Return the inputs of the MLPs that are not trained yet, for (H, W, B) `bands`."""
        outputs = self._feature_session.run(None, {"bands": np.asarray(bands[None], np.float32)})
        components, *maps = (values[0] for values in outputs)
        if self.token_classifier is None:
            return FeatureMaps(components, maps, (), None)
        return FeatureMaps(components, (), maps[:-1], maps[-1])

    def predict_grid(self, bands: Array) -> tuple[Array, Array]:
        """Return the (h, w, K) probabilities on the output grid of the padded image, and the image's embedding."""
        probabilities, embedding = self._session.run(None, {"bands": np.asarray(bands[None], np.float32)})
        return probabilities[0], embedding[0].ravel()

    def add_to_graph(self, graph: GraphBuilder, bands: str) -> tuple[str, str]:
        """Add the whole student for the (N, H, W, B) float32 tensor `bands`. See `predict_grid` for the results."""
        assert self.refiner is not None
        maps = self._add_feature_maps(graph, bands)
        patch_size = self.patch_size
        patch_weight, map_weight = np.split(self.refiner.hidden_weight, [self.component_count * patch_size**2])
        context = _add_first_layer(graph, maps.refiner_maps, (1, 1), _TOKEN_MAP_CHANNELS[:1], map_weight)
        factor = self.cell_size // self.refiner_stride
        hidden = graph.add_node(
            "Conv",
            maps.components,
            patch_weight.T.reshape(-1, self.component_count, patch_size, patch_size),
            self.refiner.hidden_bias,
            strides=[self.refiner_stride] * 2,
            pads=[patch_size // 2] * 4,
        )
        hidden = graph.add_node("Relu", graph.add_node("Add", hidden, _add_upsampling(graph, context, factor)))
        scale = np.float32(self.inverse_temperature)
        residuals = _add_linear(graph, hidden, scale * self.refiner.output_weight, scale * self.refiner.output_bias)
        token_logits = graph.add_node("Mul", maps.token_logits, np.array(scale))
        logits = graph.add_node("Add", residuals, _add_upsampling(graph, token_logits, 2 * factor))
        # ONNX Runtime's softmax is several times faster along the last axis.
        probabilities = graph.add_node("Softmax", _add_channels_last(graph, logits), axis=3)
        return probabilities, graph.add_node("GlobalAveragePool", maps.token_maps[-2])

    @cached_property
    def _session(self) -> Any:
        graph = GraphBuilder()
        outputs = self.add_to_graph(graph, "bands")
        return open_session(graph.serialize({"bands": 4}, outputs))

    @cached_property
    def _feature_session(self) -> Any:
        graph = GraphBuilder()
        maps = self._add_feature_maps(graph, "bands")
        names = maps.token_maps if self.token_classifier is None else [*maps.refiner_maps, maps.token_logits]
        outputs = [_add_channels_last(graph, name) for name in (maps.components, *names)]
        return open_session(graph.serialize({"bands": 4}, outputs))

    def _add_feature_maps(self, graph: GraphBuilder, bands: str) -> FeatureMaps:
        """Add everything up to the refiner. All tensors are (N, channels, h, w)."""
        padded = _add_padding(graph, graph.add_node("Transpose", bands, perm=[0, 3, 1, 2]), 8 * self.cell_size)
        components = _add_linear(graph, padded, self.band_transform.basis, -self.band_transform.projected_mean)
        if self.band_count > RGB_BAND_COUNT:
            # Spectra have heavy tails, such as clouds and specular reflections.
            components = graph.add_node("Asinh", components)
        stages = add_mobilenet(graph, CHECKPOINT.load_tensors(self.runtime.weights), self._add_rgb(graph, padded))
        semantics = stages[4]
        if self.semantic_transform is not None:
            semantics = _add_linear(
                graph, semantics, self.semantic_transform.basis, -self.semantic_transform.projected_mean
            )
        cell_components = _add_box_filter(graph, components, self.component_count, self.cell_size)
        token_maps = [
            _add_box_filter(graph, cell_components, self.component_count, 2),
            graph.add_node("AveragePool", stages[0], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
            *stages[1:4],
            semantics,
            graph.add_node(
                "AveragePool", semantics, kernel_shape=[_CONTEXT_WINDOW] * 2, pads=[_CONTEXT_WINDOW // 2] * 4
            ),
        ]
        refiner_maps = [stages[0], cell_components]
        classifier = self.token_classifier
        if classifier is None or self.semantic_transform is None:
            return FeatureMaps(components, token_maps, refiner_maps, None)

        channel_counts = [self.component_count, *_TOKEN_MAP_CHANNELS, self.semantic_transform.basis.shape[1]]
        hidden = _add_first_layer(
            graph, token_maps, TOKEN_MAP_SPACINGS, channel_counts, classifier.hidden_weight, classifier.hidden_bias
        )
        logits = _add_linear(graph, graph.add_node("Relu", hidden), classifier.output_weight, classifier.output_bias)
        return FeatureMaps(components, token_maps, refiner_maps, logits)

    def _add_rgb(self, graph: GraphBuilder, bands: str) -> str:
        """Render the backbone's input from the first three bands. One band is gray, and two are red and green."""
        rgb = bands
        if self.band_count != RGB_BAND_COUNT:
            rendering = np.ones((1, 3)) if self.band_count == 1 else np.eye(self.band_count, 3)
            rgb = _add_linear(graph, bands, rendering.astype(np.float32))
        rgb = graph.add_node("Clip", rgb, np.array(0, np.float32), np.array(255, np.float32))
        if self.cell_size == _BACKBONE_CELL_SIZE:
            return rgb
        # A scale such as 2 / 3 has no exact float32 value, so the size is computed in integers.
        shape = graph.add_node("Mul", graph.add_node("Shape", rgb, start=2), np.array(_BACKBONE_CELL_SIZE, np.int64))
        shape = graph.add_node("Div", shape, np.array(self.cell_size, np.int64))
        return add_resize(graph, rgb, shape, axes=[2, 3], antialias=int(self.cell_size > _BACKBONE_CELL_SIZE))


def select_cell_size(shape: Sequence[int]) -> int:
    """Return the `cell_size` for images of this (height, width). Like sprout's patches, it grows with the side."""
    side = math.sqrt(shape[0] * shape[1])
    return 2 + 2 * int(np.searchsorted([200, 600, 1200], side))


def add_resize(graph: GraphBuilder, inputs: str, shape: str, axes: Sequence[int], **attributes: Any) -> str:
    """Resize two adjacent `axes` of `inputs` bilinearly to the int64 tensor `shape`. First points align by default."""
    attributes.setdefault("coordinate_transformation_mode", "asymmetric")
    # With the attribute `axes`, ONNX Runtime fails to move a preceding Transpose past the node.
    leading_sizes = graph.add_node("Shape", inputs, end=axes[0])
    sizes = graph.add_node("Concat", leading_sizes, shape, graph.add_node("Shape", inputs, start=axes[1] + 1), axis=0)
    return graph.add_node("Resize", inputs, "", "", sizes, mode="linear", **attributes)


def add_pixel_probabilities(graph: GraphBuilder, grid_probabilities: str, stride: int, shape: str) -> str:
    """Interpolate (N, h, w, K) probabilities with a spacing of `stride`, and crop them to the (2,) int64 `shape`."""
    probabilities = grid_probabilities
    if stride > 1:
        probabilities = _add_scaling(graph, probabilities, [1, stride, stride, 1])
    return graph.add_node("Slice", probabilities, np.zeros(2, np.int64), shape, np.array([1, 2], np.int64))


def _add_padding(graph: GraphBuilder, inputs: str, multiple: int) -> str:
    """Repeat the last row and column until the height and the width are divisible by `multiple`."""
    negative_shape = graph.add_node("Neg", graph.add_node("Shape", inputs, start=2))
    margins = graph.add_node("Mod", negative_shape, np.array(multiple, np.int64))
    return graph.add_node("Pad", inputs, graph.add_node("Concat", np.zeros(6, np.int64), margins, axis=0), mode="edge")


def _add_first_layer(
    graph: GraphBuilder,
    maps: Sequence[str],
    spacings: Sequence[int],
    channel_counts: Sequence[int],
    weight: Array,
    bias: Array | None = None,
) -> str:
    """Multiply the hypercolumn of `maps` by `weight`, on the grid of the first map.

    `spacings` ascend, and `channel_counts` has an entry for every map but the last.
    """
    weights = np.split(weight, np.cumsum(channel_counts))
    total = _add_linear(graph, maps[-1], weights[-1], bias)
    for index in reversed(range(len(maps) - 1)):
        total = _add_upsampling(graph, total, spacings[index + 1] // spacings[index])
        total = graph.add_node("Add", _add_linear(graph, maps[index], weights[index]), total)
    return total


def _add_linear(graph: GraphBuilder, inputs: str, weight: Array, bias: Array | None = None) -> str:
    """Map the channels by the (inputs, outputs) `weight`."""
    return graph.add_node("Conv", inputs, weight.T[..., None, None], *([] if bias is None else [bias]))


def _add_box_filter(graph: GraphBuilder, inputs: str, channel_count: int, stride: int) -> str:
    """Average the window around every point of a grid that is coarser by the even `stride`."""
    # On a few channels, a convolution is five times faster than `AveragePool`.
    weight = np.multiply.outer(np.eye(channel_count), np.full((stride + 1, stride + 1), (stride + 1) ** -2))
    return graph.add_node("Conv", inputs, weight.astype(np.float32), strides=[stride] * 2, pads=[stride // 2] * 4)


def _add_upsampling(graph: GraphBuilder, inputs: str, factor: int) -> str:
    return inputs if factor == 1 else _add_scaling(graph, inputs, [1, 1, factor, factor])


def _add_scaling(graph: GraphBuilder, inputs: str, factors: Sequence[int]) -> str:
    scales = np.array(factors, np.float32)
    return graph.add_node("Resize", inputs, "", scales, mode="linear", coordinate_transformation_mode="asymmetric")


def _add_channels_last(graph: GraphBuilder, inputs: str) -> str:
    return graph.add_node("Transpose", inputs, perm=[0, 2, 3, 1])
