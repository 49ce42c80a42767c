"""The models that an Open-Assistant server's clients can ask for."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class ModelConfig:
    """A model, as the server knows it. Work is routed by all four fields, so they must match exactly."""

    model_id: str
    max_input_length: int = 512
    max_total_length: int = 1024
    quantized: bool = False


# A name with {q} stands for two: a full-precision model without the letter, and a quantized one with it.
_TABLE = (
    ("_lorem", "_lorem", 128, 256),
    ("distilgpt2", "distilgpt2", 512, 1024),
    ("OA_SFT_Pythia_12B{q}", "OpenAssistant/oasst-sft-1-pythia-12b", 1024, 2048),
    ("OA_SFT_Pythia_12B{q}_4", "OpenAssistant/oasst-sft-4-pythia-12b-epoch-3.5", 1024, 2048),
    ("OA_SFT_Llama_7B", "OpenAssistant/oasst_sft_llama_7b_mask_1000", 1024, 2048),
    ("OA_SFT_Llama_13B{q}", "OpenAssistant/oasst_sft_llama_13b_mask_1500", 1024, 2048),
    ("OA_SFT_Llama_30B{q}", "OpenAssistant/llama_30b_oasst_latcyr_1000", 1024, 1792),
    ("OA_SFT_Llama_30B{q}_2", "OpenAssistant/llama_30b_oasst_latcyr_400", 1024, 1792),
    ("OA_SFT_Llama_30B{q}_5", "OpenAssistant/oasst-sft-5-llama-30b-epoch-1", 1024, 1792),
    ("OA_SFT_Llama_30B{q}_6", "OpenAssistant/oasst-sft-6-llama-30b", 1024, 1792),
    ("OA_SFT_Llama_30B{q}_7", "OpenAssistant/oasst-sft-7-llama-30b", 1024, 1792),
    ("OA_SFT_Llama_30B_7e3", "OpenAssistant/oasst-sft-7e3-llama-30b", 1024, 1792),
    ("OA_RLHF_Llama_30B_2_7k", "OpenAssistant/oasst-rlhf-2-llama-30b-7k-steps", 1024, 1792),
    ("Carper_RLHF_13B{q}_1", "CarperAI/vicuna-13b-fine-tuned-rlhf", 1024, 2048),
    ("OA_SFT_Llama2_70B_10", "OpenAssistant/llama2-70b-oasst-sft-v10", 3072, 4096),
    ("OA_SFT_CodeLlama_13B_10", "OpenAssistant/codellama-13b-oasst-sft-v10", 8192, 12288),
)

MODEL_CONFIGS: Mapping[str, ModelConfig] = MappingProxyType(
    {
        name.format(q=letter): ModelConfig(model_id, max_input, max_total, quantized=bool(letter))
        for name, model_id, max_input, max_total in _TABLE
        for letter in (("", "q") if "{q}" in name else ("",))
    }
)
