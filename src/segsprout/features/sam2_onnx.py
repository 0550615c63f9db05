"""ONNX graphs of SAM 2.1 tiny for still images ("SAM 2: Segment Anything in Images and Videos").

The encoder is the Hiera backbone with its feature pyramid, and the decoder is the prompt encoder with the mask decoder.
The memory modules for video are omitted. Unlike the published model, whose input has a side of 1024 pixels, the graphs
are built for any `input_size` that is a multiple of 32.

`tensors` is always the checkpoint's state dict, and G is `input_size // EMBEDDING_STRIDE`. Feature maps are
(1, rows, columns, channels) unless stated otherwise. Built graphs are cached on disk; see `Runtime.get_session`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from segsprout.core.arrays import Array
from segsprout.features.onnx_runtime import CONTRIB_DOMAIN, IMAGENET_MEAN, IMAGENET_STD, GraphBuilder

EMBEDDING_STRIDE = 16
MASK_STRIDE = 4
EMBEDDING_NAMES = ("stride4", "stride8", "stride16")
"""The outputs of the encoder, which are also inputs of the decoder."""

_HIERA_HEAD_WIDTH = 96
_DECODER_WIDTH = 256
_DECODER_HEAD_COUNT = 8
_DECODER_LAYER_COUNT = 2
_IOU_TOKEN_INDEX = 1
_FIRST_MASK_TOKEN_INDEX = 2
_MASK_COUNT = 4
_LAYER_NORM_EPSILON = 1e-6
_TRANSFORMER_EPSILON = 1e-5
_ONNX_INT64 = 7
_TO_CHANNELS_FIRST = [0, 3, 1, 2]
_TO_CHANNELS_LAST = [0, 2, 3, 1]


class PointLabel(IntEnum):
    """The meaning of a point of the decoder's input."""

    NEGATIVE = 0
    POSITIVE = 1
    BOX_TOP_LEFT = 2
    BOX_BOTTOM_RIGHT = 3


@dataclass(frozen=True)
class _HieraBlock:
    """One transformer block of the backbone.

    Attributes:
        window_size: The side of an attention window, in input tokens. None for global attention.
        pools_queries: Whether the block starts a stage: it halves the resolution and doubles the width.
    """

    window_size: int | None
    pools_queries: bool = False


_HIERA_STAGES = (
    (_HieraBlock(8),),
    (_HieraBlock(8, pools_queries=True), _HieraBlock(4)),
    (_HieraBlock(4, pools_queries=True), *(_HieraBlock(14), _HieraBlock(None)) * 3),
    (_HieraBlock(14, pools_queries=True), _HieraBlock(7)),
)


def build_encoder_graph(tensors: Mapping[str, Array], input_size: int) -> bytes:
    """Build the image encoder.

    Input: `image`, (input_size, input_size, 3) RGB values from 0 to 255.
    Outputs: `stride4`, (1, 32, 4G, 4G); `stride8`, (1, 2G, 2G, 64); `stride16`, (1, G, G, 256).
    """
    graph = GraphBuilder()
    encoder = _EncoderBuilder(graph, tensors)
    stream = encoder.add_patch_embedding("image", input_size)
    side = input_size // MASK_STRIDE
    stage_outputs = []
    block_index = 0
    for stage in _HIERA_STAGES:
        for block in stage:
            stream = encoder.add_block(stream, side, f"vision_encoder.backbone.blocks.{block_index}", block)
            side = side // 2 if block.pools_queries else side
            block_index += 1
        stage_outputs.append(stream)
    for name, feature_map in zip(EMBEDDING_NAMES, encoder.add_feature_pyramid(*stage_outputs), strict=True):
        graph.add_node("Identity", feature_map, output=name)
    return graph.serialize({"image": 3}, EMBEDDING_NAMES)


