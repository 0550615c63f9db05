"""A student as a self-contained ONNX model, from stored pixel values to class probabilities."""

import json

import numpy as np
import onnx

from segsprout.features.onnx_runtime import GraphBuilder
from segsprout.imaging.windows import DOWNSCALED_PIXELS, MAX_INPUT_PIXELS
from segsprout.methods.student.network import add_pixel_probabilities, add_resize
from segsprout.methods.student.predictor import StudentPredictor
from segsprout.methods.student.stored_input import StoredInput
from segsprout.methods.tiling import TrainingScale

PRODUCER_NAME = "segsprout"
_INPUT_NAME = "image"
_OUTPUT_NAME = "probabilities"
_OPSET_VERSION = 18
"""The earliest with all the operators' attributes, so that the most runtimes accept the model."""
_IR_VERSION = 8
_SPATIAL_AXES = (1, 2)


def build_onnx_model(student: StudentPredictor, stored_input: StoredInput, scale: TrainingScale) -> bytes:
    """Return the serialized model. Its input is (N, H, W, bands), and its output (N, H, W, class_count) float32."""
    graph = GraphBuilder()
    bands = stored_input.add_to_graph(graph, _INPUT_NAME)
    image_shape = shape = graph.add_node("Shape", _INPUT_NAME, start=1, end=3)
    downscales = scale.is_near_training_size((MAX_INPUT_PIXELS + 1, 1))
    if downscales:
        shape = _add_downscaled_shape(graph, image_shape)
        bands = add_resize(graph, bands, shape, _SPATIAL_AXES, coordinate_transformation_mode="half_pixel", antialias=1)
    probabilities, _ = student.network.add_to_graph(graph, bands)
    class_count = len(student.classes)
    if len(student.class_ids) < class_count:
        is_same_class = student.class_ids[:, None] == np.arange(class_count)
        probabilities = graph.add_node("MatMul", probabilities, is_same_class.astype(np.float32))
    probabilities = add_pixel_probabilities(graph, probabilities, student.network.refiner_stride, shape)
    if downscales:
        probabilities = add_resize(
            graph, probabilities, image_shape, _SPATIAL_AXES, coordinate_transformation_mode="half_pixel"
        )
    graph.add_node("Identity", probabilities, output=_OUTPUT_NAME)

    built_graph = onnx.load_from_string(graph.serialize({_INPUT_NAME: 4}, [_OUTPUT_NAME])).graph
    input_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(stored_input.dtype))
    axes = ["batch", "height", "width"]
    built_graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info(_INPUT_NAME, input_type, [*axes, stored_input.band_count or "bands"])
    )
    built_graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(_OUTPUT_NAME, onnx.TensorProto.FLOAT, [*axes, class_count])
    )
    model = onnx.helper.make_model(
        built_graph,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name=PRODUCER_NAME,
    )
    onnx.helper.set_model_props(model, {"class_names": json.dumps(student.classes.names, ensure_ascii=False)})
    return bytes(model.SerializeToString())


def _add_downscaled_shape(graph: GraphBuilder, shape: str) -> str:
    """Return `shape` if it has at most `MAX_INPUT_PIXELS`, and otherwise a shape of about `DOWNSCALED_PIXELS`."""
    sides = graph.add_node("Cast", shape, to=onnx.TensorProto.FLOAT)
    pixel_count = graph.add_node("ReduceProd", sides)
    factor = graph.add_node("Sqrt", graph.add_node("Div", np.array(DOWNSCALED_PIXELS, np.float32), pixel_count))
    sides = graph.add_node("Max", graph.add_node("Round", graph.add_node("Mul", sides, factor)), np.ones(1, np.float32))
    is_large = graph.add_node("Greater", pixel_count, np.array(MAX_INPUT_PIXELS, np.float32))
    return graph.add_node("Where", is_large, graph.add_node("Cast", sides, to=onnx.TensorProto.INT64), shape)
