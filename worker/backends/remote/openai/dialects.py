"""How each OpenAI-compatible server differs from the others."""

import json
from dataclasses import replace

from worker.backends.remote.openai.dialect import (
    CHAT_WORDING,
    NEUTRAL,
    USAGE,
    Dialect,
    Fields,
    Preview,
    Route,
    Spelling,
)
from worker.backends.remote.tgi_facts import MAX_GRAMMAR_TOKENS, TGI_WORDING, tgi_grammar, within_tgi_range
from worker.backends.remote.values import Json, section, version_in
from worker.protocol import Grammar


def _same(*names: str) -> dict[str, Spelling]:
    return {name: _called(name) for name in names}


def _called(name: str) -> Spelling:
    return lambda value: {name: value}


def _seed_below(limit: int) -> dict[str, Spelling]:
    return {"seed": lambda seed: {"seed": seed % limit}}


def _json_format(grammar: Grammar) -> Fields:
    described = {"name": grammar.name or "reply", "schema": grammar.value}
    strictness = {} if grammar.strict is None else {"strict": grammar.strict}
    return {"response_format": {"type": "json_schema", "json_schema": described | strictness}}


def _hosted_json_format(grammar: Grammar) -> Fields:
    """A JSON grammar, as a hosted API takes it.

    Without `strict`, OpenAI takes a schema for a hint. With it, it refuses an object left open.
    A grammar with a name was written for OpenAI's API, and goes as it is. Any other has to be enforced.
    """
    if grammar.name is not None or grammar.strict is not None:
        return _json_format(grammar)
    if grammar.value == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    return _json_format(grammar.model_copy(update={"strict": True}))


def _effort_as_arguments(effort: str) -> Fields:
    """The variables that chat templates read, for a server that has no field for the effort."""
    return (
        {"enable_thinking": False}
        if effort == "none"
        else {"enable_thinking": True, "reasoning_effort": effort}
    )


def _is_before(facts: Json, *version: int) -> bool:
    return () < version_in(facts) < version


_BASIC = _same("temperature", "top_p", "frequency_penalty", "presence_penalty")
_STANDARD = _BASIC | _same("logit_bias")
_CHAT_LOGPROBS: dict[str, Spelling] = {
    "logprobs": lambda top: {"logprobs": True} | ({"top_logprobs": top} if top else {})
}
# To some servers 0 means no log-probabilities at all.
_TEXT_LOGPROBS: dict[str, Spelling] = {"logprobs": lambda top: {"logprobs": top or 1}}
_CHAT = _CHAT_LOGPROBS | {"json": _json_format} | _same("reasoning_effort")
_TEMPLATE_ARGUMENTS = _same("chat_template_kwargs")

_GPU_SERVER = _STANDARD | _same("top_k", "min_p", "repetition_penalty", "ignore_eos")
_GPU_SERVER_NEUTRAL = NEUTRAL | {"top_k": -1}

_VLLM_OPTIONS = (
    _GPU_SERVER | _seed_below(2**63) | {"regex": lambda regex: {"structured_outputs": {"regex": regex}}}
)
_VLLM_TEXT: dict[str, Spelling] = {
    "json": _json_format,
    "markers": lambda _: {"skip_special_tokens": False, "spaces_between_special_tokens": False},
}
_VLLM_ALWAYS = USAGE | {"return_token_ids": True}
_VLLM = Dialect(
    chat=Route(
        _VLLM_OPTIONS | _CHAT | _TEMPLATE_ARGUMENTS,
        _VLLM_ALWAYS,
        fills_context=True,
        continuation={"continue_final_message": True, "add_generation_prompt": False},
    ),
    completions=Route(_VLLM_OPTIONS | _TEXT_LOGPROBS | _VLLM_TEXT, _VLLM_ALWAYS),
    neutral=_GPU_SERVER_NEUTRAL,
    reasoning_fields=("reasoning", "reasoning_content"),  # The first name replaced the second.
    throwaway_ids=r"chatcmpl-tool-\w+",
    wording=(
        *CHAT_WORDING,
        r"(?P<overflow>max_\w*tokens=\d+ cannot be greater)\D*(?P<max_budget>\d{1,9})",
        r'(?P<no_tools>("auto" tool choice|tool_choice=(function )?"[\w-]+") requires --)',
    ),
    image_probe_route="/tokenize",
    owner="vllm",
    health_route="/health",
    preview=Preview(
        "/tokenize", lambda it: "".join(map(str, it.get("token_strs") or ())), {"return_token_strs": True}
    ),
    continues_reasoning=True,
    lists_every_model=True,
)

