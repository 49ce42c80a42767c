"""How each OpenAI-compatible server differs from the others."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from worker.backends.remote.errors import COMMON_WORDING, Wording
from worker.backends.remote.tgi_facts import TGI_WORDING, within_tgi_range

Fields = Mapping[str, Any]
Spelling = Callable[[Any], Fields]
"""From an option's value to the fields of a request."""

_USAGE = {"stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Route:
    """What a server's chat route, or its completions route, takes."""

    options: Mapping[str, Spelling]
    """By our names. `json` and `regex` are the grammars, and `logprobs` gets the number of alternatives."""
    always: Fields = field(default_factory=_USAGE.copy)
    """Sent unless an option replaces it. Mostly turns off the server's own sampling defaults."""
    budget: str = "max_tokens"
    continuation: Fields | None = field(default_factory=dict)
    """Sent with a reply that is to go on. `None` if the server would start anew."""
    echoes: bool = False
    """The server sends and counts the reply so far as part of a continuation."""

    @property
    def declared_options(self) -> frozenset[str]:
        """The options, as `Capabilities` names them."""
        names = {"grammar" if name in ("json", "regex") else name for name in self.options}
        return frozenset(names | {"extra"} | ({"top_n_tokens"} if "logprobs" in names else set()))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One kind of server. It is recognized by `owner`, by `hosts`, or by its entry in `PROBE_ROUTES`."""

    chat: Route
    completions: Route
    tool_choices: frozenset[str] = frozenset({"auto", "none", "required", "named"})
    wording: Wording = COMMON_WORDING
    owner: str | None = None
    """The `owned_by` of its models."""
    hosts: tuple[str, ...] = ()
    is_hosted: bool = False
    """The server may count our requests, so it is seldom checked."""
    health_route: str | None = None
    """For a server whose list of models can be read while it is unhealthy."""
    info_route: str | None = None
    """Says more about the model than the list of models does."""
    since: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """From which `version` in its `info_route` the chat route has `continuation` and `tools`."""
    preview_route: str | None = None
    """Shows the prompt of a chat request. A thought is continued only if the prompt ends in it."""
    one_model: bool = False
    """The server answers with its one model under any name."""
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


_BASIC = _same("temperature", "top_p", "frequency_penalty", "presence_penalty")
_STANDARD = _BASIC | _same("logit_bias")
_CHAT_LOGPROBS: dict[str, Spelling] = {
    "logprobs": lambda top: {"logprobs": True} | ({"top_logprobs": top} if top else {})
}
# To some servers 0 means no log-probabilities at all.
_TEXT_LOGPROBS: dict[str, Spelling] = {"logprobs": lambda top: {"logprobs": top or 1}}
_JSON: dict[str, Spelling] = {"json": _json_format}
_NEUTRAL = _USAGE | {"temperature": 1, "top_p": 1, "min_p": 0, "top_k": 0}

_GPU_SERVER = _STANDARD | _same("top_k", "min_p", "repetition_penalty", "ignore_eos")
_GPU_SERVER_NEUTRAL = _NEUTRAL | {"top_k": -1, "repetition_penalty": 1}

_VLLM_REGEX: dict[str, Spelling] = {"regex": lambda regex: {"structured_outputs": {"regex": regex}}}
_VLLM_OPTIONS = _GPU_SERVER | _seed_below(2**63) | _JSON | _VLLM_REGEX
_VLLM_ALWAYS = _GPU_SERVER_NEUTRAL | {"return_token_ids": True}
_VLLM_PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
_VLLM = Dialect(
    chat=Route(_VLLM_OPTIONS | _CHAT_LOGPROBS, _VLLM_ALWAYS, continuation=_VLLM_PREFILL),
    completions=Route(_VLLM_OPTIONS | _TEXT_LOGPROBS, _VLLM_ALWAYS),
    # It cuts any budget up to the length of its context itself.
    wording=(*COMMON_WORDING, r"(?P<overflow>max_tokens=\d+ cannot be greater)\D*(?P<room>\d{1,9})"),
    owner="vllm",
    health_route="/health",
    lists_every_model=True,
)

# No seed, which it heeds only in its deterministic mode. No token ids, which fail its chat streams.
_SGLANG_OPTIONS = _GPU_SERVER | _same("regex")
_SGLANG_JSON: dict[str, Spelling] = {"json": lambda schema: {"json_schema": json.dumps(schema)}}
_SGLANG_PREFILL = {"continue_final_message": True}
_SGLANG = Dialect(
    chat=Route(_SGLANG_OPTIONS | _CHAT_LOGPROBS | _JSON, _GPU_SERVER_NEUTRAL, continuation=_SGLANG_PREFILL),
    completions=Route(_SGLANG_OPTIONS | _TEXT_LOGPROBS | _SGLANG_JSON, _GPU_SERVER_NEUTRAL),
    owner="sglang",
    info_route="/model_info",
    one_model=True,
)

_LLAMA_OPTIONS = (
    _STANDARD
    | _same("top_k", "min_p", "typical_p", "ignore_eos")
    | _seed_below(2**32 - 1)  # The highest 32-bit seed means "random".
    | {"repetition_penalty": _called("repeat_penalty")}
)
_LLAMA_CPP = Dialect(
    chat=Route(_LLAMA_OPTIONS | _CHAT_LOGPROBS | _JSON, _NEUTRAL),
    completions=Route(_LLAMA_OPTIONS | _TEXT_LOGPROBS | {"json": _called("json_schema")}, _NEUTRAL),
    tool_choices=frozenset({"auto", "none", "required"}),
    owner="llamacpp",
    health_route="/health",
    info_route="/props",
    preview_route="/apply-template",
    one_model=True,
    keep_alive=False,  # It may drop a connection that is used again right after a stream.
)

_OLLAMA_OPTIONS = _BASIC | _seed_below(2**31)
_OLLAMA = Dialect(
    chat=Route(_OLLAMA_OPTIONS | _CHAT_LOGPROBS | _JSON),
    # It puts a raw prompt into the chat template, so text appended to one is not a reply so far.
    completions=Route(_OLLAMA_OPTIONS | _TEXT_LOGPROBS, continuation=None),
    tool_choices=frozenset({"auto"}),
    lists_every_model=True,
)

_TGI_OPTIONS = _same("temperature", "frequency_penalty", "seed") | {
    "top_p": lambda mass: {"top_p": within_tgi_range(mass)}
}
_TGI_CHAT_OPTIONS: dict[str, Spelling] = {
    # It has no presence penalty, and reads that field as a repetition penalty less 2.
    "repetition_penalty": lambda penalty: {"presence_penalty": penalty - 2},
    "json": lambda schema: {"response_format": {"type": "json", "value": schema}},
    "regex": lambda regex: {"response_format": {"type": "regex", "value": regex}},
}
_TGI = Dialect(
    chat=Route(_TGI_OPTIONS | _TGI_CHAT_OPTIONS | _CHAT_LOGPROBS),
    completions=Route(_TGI_OPTIONS | _same("repetition_penalty"), always={}),
    wording=TGI_WORDING,
    health_route="/health",
    info_route="/info",
    since={"continuation": (3, 0), "tools": (3, 2)},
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
_WEBUI = Dialect(
    chat=Route(_WEBUI_OPTIONS, _NEUTRAL, continuation={"continue_": True}, echoes=True),
    completions=Route(_WEBUI_OPTIONS, _NEUTRAL),
    tool_choices=frozenset({"auto"}),
    info_route="/v1/internal/model/info",
    one_model=True,
)

_GENERIC_OPTIONS = _STANDARD | _seed_below(2**63)
_GENERIC = Dialect(
    chat=Route(_GENERIC_OPTIONS | _CHAT_LOGPROBS | {"json": _strict_json_format}, continuation=None),
    completions=Route(_GENERIC_OPTIONS | _TEXT_LOGPROBS),
    wording=(*_VLLM.wording, *_TGI.wording),  # A gateway passes on the words of any server behind it.
    is_hosted=True,
)
_OPENAI = replace(
    _GENERIC,
    chat=replace(_GENERIC.chat, budget="max_completion_tokens"),
    hosts=("api.openai.com", ".openai.azure.com"),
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