def build_decoder_graph(tensors: Mapping[str, Array], input_size: int) -> bytes:
    """Build the prompt encoder and the mask decoder.

    Inputs: the encoder's outputs; `points`, (N, 2) (x, y) as fractions of the image's width and height; `labels`, (N,)
    values of `PointLabel`; `previous_logits`, (4G, 4G), which are ignored if `has_previous_logits`, (1,), is 0.
    Outputs: `logits`, (4, 4G, 4G), of the single-mask output and the three multi-mask outputs; `scores`, (4,), their
    predicted IoU.
    """
    graph = GraphBuilder()
    decoder = _DecoderBuilder(graph, tensors, input_size // EMBEDDING_STRIDE)
    tokens = decoder.add_prompt_tokens("points", "labels")
    image = decoder.add_image_tokens("stride16", "previous_logits", "has_previous_logits")
    tokens, image = decoder.add_two_way_transformer(tokens, image)
    graph.add_node("Identity", decoder.add_mask_head(tokens, image, "stride8", "stride4"), output="logits")
    graph.add_node("Identity", decoder.add_score_head(tokens), output="scores")
    prompt_ranks = {"points": 2, "labels": 1, "previous_logits": 2, "has_previous_logits": 1}
    return graph.serialize(dict.fromkeys(EMBEDDING_NAMES, 4) | prompt_ranks, ["logits", "scores"])


class _LayerBuilder:
    """Adds generic layers to a graph. `layer` is the prefix of a layer's tensor names.

    The `add_` methods take and return the names of graph tensors.
    """

    def __init__(self, graph: GraphBuilder, tensors: Mapping[str, Array]) -> None:
        self._graph = graph
        self._tensors = tensors

    def _get_affine_parameters(self, layer: str) -> tuple[Array, Array]:
        """Return the (inputs, outputs) weight and the bias of a linear layer or a 1×1 convolution."""
        weight = self._tensors[f"{layer}.weight"]
        return weight.reshape(len(weight), -1).T, self._tensors[f"{layer}.bias"]

    def _add_affine(self, inputs: str, weight: Array, bias: Array) -> str:
        return self._graph.add_node("Add", self._graph.add_node("MatMul", inputs, weight), bias)

    def _add_linear(self, inputs: str, layer: str) -> str:
        return self._add_affine(inputs, *self._get_affine_parameters(layer))

    def _add_convolution(self, inputs: str, layer: str, stride: int, operator: str = "Conv", padding: int = 0) -> str:
        """Add a convolution of a channels-first map."""
        weight, bias = self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"]
        return self._graph.add_node(operator, inputs, weight, bias, strides=[stride] * 2, pads=[padding] * 4)

    def _add_layer_norm(self, inputs: str, layer: str, epsilon: float = _LAYER_NORM_EPSILON) -> str:
        weight, bias = self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"]
        return self._graph.add_node("LayerNormalization", inputs, weight, bias, epsilon=epsilon)

    def _add_gelu(self, inputs: str) -> str:
        return self._graph.add_node("Gelu", inputs, domain=CONTRIB_DOMAIN)

    def _add_reshape(self, inputs: str, *shape: int) -> str:
        return self._graph.add_node("Reshape", inputs, np.array(shape, np.int64))

    def _add_transpose(self, inputs: str, axes: list[int]) -> str:
        return self._graph.add_node("Transpose", inputs, perm=axes)

    def _add_attention_product(self, query: str, key: str, value: str, head_count: int) -> str:
        """Add scaled dot-product attention of (batch, tokens, channels) tensors."""
        return self._graph.add_node(
            "MultiHeadAttention", query, key, value, num_heads=head_count, domain=CONTRIB_DOMAIN
        )


class _EncoderBuilder(_LayerBuilder):
    """Adds the layers of Hiera and of the feature pyramid. `side` is the side of a square feature map."""

    def add_patch_embedding(self, image: str, input_size: int) -> str:
        """Add the normalization of the image, the strided convolution and the position embeddings."""
        graph = self._graph
        image = self._add_reshape(image, 1, input_size, input_size, 3)
        image = graph.add_node("Div", graph.add_node("Sub", image, IMAGENET_MEAN), IMAGENET_STD)
        image = self._add_transpose(image, _TO_CHANNELS_FIRST)
        patches = self._add_convolution(image, "vision_encoder.backbone.patch_embed.projection", MASK_STRIDE, padding=3)

        side = input_size // MASK_STRIDE
        background = self._tensors["vision_encoder.backbone.pos_embed"]
        window = self._tensors["vision_encoder.backbone.pos_embed_window"]
        repeat_count = side // window.shape[-1]
        # The two empty names omit the optional inputs `roi` and `scales`.
        resized = graph.add_node("Resize", background, "", "", np.array([*window.shape[:2], side, side]), mode="cubic")
        tiled = graph.add_node("Tile", window, np.array([1, 1, repeat_count, repeat_count]))
        positions = graph.add_node("Add", resized, tiled)
        return self._add_transpose(graph.add_node("Add", patches, positions), _TO_CHANNELS_LAST)

    def add_block(self, stream: str, side: int, layer: str, block: _HieraBlock) -> str:
        """Add the residual attention and the residual MLP of one block."""
        normalized = self._add_layer_norm(stream, f"{layer}.layer_norm1")
        if block.pools_queries:
            width = len(self._tensors[f"{layer}.proj.bias"])
            stream = self._add_max_pooling(self._add_linear(normalized, f"{layer}.proj"), side, width)
        stream = self._graph.add_node("Add", stream, self._add_attention(normalized, side, f"{layer}.attn", block))
        hidden = self._add_linear(self._add_layer_norm(stream, f"{layer}.layer_norm2"), f"{layer}.mlp.proj_in")
        return self._graph.add_node("Add", stream, self._add_linear(self._add_gelu(hidden), f"{layer}.mlp.proj_out"))

    def add_feature_pyramid(self, stride4: str, stride8: str, stride16: str, stride32: str) -> tuple[str, str, str]:
        """Project the outputs of the four stages to the three maps that the decoder reads."""
        graph = self._graph
        top_down = self._add_transpose(self._add_linear(stride32, "vision_encoder.neck.convs.0"), _TO_CHANNELS_FIRST)
        top_down = graph.add_node("Resize", top_down, "", np.array([1, 1, 2, 2], np.float32), mode="nearest")
        lateral = self._add_linear(stride16, "vision_encoder.neck.convs.1")
        stride16 = graph.add_node("Add", lateral, self._add_transpose(top_down, _TO_CHANNELS_LAST))
        stride16 = graph.add_node("Add", stride16, self._tensors["no_memory_embedding"])
        stride8 = self._add_composed_linear(stride8, "vision_encoder.neck.convs.2", "mask_decoder.conv_s1")
        stride4 = self._add_composed_linear(stride4, "vision_encoder.neck.convs.3", "mask_decoder.conv_s0")
        return self._add_transpose(stride4, _TO_CHANNELS_FIRST), stride8, stride16

    def _add_composed_linear(self, inputs: str, first_layer: str, second_layer: str) -> str:
        """Add two consecutive linear layers as one."""
        first_weight, first_bias = self._get_affine_parameters(first_layer)
        second_weight, second_bias = self._get_affine_parameters(second_layer)
        return self._add_affine(inputs, first_weight @ second_weight, first_bias @ second_weight + second_bias)

    def _add_attention(self, inputs: str, side: int, layer: str, block: _HieraBlock) -> str:
        """Add self-attention within windows. The map is padded with zeros to a whole number of windows."""
        graph = self._graph
        weight, bias = self._get_affine_parameters(f"{layer}.qkv")
        input_width, width = len(weight), len(bias) // 3
        window_size = block.window_size or side
        padding = -side % window_size
        window_count = (side + padding) // window_size
        if padding:
            inputs = graph.add_node("Pad", inputs, np.array([0, 0, 0, 0, 0, padding, padding, 0]))
        windows = self._add_reshape(inputs, window_count, window_size, window_count, window_size * input_width)
        windows = self._add_reshape(self._add_transpose(windows, [0, 2, 1, 3]), -1, window_size**2, input_width)

        query, key, value = (
            self._add_affine(windows, part_weight, part_bias)
            for part_weight, part_bias in zip(np.split(weight, 3, axis=1), np.split(bias, 3), strict=True)
        )
        if block.pools_queries:
            query = self._add_max_pooling(query, window_size, width)
            side, window_size = side // 2, window_size // 2
            query = self._add_reshape(query, -1, window_size**2, width)
        attended = self._add_attention_product(query, key, value, width // _HIERA_HEAD_WIDTH)

        attended = self._add_reshape(attended, window_count, window_count, window_size, window_size * width)
        padded_side = window_count * window_size
        attended = self._add_reshape(self._add_transpose(attended, [0, 2, 1, 3]), 1, padded_side, padded_side, width)
        if padding:
            attended = graph.add_node("Slice", attended, np.array([0, 0]), np.array([side, side]), np.array([1, 2]))
        return self._add_linear(attended, f"{layer}.proj")

    def _add_max_pooling(self, inputs: str, side: int, width: int) -> str:
        """Pool 2×2 cells of a batch of square maps. Returns (batch, side / 2, side / 2, width)."""
        # Reducing the middle one of three axes is the layout for which ONNX Runtime has a vectorized kernel.
        for trailing_size in (side * width, width):
            inputs = self._graph.add_node("ReduceMax", self._add_reshape(inputs, -1, 2, trailing_size), np.array([1]))
        return self._add_reshape(inputs, -1, side // 2, side // 2, width)


class _DecoderBuilder(_LayerBuilder):
    """Adds the layers of the prompt encoder and the mask decoder. Tokens are (1, count, 256)."""

    def __init__(self, graph: GraphBuilder, tensors: Mapping[str, Array], grid_size: int) -> None:
        super().__init__(graph, tensors)
        self._grid_size = grid_size

    def add_prompt_tokens(self, points: str, labels: str) -> str:
        """Add the output tokens, followed by one token for each point and the padding token."""
        graph = self._graph
        label_indices = graph.add_node("Cast", labels, to=_ONNX_INT64)
        label_embeddings = graph.add_node("Gather", self._tensors["prompt_encoder.point_embed.weight"], label_indices)
        positions = self._add_fourier_features(points, "prompt_encoder.shared_embedding")
        tokens = graph.add_node(
            "Concat",
            *(self._tensors[f"mask_decoder.{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")),
            graph.add_node("Add", positions, label_embeddings),
            self._tensors["prompt_encoder.not_a_point_embed.weight"],
            axis=0,
        )
        return self._add_reshape(tokens, 1, -1, _DECODER_WIDTH)

    def add_image_tokens(self, embedding: str, previous_logits: str, has_previous_logits: str) -> str:
        """Add the sum of the image embedding and the embedding of the previous mask, or of its absence."""
        graph = self._graph
        hidden = self._add_reshape(previous_logits, 1, 4 * self._grid_size, 4 * self._grid_size, 1)
        for index in (1, 2):
            hidden = self._add_transpose(hidden, _TO_CHANNELS_FIRST)
            hidden = self._add_convolution(hidden, f"prompt_encoder.mask_embed.conv{index}", stride=2)
            hidden = self._add_transpose(hidden, _TO_CHANNELS_LAST)
            hidden = self._add_gelu(self._add_layer_norm(hidden, f"prompt_encoder.mask_embed.layer_norm{index}"))
        no_mask_embedding = self._tensors["prompt_encoder.no_mask_embed.weight"][0]
        weight, bias = self._get_affine_parameters("prompt_encoder.mask_embed.conv3")
        mask_offset = self._add_affine(hidden, weight, bias - no_mask_embedding)
        mask_embedding = graph.add_node(
            "Add", graph.add_node("Mul", mask_offset, has_previous_logits), no_mask_embedding
        )
        return self._add_reshape(graph.add_node("Add", embedding, mask_embedding), 1, -1, _DECODER_WIDTH)

    def add_two_way_transformer(self, prompt_tokens: str, image: str) -> tuple[str, str]:
        """Add the layers in which the tokens and the image attend to each other. Returns both, updated."""
        graph = self._graph
        centers = (np.arange(self._grid_size, dtype=np.float32) + 0.5) / self._grid_size
        grid_points = np.stack(np.meshgrid(centers, centers), axis=-1).reshape(1, -1, 2)
        image_positions = self._add_fourier_features(grid_points, "shared_image_embedding")

        def add_residual(stream: str, update: str, norm: str) -> str:
            return self._add_layer_norm(graph.add_node("Add", stream, update), norm, _TRANSFORMER_EPSILON)

        def add_token_positions(tokens: str) -> str:
            return graph.add_node("Add", tokens, prompt_tokens)

        tokens = prompt_tokens
        for layer_index in range(_DECODER_LAYER_COUNT):
            layer = f"mask_decoder.transformer.layers.{layer_index}"
            if layer_index == 0:
                update = self._add_attention(tokens, tokens, tokens, f"{layer}.self_attn")
                tokens = self._add_layer_norm(update, f"{layer}.layer_norm1", _TRANSFORMER_EPSILON)
            else:
                query = add_token_positions(tokens)
                update = self._add_attention(query, query, tokens, f"{layer}.self_attn")
                tokens = add_residual(tokens, update, f"{layer}.layer_norm1")
            image_keys = graph.add_node("Add", image, image_positions)
            query = add_token_positions(tokens)
            update = self._add_attention(query, image_keys, image, f"{layer}.cross_attn_token_to_image")
            tokens = add_residual(tokens, update, f"{layer}.layer_norm2")
            tokens = add_residual(tokens, self._add_mlp(tokens, f"{layer}.mlp", ("proj_in",)), f"{layer}.layer_norm3")
            token_keys = add_token_positions(tokens)
            update = self._add_attention(image_keys, token_keys, tokens, f"{layer}.cross_attn_image_to_token")
            image = add_residual(image, update, f"{layer}.layer_norm4")

        image_keys = graph.add_node("Add", image, image_positions)
        layer = "mask_decoder.transformer.final_attn_token_to_image"
        update = self._add_attention(add_token_positions(tokens), image_keys, image, layer)
        return add_residual(tokens, update, "mask_decoder.transformer.layer_norm_final_attn"), image

    def add_mask_head(self, tokens: str, image: str, stride8: str, stride4: str) -> str:
        """Upsample the image tokens to stride 4, and multiply them with a vector predicted from each mask token."""
        graph = self._graph
        mask_side = 4 * self._grid_size
        hidden = self._add_reshape(image, 1, self._grid_size, self._grid_size, _DECODER_WIDTH)
        hidden = self._add_transpose(hidden, _TO_CHANNELS_FIRST)
        hidden = self._add_convolution(hidden, "mask_decoder.upscale_conv1", 2, "ConvTranspose")
        hidden = graph.add_node("Add", self._add_transpose(hidden, _TO_CHANNELS_LAST), stride8)
        hidden = self._add_gelu(self._add_layer_norm(hidden, "mask_decoder.upscale_layer_norm"))
        hidden = self._add_transpose(hidden, _TO_CHANNELS_FIRST)
        hidden = self._add_convolution(hidden, "mask_decoder.upscale_conv2", 2, "ConvTranspose")
        hidden = self._add_reshape(self._add_gelu(graph.add_node("Add", hidden, stride4)), -1, mask_side**2)
        mask_vectors = [
            self._add_token_head(tokens, _FIRST_MASK_TOKEN_INDEX + index, f"output_hypernetworks_mlps.{index}")
            for index in range(_MASK_COUNT)
        ]
        logits = graph.add_node("MatMul", graph.add_node("Concat", *mask_vectors, axis=0), hidden)
        return self._add_reshape(logits, _MASK_COUNT, mask_side, mask_side)

    def add_score_head(self, tokens: str) -> str:
        """Add the prediction of each mask's IoU."""
        score_logits = self._add_token_head(tokens, _IOU_TOKEN_INDEX, "iou_prediction_head")
        return self._add_reshape(self._graph.add_node("Sigmoid", score_logits), _MASK_COUNT)

    def _add_token_head(self, tokens: str, token_index: int, head: str) -> str:
        """Apply the three-layer MLP `head` to one token. Returns (1, outputs)."""
        token = self._graph.add_node("Gather", tokens, np.array(token_index), axis=1)
        return self._add_mlp(token, f"mask_decoder.{head}", ("proj_in", "layers.0"))

    def _add_mlp(self, inputs: str, layer: str, hidden_layers: tuple[str, ...]) -> str:
        for name in hidden_layers:
            inputs = self._graph.add_node("Relu", self._add_linear(inputs, f"{layer}.{name}"))
        return self._add_linear(inputs, f"{layer}.proj_out")

    def _add_attention(self, query: str, key: str, value: str, layer: str) -> str:
        attended = self._add_attention_product(
            self._add_linear(query, f"{layer}.q_proj"),
            self._add_linear(key, f"{layer}.k_proj"),
            self._add_linear(value, f"{layer}.v_proj"),
            _DECODER_HEAD_COUNT,
        )
        return self._add_linear(attended, f"{layer}.o_proj")

    def _add_fourier_features(self, points: str | Array, layer: str) -> str:
        """Encode (..., 2) points in the unit square as (..., 256) sines and cosines of random frequencies."""
        graph = self._graph
        frequencies = 2 * np.pi * self._tensors[f"{layer}.positional_embedding"]
        # This equals (2 * points - 1) @ frequencies.
        phases = graph.add_node("Sub", graph.add_node("MatMul", points, 2 * frequencies), frequencies.sum(axis=0))
        return graph.add_node("Concat", graph.add_node("Sin", phases), graph.add_node("Cos", phases), axis=-1)
