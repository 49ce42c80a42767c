"""Writes the table of model families in docs/models.md: `python -m tests.docs.models_page`.

The formats are those that the worker finds in a small template of each family, and the engine's path follows
from the family's architecture.
"""

import re
from dataclasses import replace
from types import SimpleNamespace

from harness.processes import ROOT
from tests.support.families import FAMILIES, THINK, template_of
from worker.engine import architectures

PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"\| Family \|.*\n(?:\|.*\n)*")
_NO_TOOLS = "{% for m in messages %}<|role|>{{ m.role }} {{ m.content }}<|over|>{% endfor %}"


def _like(name, **changes):
    return replace(FAMILIES[name], **changes).source


_UNTHINKING = {"thought": ("", ""), "opens_thought": False}
MODELS = [
    ("Llama 3.1 to 3.3", _like("llama3"), "llama", "LlamaForCausalLM"),
    ("Qwen 2.5", _like("think+hermes", **_UNTHINKING), "qwen2", "Qwen2ForCausalLM"),
    ("Qwen 3", _like("think+hermes"), "qwen3", "Qwen3ForCausalLM"),
    ("Qwen 3 Coder", _like("think+qwen-xml", **_UNTHINKING), "qwen3_moe", "Qwen3MoeForCausalLM"),
    ("Qwen 3.5", _like("think+qwen-xml"), "qwen3_5", "Qwen3_5ForConditionalGeneration"),
    ("Nemotron 3", _like("think+qwen-xml"), "nemotron_h", "NemotronHForCausalLM"),
    ("Mistral Nemo", _like("mistral-json"), "mistral", "MistralForCausalLM"),
    ("Mistral Small 3.2", _like("mistral"), "mistral3", "Mistral3ForConditionalGeneration"),
    ("Ministral 3 Reasoning", _like("mistral-think+mistral"), "mistral3", "Mistral3ForConditionalGeneration"),
    ("gpt-oss", _like("harmony-analysis+harmony"), "gpt_oss", "GptOssForCausalLM"),
    ("DeepSeek R1, distilled into Llama", _like("think+deepseek-v3"), "llama", "LlamaForCausalLM"),
    ("DeepSeek V3.1", _like("deepseek-v3.1", thought=THINK), "deepseek_v3", "DeepseekV3ForCausalLM"),
    ("GLM 4.5 to 4.7", _like("think+glm"), "glm4_moe", "Glm4MoeForCausalLM"),
    ("Kimi K2", _like("kimi"), "kimi_k2", "DeepseekV3ForCausalLM"),
    ("Gemma 3", _NO_TOOLS, "gemma3", "Gemma3ForConditionalGeneration"),
    ("Gemma 4", _like("gemma4-thought+gemma4"), "gemma4", "Gemma4ForConditionalGeneration"),
    ("Granite 3.3", _like("granite", thought=THINK), "granite", "GraniteForCausalLM"),
    ("Command R7B", _like("command-r-thinking+command-r"), "cohere2", "Cohere2ForCausalLM"),
    ("LFM 2.5", _like("lfm2", thought=THINK), "lfm2", "Lfm2ForCausalLM"),
    ("SmolLM2", _NO_TOOLS, "llama", "LlamaForCausalLM"),
    ("SmolLM3", _like("think+hermes"), "smollm3", "SmolLM3ForCausalLM"),
]
"""Each family's name, a template like its own, and its `model_type` and architecture."""


def engine_path(model_type, architecture):
    config = SimpleNamespace(model_type=model_type, hidden_act="silu")
    config.get_text_config = lambda: config
    if architectures.why_not_native(config) is None:
        return "Native"
    return "Portable" if architecture in architectures.BATCHED else "Plain"


def render():
    rows = ["| Family | Reasoning | Tool format | Engine path |", "|---|---|---|---|"]
    for name, source, *architecture in MODELS:
        format = template_of(source).format
        thought = f"`{format.thought.name}`" if format.thought else "None"
        calls = format.calls.name if format.calls else "prompted"
        rows.append(f"| {name} | {thought} | `{calls}` | {engine_path(*architecture)} |")
    return _TABLE.sub(lambda _: "\n".join(rows) + "\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(render())
