"""How each OpenAI-compatible server differs from the others."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from worker.backends.remote.base import within_tgi_range

Fields = Mapping[str, Any]
Spelling = Callable[[Any], Fields]
"""From an option's value to the fields of a request."""


@dataclass(frozen=True, kw_only=True)
class Route:
    """What a server's chat route, or its completions route, takes."""

    options: Mapping[str, Spelling]
    """By our names. `json` and `regex` are the grammars, and `logprobs` gets the number of alternatives."""
    always: Fields = field(default_factory=dict)
    """Sent unless an option replaces it. Mostly turns off the server's own sampling defaults."""
    budget: str = "max_tokens"
    continuation: Fields | None = None
    """Sent with a reply that is to go on. `None` if the server would start anew."""
    echoes: bool = False
    """It sends and counts the reply so far as part of a continuation."""


@dataclass(frozen=True, kw_only=True)
class Dialect:
    title: str
    chat: Route
    completions: Route
    tool_choices: frozenset[str] = frozenset({"auto", "none", "required", "named"})

    # It is recognized by a model's `owned_by`, by its host's name, or by a field of a route's JSON.
    owner: str | None = None
    hosts: tuple[str, ...] = ()
    probe_route: tuple[str, str] | None = None
    since: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """From which `version` in its probe_route its chat route has `continuation` and `tools`."""

    health_route: str | None = None
    """Cheap enough to ask every second."""
    tool_support: tuple[str, str, str] | None = None
    """A route, and two keys into its JSON, that give `false` when the model's template has no tools."""
    one_model: bool = False
    """It serves its model under any name."""
    lists_every_model: bool = False
    model_field: str | None = None
    """Sent in place of the model's name."""
    keep_alive: bool = True


def _same(*names: str) -> dict[str, Spelling]:
    return {name: _called(name) for name in names}


def _called(name: str) -> Spelling:
    return lambda value: {name: value}


def _seed_below(limit: int) -> dict[str, Spelling]:
    return {"seed": lambda seed: {"seed": seed % limit}}


def _json_format(schema: Fields, **more: bool) -> Fields:
    described = {"name": "reply", "schema": schema, **more}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _strict_json_format(schema: Fields) -> Fields:
    """Without `strict`, OpenAI takes a schema for a hint. With it, it refuses an object left open."""
    if schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    return _json_format(schema, strict=True)


_USAGE = {"stream_options": {"include_usage": True}}
_BASIC = _same("temperature", "top_p", "frequency_penalty", "presence_penalty")
_STANDARD = _BASIC | _same("logit_bias")
_CHAT_LOGPROBS: dict[str, Spelling] = {
    "logprobs": lambda top: {"logprobs": True} | ({"top_logprobs": top} if top else {})
}
# To some servers 0 means no log-probabilities at all.
_TEXT_LOGPROBS: dict[str, Spelling] = {"logprobs": lambda top: {"logprobs": top or 1}}
_JSON: dict[str, Spelling] = {"json": _json_format}
_UNSHAPED = {"temperature": 1, "top_p": 1, "min_p": 0}
_PREFILL = {"continue_final_message": True, "add_generation_prompt": False}

_GENERIC = Dialect(
    title="Other OpenAI APIs",
    chat=Route(
        options=_STANDARD | _seed_below(2**63) | _CHAT_LOGPROBS | {"json": _strict_json_format}, always=_USAGE
    ),
    completions=Route(
        options=_STANDARD | _seed_below(2**63) | _TEXT_LOGPROBS, always=_USAGE, continuation={}
    ),
)

_OPENAI = replace(
    _GENERIC,
    title="OpenAI",
    chat=replace(_GENERIC.chat, budget="max_completion_tokens"),
    hosts=("api.openai.com", ".openai.azure.com"),
)

_GPU_SERVER = _STANDARD | _same("top_k", "min_p", "repetition_penalty", "ignore_eos")
_GPU_SERVER_ALWAYS = _USAGE | _UNSHAPED | {"top_k": -1, "repetition_penalty": 1}

_VLLM_OPTIONS = (
    _GPU_SERVER
    | _seed_below(2**63)
    | _JSON
    | {"regex": lambda regex: {"structured_outputs": {"regex": regex}}}
)
_VLLM_ALWAYS = _GPU_SERVER_ALWAYS | {"return_token_ids": True}
_VLLM = Dialect(
    title="vLLM",
    chat=Route(options=_VLLM_OPTIONS | _CHAT_LOGPROBS, always=_VLLM_ALWAYS, continuation=_PREFILL),
    completions=Route(options=_VLLM_OPTIONS | _TEXT_LOGPROBS, always=_VLLM_ALWAYS, continuation={}),
    owner="vllm",
    health_route="/health",
    lists_every_model=True,
)

