"""Loads a model's tokenizer, for the engine and for the prompt builder alike."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(
    name: str, *, revision: str | None = None, trust_remote_code: bool = False
) -> "PreTrainedTokenizerBase":
    """Load a hub id or a folder. Blocks, and raises `ConfigError`.

    `tokenizer.json` is taken as it is, as model servers take it. `AutoTokenizer` rebuilds it from a
    class, which splits some text differently and imports torch, so it is only the fallback.
    """
    import transformers
    from transformers.utils.hub import cached_file, extract_commit_hash

    from worker.prompting.hub import explain_loading

    revision = revision or "main"

    def find(filename: str) -> str | None:
        return cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)

    tokenizer: PreTrainedTokenizerBase
    # A damaged file makes the tokenizers library raise anything.
    with explain_loading(name, Exception):
        if (found := find("tokenizer.json")) is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
        else:
            revision = extract_commit_hash(found, None) or revision
            load = partial(transformers.PreTrainedTokenizerFast.from_pretrained, name, revision=revision)
            # The hub has named the commit. If its files are here, asking after each only slows the start.
            tokenizer = load(local_files_only=True)
            if not tokenizer.chat_template:  # That is the last file to be downloaded.
                tokenizer = load()
        if not tokenizer.chat_template and (template_file := find("chat_template.json")):
            # Older models that read images keep their template with their processor.
            tokenizer.chat_template = json.loads(Path(template_file).read_bytes())["chat_template"]
        if tokenizer.eos_token is None and (config_file := find("config.json")):
            _adopt_special_tokens(tokenizer, Path(config_file))
    # The context is the backend's to state; this limit would only log warnings.
    tokenizer.model_max_length = 2**62
    # The first use switches off any stored padding and truncation. After it, threads can share it.
    tokenizer.encode("")
    return tokenizer


def _adopt_special_tokens(tokenizer: "PreTrainedTokenizerBase", config_file: Path) -> None:
    """Take BOS and EOS from the model's configuration, where older models such as GPT-2 name them."""
    config = json.loads(config_file.read_bytes())
    for role in ("bos_token", "eos_token"):
        token_id = config.get(f"{role}_id")
        if isinstance(token_id, list):
            token_id = next(iter(token_id), None)
        if token_id is not None and getattr(tokenizer, role) is None:
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(token_id))
