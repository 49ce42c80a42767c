"""SmolLM2's tokenizer, dressed up as other models' are."""

from functools import cache

from tokenizers.processors import TemplateProcessing

from harness.models import SMOLLM
from worker.prompting.tokenizer import load_tokenizer

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('There is no system role') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<|call|>{{ c.function | tojson }}<|done|>{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>"
)
RESPONSES = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<|call|>", "close": "<|done|>", "repeats": True, "content": "json"},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}

plain = cache(load_tokenizer)


@cache
def adding_bos():
    """Like Llama 2: its template and its tokenizer each add a BOS, and its markers are plain text."""
    tokenizer = load_tokenizer(SMOLLM)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = INSTRUCT
    return tokenizer


@cache
def knowing_tools():
    """It has a tool format of its own, and its template opens a thought."""
    tokenizer = load_tokenizer(SMOLLM)
    tokenizer.add_tokens(["<|call|>", "<|done|>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = WITH_TOOLS, RESPONSES
    return tokenizer