# No seed, which it heeds only in its deterministic mode. No token ids, which fail its chat streams.
_SGLANG_OPTIONS = _GPU_SERVER | _same("regex")
_SGLANG_TEXT: dict[str, Spelling] = {
    "json": lambda grammar: {"json_schema": json.dumps(grammar.value)},
    "markers": lambda _: {"skip_special_tokens": False},
}
_SGLANG = Dialect(
    chat=Route(
        _SGLANG_OPTIONS | _CHAT | _TEMPLATE_ARGUMENTS,
        fills_context=True,
        continuation={"continue_final_message": True},
    ),
    completions=Route(_SGLANG_OPTIONS | _TEXT_LOGPROBS | _SGLANG_TEXT),
    neutral=_GPU_SERVER_NEUTRAL,
    throwaway_ids=r"call_\w+",
    misreads_last_assistant=True,
    owner="sglang",
    health_route="/ready",  # Its /health generates a token.
    info_route="/model_info",
    setup_route="/server_info",
    # Without a parser it takes tools, and shows the markup of a call as the answer.
    lacks=lambda facts: {"tools": not facts.get("tool_call_parser", True)},
    one_model=True,
)

_LLAMA_OPTIONS = (
    _STANDARD
    | _same("top_k", "min_p", "typical_p", "ignore_eos")
    | _seed_below(2**32 - 1)  # The highest 32-bit seed means "random".
    | {"repetition_penalty": _called("repeat_penalty")}
)
_LLAMA_EFFORT: dict[str, Spelling] = {
    "reasoning_effort": lambda effort: {"chat_template_kwargs": _effort_as_arguments(effort)}
}
_LLAMA_TEXT: dict[str, Spelling] = {
    "json": lambda grammar: {"json_schema": grammar.value},
    "markers": _called("preserved_tokens"),
}
_LLAMA_CPP = Dialect(
    chat=Route(_LLAMA_OPTIONS | _CHAT | _LLAMA_EFFORT | _TEMPLATE_ARGUMENTS, fills_context=True),
    completions=Route(_LLAMA_OPTIONS | _TEXT_LOGPROBS | _LLAMA_TEXT, fills_context=True),
    tool_choices=frozenset({"auto", "none", "required"}),
    throwaway_ids=r"[a-zA-Z0-9]{32}",
    misreads_last_assistant=True,
    wording=(
        *CHAT_WORDING,
        # It puts the status 500 on these.
        r"(?P<refusal>Jinja Exception|requires --jinja|not supported with tools)",
        r"(?P<refusal>image input is not supported|Failed to load image)",
        r"(?P<no_tools>tools param requires --jinja|not supported with tools)",
    ),
    owner="llamacpp",
    health_route="/health",
    info_route="/props",
    lacks=lambda facts: {"tools": section(facts, "chat_template_caps").get("supports_tools") is False},
    preview=Preview("/apply-template", lambda it: it.get("prompt")),
    continues_reasoning=True,
    one_model=True,
    keep_alive=False,  # It may drop a connection that is used again right after a stream.
)


def _ollama_lacks(facts: Json) -> dict[str, bool]:
    able = facts.get("capabilities")
    if not isinstance(able, list):
        return {}
    return {"tools": "tools" not in able, "reasoning_effort": "thinking" not in able}


_OLLAMA_OPTIONS = _BASIC | _seed_below(2**31)
_OLLAMA = Dialect(
    chat=Route(_OLLAMA_OPTIONS | _CHAT, fills_context=True),
    # It puts a raw prompt into the chat template, so text appended to one is not a reply so far.
    completions=Route(_OLLAMA_OPTIONS, fills_context=True, continuation=None),
    tool_choices=frozenset({"auto"}),
    reasoning_fields=("reasoning",),
    throwaway_ids=r"call_\w+",
    needs_flat_schemas=True,
    misreads_last_assistant=True,
    wording=(
        *CHAT_WORDING,
        r"(?P<no_tools>\S+ does not support tools)",
        r"(?P<no_effort>does not support thinking|invalid (reasoning|think) value)",
    ),
    setup_route="POST /api/show",
    lacks=_ollama_lacks,
    preview=Preview(
        "/v1/chat/completions",
        lambda it: section(it, "_debug_info").get("rendered_template"),
        # A release that lacks the first field generates, and the others keep that short.
        {"_debug_render_only": True, "stream": False, "max_tokens": 1},
        is_required=True,
    ),
    lists_every_model=True,
)

