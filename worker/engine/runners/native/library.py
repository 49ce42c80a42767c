"""Chooses and loads the compiled kernel. The structures mirror those of model.h."""

import ctypes
from ctypes import c_float, c_int, c_void_p
from pathlib import Path

import numpy as np

from worker._util import host
from worker.engine.runners.native import build

_SIZES = ("vector_lanes", "group_size", "page_size")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    """A packed weight matrix, and its bias."""

    _fields_ = (*_fields(c_void_p, "strips bias"), *_fields(c_int, "inputs outputs is_int8"))


class LayerWeights(ctypes.Structure):
    """One decoder layer: its weights, and its part of the KV cache."""

    _fields_ = (
        *_fields(Matrix, "query_key_value attention_output gate_up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm cache"),
        *_fields(c_int, "window"),
    )


class ModelWeights(ctypes.Structure):
    """A whole model: its weights, and the sizes that shape them."""

    _fields_ = (
        *_fields(ctypes.POINTER(LayerWeights), "layers"),
        *_fields(c_void_p, "final_norm rope_frequencies"),
        *_fields(Matrix, "embeddings head"),
        *_fields(c_int, "layer_count hidden_size heads kv_heads head_size"),
        *_fields(c_float, "norm_epsilon rope_scale"),
    )


class Step(ctypes.Structure):
    """The tokens of one step, and where their logits go."""

    _fields_ = (
        *_fields(c_void_p, "rows pages output_rows logits"),
        *_fields(c_int, "row_count output_count threads"),
    )


class Unavailable(Exception):
    """The native path cannot be used. The message is a clause that says why."""


class Kernel:
    """A loaded build of the kernel, with the sizes that it was compiled for (see model.h)."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._library = ctypes.CDLL(str(path))
        self._library.run_step.restype = ctypes.c_bool
        self._library.packed_bytes.restype = ctypes.c_long
        self.lanes, self.group_size, self.page_size = (
            c_int.in_dll(self._library, size).value for size in _SIZES
        )

    def packed_bytes(self, matrix: Matrix) -> int:
        """How much memory the matrix's strips take."""
        return int(self._library.packed_bytes(ctypes.byref(matrix)))

    def pack(self, matrix: Matrix, rows: np.ndarray, length: int, threads: int) -> None:
        """Fills the strips. `rows` has, for each output, the address of `length` bfloat16 weights, or 0."""
        self._library.pack_matrix(ctypes.byref(matrix), c_void_p(rows.ctypes.data), length, threads)

    def run(self, model: ModelWeights, step: Step) -> None:
        """Computes one step, without holding the GIL."""
        if not self._library.run_step(ctypes.byref(model), ctypes.byref(step)):
            raise MemoryError


def load_kernel(wanted: str = "auto") -> Kernel:
    """The named instruction set, or the fastest that this CPU has. Raises `Unavailable`."""
    features = host.cpu_features()
    names = list(build.INSTRUCTION_SETS) if wanted == "auto" else [wanted]
    usable = [name for name in names if features.issuperset(build.INSTRUCTION_SETS[name].features)]
    if not usable:
        raise Unavailable(f"the kernel needs Linux and a CPU with {' or '.join(names)}")
    for name in usable:
        if (path := build.library_path(name)).exists():
            try:
                return Kernel(name, path)
            except OSError as error:
                raise Unavailable(f"the kernel does not load: {error}") from error
    raise Unavailable(f"the kernel is not built (install g++, then run: python {build.__file__})")
