"""Small models with random weights, saved as a checkpoint is, with tokenizers to match."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

VOCABULARY = 400
"""More than either tokenizer has, as real heads are padded too."""
EOS = 2

_TEXT = 'The quick brown fox jumps over the lazy dog, and a café says {"name": true}. 日本 🙂\n'
_SPECIAL = ["<unk>", "<s>", "</s>"]
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


@functools.cache
def byte_level_tokenizer():
    """Of GPT-2's kind: a token may end anywhere inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    return _wrap(tokenizer)


@functools.cache
def byte_fallback_tokenizer():
    """Of Llama 2's kind: a space opens every text, and rare characters are spelled in bytes."""
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    merges = [("▁", letter) for letter in letters[1:]]
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(tokenizer)


def _wrap(tokenizer):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def shape(**changes):
    """Arguments for a configuration class. `None` leaves one out."""
    return {name: value for name, value in (_SHAPE | changes).items() if value is not None}


def make_model(architecture="LlamaForCausalLM", *, config=None, **changes):
    """Its weights are large enough for the context to matter, and exact in bfloat16."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(config or kind.config_class(**shape(**changes))).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
        else:
            # Norms start at one and biases at zero, which would hide a mistake in either.
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        parameter.copy_(parameter.bfloat16())
    return model


def save_model(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return str(folder)