_TGI_OPTIONS = _same("temperature", "frequency_penalty", "seed") | {
    "top_p": lambda mass: {"top_p": within_tgi_range(mass)}
}
_TGI_CHAT_OPTIONS: dict[str, Spelling] = {
    # It has no presence penalty, and reads that field as a repetition penalty less 2.
    "repetition_penalty": lambda penalty: {"presence_penalty": penalty - 2},
    "json": lambda grammar: {"response_format": tgi_grammar(grammar)},
    "regex": lambda regex: {"response_format": {"type": "regex", "value": regex}},
}
_TGI = Dialect(
    chat=Route(_TGI_OPTIONS | _TGI_CHAT_OPTIONS | _CHAT_LOGPROBS),
    completions=Route(_TGI_OPTIONS | _same("repetition_penalty"), always={}),
    neutral={},  # It has no defaults, and refuses some neutral values.
    reasoning_fields=(),
    throwaway_ids=r"\d+",
    misreads_last_assistant=True,
    media=frozenset(),  # A model without vision would read an image's base64 as text.
    fetches_image_links=True,
    max_grammar_tokens=MAX_GRAMMAR_TOKENS,
    wording=(*CHAT_WORDING, *TGI_WORDING, r"(?P<no_tools>and tools are mutually exclusive)"),
    health_route="/health",
    info_route="/info",
    lacks=lambda facts: {"continuation": _is_before(facts, 3, 0), "tools": _is_before(facts, 3, 2)},
    one_model=True,
    model_field="tgi",  # Any other name is taken for an adapter's.
)

# No log-probabilities: with a transformers model they are the likeliest token's, not the drawn one's.
_WEBUI_OPTIONS = (
    _STANDARD
    | _same("top_k", "min_p", "typical_p", "repetition_penalty")
    | _seed_below(2**31)
    | {"ignore_eos": _called("ban_eos_token"), "markers": lambda _: {"skip_special_tokens": False}}
)
_WEBUI = Dialect(
    chat=Route(
        _WEBUI_OPTIONS | {"reasoning_effort": _effort_as_arguments},
        fills_context=True,
        continuation={"continue_": True},
        echoes=True,
    ),
    completions=Route(_WEBUI_OPTIONS),
    tool_choices=frozenset({"auto"}),
    throwaway_ids=r"call_\w+",
    media=frozenset(),  # A model without vision would answer as if there were no image.
    info_route="/v1/internal/model/info",
    one_model=True,
)

_HOSTED_OPTIONS = _STANDARD | _seed_below(2**63)
_HOSTED_CHAT = _HOSTED_OPTIONS | _CHAT | {"json": _hosted_json_format}
# A gateway passes on the words of any server behind it.
_ANY_WORDING = (
    *dict.fromkeys(pattern for it in (_VLLM, _LLAMA_CPP, _OLLAMA, _TGI) for pattern in it.wording),
    r"(?P<no_tools>(?P<refusal>No endpoints found that support tool use))",
    r"(?P<refusal>No endpoints found that support image input)",
)
_GENERIC = Dialect(
    chat=Route(_HOSTED_CHAT | _TEMPLATE_ARGUMENTS, fills_context=True, continuation=None),
    completions=Route(_HOSTED_OPTIONS | _TEXT_LOGPROBS),
    wording=_ANY_WORDING,
    is_hosted=True,
)
_OPENAI = replace(
    _GENERIC,
    chat=Route(_HOSTED_CHAT, budget="max_completion_tokens", fills_context=True, continuation=None),
    throwaway_ids=r"call_[a-zA-Z0-9]{24}",
    media=frozenset({"image", "file"}),
    hosts=("api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"),
)

DIALECTS = {
    "vllm": _VLLM,
    "sglang": _SGLANG,
    "llamacpp": _LLAMA_CPP,
    "ollama": _OLLAMA,
    "tgi": _TGI,
    "webui": _WEBUI,
    "openai": _OPENAI,
    "generic": _GENERIC,
}

RESERVED = frozenset(
    """
    model messages prompt prompt_embeds input_ids input_embeds suffix system_prompt
    stream echo n n_cmpl best_of
    max_tokens max_completion_tokens max_new_tokens max_output_tokens n_predict num_predict
    auto_max_new_tokens
    continue_ continue_final_message add_generation_prompt tools tool_choice functions
    """.split()  # noqa: SIM905
)
"""Every name that one of these servers has for the model, the prompt, the budget or the answer's form."""

OPERATOR_ONLY = frozenset(
    """
    models provider route fallbacks api_base base_url api_key extra_body options lora lora_path adapter_id
    chat_template chat_template_str instruction_template instruction_template_str character preset context
    documents generation_prompt tool_prompt user_input
    mode chat_instruct_command greeting user_bio user_name bot_name name1 name2
    logits_processors custom_logit_processor kv_transfer_params bootstrap_host bootstrap_port bootstrap_room
    ec_transfer_params vllm_xargs mm_payload custom_params routed_dp_rank disagg_prefill_dp_rank session_id
    id_slot rid request_id session_params priority service_tier keep_alive stream_options
    """.split()  # noqa: SIM905
)
"""What chooses weights, rewrites the prompt, or reaches past one request on a server or a gateway."""