# No seed, which it heeds only in its deterministic mode. No token ids, which fail its chat streams.
_SGLANG_OPTIONS = _GPU_SERVER | _same("regex")
_SGLANG = Dialect(
    title="SGLang",
    chat=Route(
        options=_SGLANG_OPTIONS | _CHAT_LOGPROBS | _JSON,
        always=_GPU_SERVER_ALWAYS,
        continuation={"continue_final_message": True},
    ),
    completions=Route(
        options=_SGLANG_OPTIONS
        | _TEXT_LOGPROBS
        | {"json": lambda schema: {"json_schema": json.dumps(schema)}},
        always=_GPU_SERVER_ALWAYS,
        continuation={},
    ),
    owner="sglang",
    health_route="/v1/models",  # Its /health generates a token.
    one_model=True,
)

_LLAMA_OPTIONS = (
    _STANDARD
    | _same("top_k", "min_p", "typical_p", "ignore_eos")
    | _seed_below(2**32 - 1)  # The highest 32-bit seed means "random".
    | {"repetition_penalty": _called("repeat_penalty")}
)
_LLAMA_ALWAYS = _USAGE | _UNSHAPED | {"top_k": 0}
_LLAMA_CPP = Dialect(
    title="llama.cpp",
    chat=Route(options=_LLAMA_OPTIONS | _CHAT_LOGPROBS | _JSON, always=_LLAMA_ALWAYS, continuation={}),
    completions=Route(
        options=_LLAMA_OPTIONS | _TEXT_LOGPROBS | {"json": _called("json_schema")},
        always=_LLAMA_ALWAYS,
        continuation={},
    ),
    tool_choices=frozenset({"auto", "none", "required"}),
    owner="llamacpp",
    health_route="/health",
    tool_support=("/props", "chat_template_caps", "supports_tools"),
    one_model=True,
    keep_alive=False,  # It may drop a connection that is used again right after a stream.
)

_OLLAMA_OPTIONS = _BASIC | _seed_below(2**31)
_OLLAMA = Dialect(
    title="Ollama",
    chat=Route(options=_OLLAMA_OPTIONS | _CHAT_LOGPROBS | _JSON, always=_USAGE, continuation={}),
    # It puts a raw prompt into the chat template, so text appended to one is not a reply so far.
    completions=Route(options=_OLLAMA_OPTIONS | _TEXT_LOGPROBS, always=_USAGE),
    tool_choices=frozenset({"auto"}),
    probe_route=("/api/version", "version"),
    health_route="/api/version",
    lists_every_model=True,
)

_TGI_OPTIONS = _same("temperature", "frequency_penalty", "seed") | {
    "top_p": lambda mass: {"top_p": within_tgi_range(mass)}
}
_TGI = Dialect(
    title="TGI's /v1",
    chat=Route(
        options=_TGI_OPTIONS
        | _CHAT_LOGPROBS
        | {
            # It has no presence penalty, and reads that field as a repetition penalty less 2.
            "repetition_penalty": lambda penalty: {"presence_penalty": penalty - 2},
            "json": lambda schema: {"response_format": {"type": "json", "value": schema}},
            "regex": lambda regex: {"response_format": {"type": "regex", "value": regex}},
        },
        always=_USAGE,
        continuation={},
    ),
    completions=Route(options=_TGI_OPTIONS | _same("repetition_penalty"), continuation={}),
    probe_route=("/info", "max_total_tokens"),
    since={"continuation": (3, 0), "tools": (3, 2)},
    health_route="/health",
    one_model=True,
    model_field="tgi",  # Any other name is taken for an adapter's.
)

# No log-probabilities: with a transformers model they are the likeliest token's, not the drawn one's.
_WEBUI_OPTIONS = (
    _STANDARD
    | _same("top_k", "min_p", "typical_p", "repetition_penalty")
    | _seed_below(2**31)
    | {"ignore_eos": _called("ban_eos_token")}
)
_WEBUI_ALWAYS = _USAGE | _UNSHAPED | {"top_k": 0}
_WEBUI = Dialect(
    title="webui's /v1",
    chat=Route(options=_WEBUI_OPTIONS, always=_WEBUI_ALWAYS, continuation={"continue_": True}, echoes=True),
    completions=Route(options=_WEBUI_OPTIONS, always=_WEBUI_ALWAYS, continuation={}),
    tool_choices=frozenset({"auto"}),
    probe_route=("/v1/internal/health", "status"),
    health_route="/v1/internal/health",
    one_model=True,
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


def declared_options(route: Route) -> frozenset[str]:
    """The route's options, as `Capabilities` names them."""
    names = {"grammar" if name in ("json", "regex") else name for name in route.options}
    return frozenset(names | {"extra"} | ({"top_n_tokens"} if "logprobs" in names else set()))
