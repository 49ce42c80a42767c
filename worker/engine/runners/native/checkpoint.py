"""Reads a checkpoint's tensors straight from its safetensors files, one at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from worker.engine.runners.native.library import Unavailable

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# A checkpoint that was saved without its head lacks this prefix.
_BODY = "model."


class Checkpoint:
    """The tensors in some safetensors files, by their names in transformers' model."""

    def __init__(self, paths: list[str]) -> None:
        self._places: dict[str, tuple[str, str]] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except SafetensorError as error:
                raise ValueError(f"its {Path(path).name} is damaged: {error}") from error
            self._places |= {key.removeprefix(_BODY): (path, key) for key in keys}

    def __contains__(self, name: str) -> bool:
        return name.removeprefix(_BODY) in self._places

    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor in bfloat16. Its file stays mapped for only as long as the caller keeps the tensor.

        Raises `ValueError` if it is missing or not of this shape, and `Unavailable` if it is not of floats.
        """
        if name not in self:
            raise ValueError(f"its checkpoint lacks weights, such as {name}.")
        path, key = self._places[name.removeprefix(_BODY)]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.dtype not in _FLOATS:
            raise Unavailable(f"its {name} is of type {str(tensor.dtype).removeprefix('torch.')}")
        if tensor.shape != shape:
            found, wanted = list(tensor.shape), list(shape)
            raise ValueError(f"its {name} has the shape {found}, where config.json calls for {wanted}.")
        return tensor.bfloat16()


def find_checkpoint(name: str, revision: str | None, config: Any) -> Checkpoint:
    """The checkpoint of a folder or hub model, downloaded if need be. Raises `Unavailable`."""

    def find(filename: str) -> str | None:
        return cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)

    if getattr(config, "transformers_weights", None):
        raise Unavailable("config.json names its own file of weights")
    if path := find(SAFE_WEIGHTS_NAME):
        return Checkpoint([path])
    if index := find(SAFE_WEIGHTS_INDEX_NAME):
        return Checkpoint(get_checkpoint_shard_files(name, index, revision=revision)[0])
    raise Unavailable("its weights are not in safetensors files")
