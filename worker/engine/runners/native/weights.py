"""Copies a checkpoint's weights into memory of the kernel's own, where each is held once."""

import numpy as np
import torch
from torch import Tensor

from worker.engine.runners.native.checkpoint import Checkpoint
from worker.engine.runners.native.config import NativeConfig
from worker.engine.runners.native.library import Kernel, LayerWeights, Matrix, ModelWeights, Unavailable

_CACHE_LINE = 64
_SLAB_BYTES = 256 * 2**20
_NO_WINDOW = 2**31 - 1
_EMBEDDINGS, _HEAD = "model.embed_tokens", "lm_head"


class Arena:
    """Owns the memory that the kernel points into.

    The memory comes in large slabs, for which numpy asks for huge pages, and is committed as it is written.
    """

    def __init__(self) -> None:
        self._slabs: list[np.ndarray] = []
        self._unused = np.empty(0, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size > len(self._unused):
            slab = np.empty(max(size, _SLAB_BYTES) + _CACHE_LINE, np.uint8)
            self._slabs.append(slab)
            self._unused = slab[-slab.ctypes.data % _CACHE_LINE :]
        block, self._unused = self._unused[:size], self._unused[size + -size % _CACHE_LINE :]
        return block

    def keep(self, values: np.ndarray) -> int:
        """Copies `values` into the arena as float32, and returns the address of the copy."""
        block = self.allocate(4 * len(values))
        block.view(np.float32)[:] = values
        return block.ctypes.data


class Packer:
    """Packs one checkpoint into an arena, with its matrices in bfloat16 or int8."""

    def __init__(
        self, config: NativeConfig, checkpoint: Checkpoint, arena: Arena, kernel: Kernel, *, int8: bool
    ) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._arena = arena
        self._kernel = kernel
        self._int8 = int8

    def pack_model(self) -> ModelWeights:
        """The whole model, without a cache. Raises what `Checkpoint.read` raises."""
        config = self._config
        frequencies, rope_scale = config.rope()
        if config.head_dim != 2 * len(frequencies):
            raise Unavailable("its position encoding does not cover a whole head")
        layers = [self._pack_layer(number) for number in range(config.num_hidden_layers)]
        embeddings, head = self._pack_embeddings_and_head()
        return ModelWeights(
            layers=(LayerWeights * len(layers))(*layers),
            final_norm=self._keep_norm("model.norm", config.hidden_size),
            rope_frequencies=self._arena.keep(frequencies.numpy()),
            embeddings=embeddings,
            head=head,
            layer_count=len(layers),
            hidden_size=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            norm_epsilon=config.rms_norm_eps,
            rope_scale=rope_scale,
        )

    def _pack_layer(self, number: int) -> LayerWeights:
        config, layer = self._config, f"model.layers.{number}"
        hidden, inner, head_size = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size

        def pack(block: str, inputs: int, **outputs: int) -> Matrix:
            """One matrix from the named projections, which take the same inputs."""
            sizes = {f"{layer}.{block}.{name}": size for name, size in outputs.items()}
            weights = [self._checkpoint.read(f"{name}.weight", size, inputs) for name, size in sizes.items()]
            join = self._interleave if "gate_proj" in outputs else self._stack
            rows = join([_row_addresses(weight) for weight in weights])
            matrix = self._pack_rows(rows, inputs, int8=self._int8)
            if config.has_bias(f"{block}.{next(iter(outputs))}"):
                biases = [self._read_vector(f"{name}.bias", size) for name, size in sizes.items()]
                matrix.bias = self._arena.keep(join(biases))
            return matrix

        def head_norm(name: str) -> int | None:
            has_norms = config.model_type == "qwen3"
            return self._keep_norm(f"{layer}.self_attn.{name}", head_size) if has_norms else None

        return LayerWeights(
            attention_norm=self._keep_norm(f"{layer}.input_layernorm", hidden),
            query_key_value=pack("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            query_norm=head_norm("q_norm"),
            key_norm=head_norm("k_norm"),
            attention_output=pack("self_attn", queries, o_proj=hidden),
            mlp_norm=self._keep_norm(f"{layer}.post_attention_layernorm", hidden),
            gate_up=pack("mlp", hidden, gate_proj=inner, up_proj=inner),
            down=pack("mlp", inner, down_proj=hidden),
            window=config.window(number) or _NO_WINDOW,
        )

    def _pack_embeddings_and_head(self) -> tuple[Matrix, Matrix]:
        """As in transformers, either one stands for both if they are tied, unless the files' two differ."""
        config, names = self._config, [f"{_EMBEDDINGS}.weight", f"{_HEAD}.weight"]
        if config.tie_word_embeddings:
            names = [name for name in names if name in self._checkpoint] or names
        tables = [self._checkpoint.read(name, config.vocab_size, config.hidden_size) for name in names]
        if len(tables) == 2 and torch.equal(*tables):
            del tables[1]
        rows = [self._stack([_row_addresses(table)]) for table in tables]
        head = self._pack_rows(rows[-1], config.hidden_size, int8=self._int8)
        # A step reads only a few embeddings, so int8 would lose precision there and gain no speed.
        embeddings = head if len(rows) == 1 else self._pack_rows(rows[0], config.hidden_size, int8=False)
        return embeddings, head

    def _pack_rows(self, addresses: np.ndarray, inputs: int, *, int8: bool) -> Matrix:
        """A matrix with an output for each address, where its weights lie. An address of 0 is padding."""
        padded = inputs + -inputs % self._kernel.group_size
        matrix = Matrix(inputs=padded, outputs=len(addresses), is_int8=int8)
        matrix.strips = self._arena.allocate(self._kernel.packed_bytes(matrix)).ctypes.data
        self._kernel.pack(matrix, addresses, inputs, torch.get_num_threads())
        return matrix

    def _stack(self, parts: list[np.ndarray]) -> np.ndarray:
        """The outputs of each part in turn, padded with zeros."""
        joined = np.concatenate(parts)
        return np.pad(joined, (0, -len(joined) % self._kernel.group_size))

    def _interleave(self, parts: list[np.ndarray]) -> np.ndarray:
        """A vector of outputs from each part in turn, which is how the kernel pairs gate and up."""
        vectors = [self._stack([part]).reshape(-1, self._kernel.lanes) for part in parts]
        return np.stack(vectors, 1).ravel()

    def _keep_norm(self, name: str, size: int) -> int:
        return self._arena.keep(self._read_vector(f"{name}.weight", size))

    def _read_vector(self, name: str, size: int) -> np.ndarray:
        return self._checkpoint.read(name, size).float().numpy()


def _row_addresses(weight: Tensor) -> np.ndarray:
    """Where each row lies, for as long as the caller keeps `weight`."""
    return weight.data_ptr() + np.arange(len(weight), dtype=np.int64) * weight.stride(0) * weight.itemsize
