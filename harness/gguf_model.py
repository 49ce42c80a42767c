"""Converts a SmolLM checkpoint to a bf16 GGUF file, so that llama.cpp runs the same weights as we do.

python -m harness.gguf_model HuggingFaceTB/SmolLM2-135M-Instruct model.gguf
"""

import json
import os
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize


def write_gguf(model_id, path):
    """Writes the file unless it is there, and returns its path. Safe in several processes at once."""
    path = Path(path)
    if path.exists():
        return path

    def read(name):
        return Path(hf_hub_download(model_id, name)).read_bytes()

    config = json.loads(read("config.json"))
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    writer = gguf.GGUFWriter(unfinished, arch="llama")
    writer.add_name(model_id)
    _describe_shape(writer, config)
    _describe_vocabulary(writer, json.loads(read("tokenizer.json")), config)
    writer.add_chat_template(json.loads(read("tokenizer_config.json"))["chat_template"])
    _add_weights(writer, deserialize(read("model.safetensors")), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)


def _head_size(config):
    return config["hidden_size"] // config["num_attention_heads"]


def _describe_shape(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_rope_dimension_count(_head_size(config))
    for key, add in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        add(config[key])


def _describe_vocabulary(writer, tokenizer, config):
    spellings = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(spellings)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            kinds[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([spellings[number] for number in range(len(spellings))])
    writer.add_token_types(kinds)
    writer.add_token_merges(merges if isinstance(merges[0], str) else [" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _add_weights(writer, tensors, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    size = _head_size(config)
    # transformers rotates row i of a head with row i + size/2, and llama.cpp with its neighbour.
    neighbours = np.arange(size).reshape(2, -1).T.ravel()
    for name, tensor in sorted(tensors):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, and only BF16 checkpoints are converted")
        bits = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            bits = bits.reshape(-1, size, bits.shape[1])[:, neighbours].reshape(bits.shape)
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if bits.ndim == 1:
            # Norms have to be float32, of which bf16 is the upper half.
            writer.add_tensor(gguf_name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            raw = np.ascontiguousarray(bits).view(np.uint8)
            writer.add_tensor(gguf_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
