"""The layer of expert_layer.py on llama.cpp's kernels, from the folder in LLAMA_CPP_LIB_PATH."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.expert_layer import Layer, activations


class _ContextSettings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_data", c_bool))


class Ggml:
    def __init__(self, device: str, threads: int) -> None:
        folder = Path(os.environ["LLAMA_CPP_LIB_PATH"])
        self._libraries = [
            ctypes.CDLL(str(folder / f"libggml-{name}.so"), ctypes.RTLD_GLOBAL)
            for name in ("base", device)
        ]
        self.backend = self.call(f"backend_{device}_init", *[0] * (device == "cuda"))
        self.device = self.call("backend_get_device", self.backend)
        if device == "cpu":
            self.call("backend_cpu_set_n_threads", self.backend, threads)

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        """Integers and pointers both travel as 64 bits."""
        name = f"ggml_{name}"
        function = getattr(next(each for each in self._libraries if hasattr(each, name)), name)
        function.restype = returns
        return function(*(c_void_p(each) if isinstance(each, int) else each for each in arguments))

    def layouts(self) -> Iterator[int]:
        """The usual kind of buffer, then those that rearrange weights for faster kernels."""
        yield self.call("backend_dev_buffer_type", self.device)
        registry = self.call("backend_dev_backend_reg", self.device)
        name = b"ggml_backend_dev_get_extra_bufts"
        if address := self.call("backend_reg_get_proc_address", registry, name):
            extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(self.device)
            yield from iter(iter(extra).__next__, None)


class GgmlLayer(ExitStack):
    """Gate, up, SwiGLU and down. It leaves out the weighted sum, in the peer's favour."""

    def __init__(self, ggml: Ggml, layer: Layer, layout: int) -> None:
        super().__init__()
        self._ggml, self._call, self._layer = ggml, ggml.call, layer
        context, kind = self._context(), int(Type[layer.format.name])
        up, down = (layer.hidden, layer.inner), (layer.inner, layer.hidden)
        self._weights = [
            ggml.call("new_tensor_3d", context, kind, *shape, layer.experts)
            for shape in (up, up, down)
        ]
        buffer = ggml.call("backend_alloc_ctx_tensors_from_buft", context, layout)
        self.callback(ggml.call, "backend_buffer_free", buffer)
        ggml.call("backend_buffer_set_usage", buffer, 1)  # weights

    def load(self) -> bool:
        """False if the layout has no kernel for this format."""
        context = self._context()
        x = self._call("new_tensor_3d", context, int(Type.F32), self._layer.hidden, 1, 1)
        ids = self._call("new_tensor_2d", context, int(Type.I32), 1, 1)
        product = self._call("mul_mat_id", context, self._weights[0], x, ids)
        if not self._call("backend_dev_supports_op", self._ggml.device, product, returns=c_bool):
            return False
        data = np.tile(self._layer.matrix_bytes(), self._layer.experts)
        for tensor in self._weights:
            self._set(tensor, data)
        return True

    def runner(self, chosen: np.ndarray) -> tuple[Callable[[], None], np.ndarray]:
        """As LoadedLayer.runner."""
        call, context, (_, tokens, top_k) = self._call, self._context(), chosen.shape
        x = call("new_tensor_3d", context, int(Type.F32), self._layer.hidden, 1, tokens)
        choices = [call("new_tensor_2d", context, int(Type.I32), top_k, tokens) for _ in chosen]
        graph = call("new_graph", context)
        for ids in choices:
            gate, up = (call("mul_mat_id", context, each, x, ids) for each in self._weights[:2])
            inner = call("swiglu_split", context, gate, up)
            out = call("mul_mat_id", context, self._weights[2], inner, ids)
            call("build_forward_expand", graph, out)
        buffer = call("backend_alloc_ctx_tensors", context, self._ggml.backend)
        self.callback(call, "backend_buffer_free", buffer)
        self._set(x, activations(tokens, self._layer.hidden))
        for ids, values in zip(choices, chosen, strict=True):
            self._set(ids, np.ascontiguousarray(values))

        def run() -> None:
            if call("backend_graph_compute", self._ggml.backend, graph, returns=c_int):
                raise SystemExit("llama.cpp could not run the layer.")

        run()
        result = np.empty(self._layer.hidden, np.float32)
        call("backend_tensor_get", out, result.ctypes.data, 0, result.nbytes)
        return run, result

    def _context(self) -> int:
        context: int = self._call("init", _ContextSettings(4 << 20, None, True))
        self.callback(self._call, "free", context)
        return context

    def _set(self, tensor: int, values: np.ndarray) -> None:
        self._call("backend_tensor_set", tensor, values.ctypes.data, 0, values.nbytes)
