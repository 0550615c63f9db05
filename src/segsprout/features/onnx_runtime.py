"""Construction of ONNX graphs, and ONNX Runtime sessions on the CPU or a CUDA device.

onnx and onnxruntime are imported on first use. onnx is not needed at all once the graphs are cached.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from segsprout.core.arrays import Array
from segsprout.core.cache import FeatureCache, get_cache_directory
from segsprout.core.errors import SegsproutError
from segsprout.features.weights import Checkpoint

Device = Literal["auto", "cpu", "cuda"]
GraphFactory: TypeAlias = Callable[[dict[str, Array]], bytes]
"""Builds a serialized ONNX model from the tensors of a checkpoint."""

# ImageNet's RGB statistics, on a scale of 0 to 255.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255

CONTRIB_DOMAIN = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
_OPSET_VERSION = 20
_IR_VERSION = 9
_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_ERROR = 3

_sessions: dict[tuple["Runtime", Checkpoint, str], Any] = {}
"""Open sessions by (runtime, checkpoint, variant). They are kept outside `Runtime` so that it can be pickled."""
_session_locks: dict[Checkpoint, threading.Lock] = {}
"""One lock for each network, so that building the graphs of one does not stall inference with another."""
_allocator_lock = threading.Lock()


class GraphBuilder:
    """Accumulates ONNX nodes and constants, and serializes them as a model."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output tensor: `output`, or else a generated name.

        Each input is the name of a tensor, or an array that becomes a constant.
        """
        from onnx import helper

        output = output or f"{operator}{len(self._nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [output], **attributes))
        return output

    def serialize(self, input_ranks: Mapping[str, int], output_names: Sequence[str]) -> bytes:
        """Return the model. `input_ranks` maps each input name to its number of axes. All I/O tensors are float32."""
        from onnx import TensorProto, helper

        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank) for name, rank in input_ranks.items()
        ]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self._nodes, "segsprout", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET_VERSION), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())

    def _add_constant(self, value: Array) -> str:
        from onnx import numpy_helper

        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, order="C"), name))
        return name


def open_session(model: bytes | Path, provider: str = _CPU_PROVIDER) -> Any:
    """Open an `InferenceSession` that computes only on the calling thread, so that each core can run its own image."""
    import onnxruntime

    with _allocator_lock:
        _register_shared_allocator()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _LOG_SEVERITY_ERROR
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise SegsproutError(f"{provider} could not load its libraries or open the device.")
    return session


@dataclass(frozen=True)
class Runtime:
    """The device that networks run on, and the source of their weights.

    Attributes:
        device: "cpu", "cuda", or "auto" to use a CUDA device if one works.
        weights: A directory of checkpoints. None downloads them into the cache.
    """

    device: Device = "auto"
    weights: Path | None = None

    @property
    def uses_gpu(self) -> bool:
        """Whether sessions are opened on a CUDA device."""
        return _probe_cuda_device() is None if self.device == "auto" else self.device == "cuda"

    def validate_device(self) -> None:
        """Raise `SegsproutError` if `device` is "cuda" and no CUDA device works."""
        if self.device == "cuda" and (reason := _probe_cuda_device()) is not None:
            raise SegsproutError(
                f"--device is cuda, but ONNX Runtime finds no CUDA device that works: {reason}. It needs "
                "onnxruntime-gpu[cuda,cudnn] and an NVIDIA driver. To run without them, use --device cpu."
            )

    def get_session(self, checkpoint: Checkpoint, variant: str, build_graph: GraphFactory) -> Any:
        """Return the `InferenceSession` of a graph, which stays open for the life of the process.

        The serialized graph is cached on disk by `checkpoint` and `variant`, and `build_graph` runs only on a cache
        miss. Any change to a graph therefore needs a new `variant`.
        """
        key = (self, checkpoint, variant)
        with _session_locks.setdefault(checkpoint, threading.Lock()):
            if key not in _sessions:
                self.validate_device()
                provider = _CUDA_PROVIDER if self.uses_gpu else _CPU_PROVIDER
                _sessions[key] = open_session(self._load_or_build_graph(checkpoint, variant, build_graph), provider)
            return _sessions[key]

    def _load_or_build_graph(self, checkpoint: Checkpoint, variant: str, build_graph: GraphFactory) -> bytes:
        def compute_entry() -> dict[str, Array]:
            return {"graph": np.frombuffer(build_graph(checkpoint.load_tensors(self.weights)), np.uint8)}

        graph_cache = FeatureCache(get_cache_directory() / "models", max_bytes=math.inf)
        entry = graph_cache.get_or_compute("graphs", f"{checkpoint.directory_name}-{variant}", compute_entry)
        return entry["graph"].tobytes()


@cache
def _register_shared_allocator() -> None:
    """Register one memory arena for all CPU sessions. Otherwise each would retain its own peak allocation."""
    import onnxruntime

    memory_info = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory_info, onnxruntime.OrtArenaCfg({}))


@cache
def _probe_cuda_device() -> str | None:
    """Run a small graph on the CUDA device. Return the reason for its failure, or None if the device works.

    onnxruntime-gpu lists its provider on every machine, and a session can open on a device that cannot run it. The
    graph therefore calls cuDNN (Conv), cuBLAS (MatMul) and one of ONNX Runtime's own kernels (Abs).
    """
    import onnxruntime

    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "onnxruntime-gpu is not installed"
    ones = np.ones((1, 1, 4, 4), np.float32)
    graph = GraphBuilder()
    convolved = graph.add_node("Conv", "x", ones[..., :3, :3])
    graph.add_node("Abs", graph.add_node("MatMul", convolved, ones[0, 0, :2]), output="y")
    try:
        onnxruntime.preload_dlls()
        open_session(graph.serialize({"x": 4}, ["y"]), _CUDA_PROVIDER).run(None, {"x": ones})
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        return " ".join(str(error).split()).rstrip(".")
    return None
