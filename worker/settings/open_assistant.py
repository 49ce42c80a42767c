"""The environment variables of Open-Assistant's own worker, as our settings."""

from collections.abc import Mapping, Sequence

from loguru import logger
from pydantic import TypeAdapter, ValidationError

from worker.errors import ConfigError
from worker.settings.sources import Given

_RENAMED = {
    "BACKEND_URL": "coordinator",
    "API_KEY": "coordinator_key",
    "MODEL_CONFIG_NAME": "model_config_name",
    "MAX_PARALLEL_REQUESTS": "concurrency",
    "USE_STOP_SEQUENCES": "stop_at_markers",
    "RETRY_ON_ERROR": "reconnect",
}
_FOR_THE_MODEL_SERVER = {
    "INFERENCE_SERVER_URL": "backend_url",
    "INFERENCE_SERVER_ROUTE": "backend_route",
    "BEARER_TOKEN": "backend_key",
    "BASIC_AUTH_USERNAME": "backend_user",
    "BASIC_AUTH_PASSWORD": "backend_password",
}
_DEFAULTS = {
    "BACKEND_URL": "ws://localhost:8000",
    "API_KEY": "0000",
    "MODEL_CONFIG_NAME": "distilgpt2",
    "MAX_PARALLEL_REQUESTS": "1",
    "MODEL_PROMPT_FORMAT": "oasst",
    "SAFETY_SERVER_URL": "http://localhost:8002",
}
_DEFAULT_MODEL_SERVER = "http://localhost:8001"
# API_KEY and the like are too common to show that someone means the old worker.
_SIGNS_OF_THE_OLD_WORKER = (
    "BACKEND_URL",
    "MODEL_CONFIG_NAME",
    "INFERENCE_SERVER_URL",
    "MAX_PARALLEL_REQUESTS",
    "PERFORM_OOM_TEST",
)
_QUANTIZERS = {"bitsandbytes": "int8", "bitsandbytes-nf4": "nf4", "int8": "int8", "nf4": "nf4"}
_MIX_UP = (
    "BACKEND_URL is Open-Assistant's name for the coordinator, a ws:// address. "
    "Name a model server with --backend-url or CHAT_WORKER_BACKEND_URL."
)


def is_websocket(url: str | None) -> bool:
    return _scheme(url) in ("ws", "wss")


def fill_in(given: Mapping[str, Given], variables: Mapping[str, str]) -> dict[str, Given]:
    """Add what Open-Assistant's variables say to the settings that were given, which win.

    The old variables count only where the coordinator is an Open-Assistant server.
    """
    names_a_server = "BACKEND_URL" in variables and not is_websocket(variables["BACKEND_URL"])
    if "coordinator" in given and not is_websocket(str(given["coordinator"].value)):
        if names_a_server and "backend_url" not in given:
            logger.warning("{} It is ignored.", _MIX_UP)
        return dict(given)
    if not any(name in variables for name in _SIGNS_OF_THE_OLD_WORKER):
        return dict(given)
    if names_a_server and "coordinator" not in given:
        raise ConfigError(_MIX_UP)
    variables = {**_DEFAULTS, **variables}
    _refuse_what_is_gone(variables)

    old = {ours: Given(variables[name], name) for name, ours in _RENAMED.items() if name in variables}
    style = "chatml" if variables["MODEL_PROMPT_FORMAT"].lower() == "chatml" else "oasst"
    old["chat_template"] = Given(style, "MODEL_PROMPT_FORMAT")
    if _is_set(variables, "ENABLE_SAFETY"):
        old["safety_url"] = Given(variables["SAFETY_SERVER_URL"], "SAFETY_SERVER_URL")
    quantizer = variables.get("QUANTIZE", "").lower()
    if quantizer in _QUANTIZERS or _is_set(variables, "QUANTIZE"):
        old["quantize"] = Given(_QUANTIZERS.get(quantizer, "int8"), "QUANTIZE")
    merged = {**old, **given}
    return {**_model_server(merged, variables), **merged}


def check_mix_ups(coordinator: str | None, backend: str | None, backend_urls: Sequence[str]) -> None:
    """Raise `ConfigError` if the coordinator's address and the model server's look swapped."""
    if _scheme(coordinator) in ("http", "https"):
        raise ConfigError(
            "--coordinator is where jobs come from, a redis:// or ws:// address. "
            "Name a model server with --backend-url."
        )
    if backend != "gradio" and any(map(is_websocket, backend_urls)):
        raise ConfigError(
            "--backend-url is the model server, an http:// address. "
            "What Open-Assistant calls BACKEND_URL is --coordinator here."
        )


def _model_server(given: Mapping[str, Given], variables: Mapping[str, str]) -> dict[str, Given]:
    """The backend's settings. As in the old worker, the default is a TGI server on this machine."""
    backend = str(given["backend"].value).lower() if "backend" in given else None
    if backend in ("local", "lorem") or given["model_config_name"].value == "_lorem":
        return {}
    server = {
        ours: Given(variables[name], name)
        for name, ours in _FOR_THE_MODEL_SERVER.items()
        if name in variables
    }
    if "backend_url" in given:
        return server
    if "backend_url" not in server and "per_gpu" in given and _is_true(given["per_gpu"]):
        if variables.get("NUM_SHARDS", "1") != "1":
            raise ConfigError(
                "NUM_SHARDS: this worker starts no sharded server. Run TGI or vLLM beside it and set "
                "INFERENCE_SERVER_URL, as docs/open-assistant.md shows under 'Sharded models'."
            )
        return {}
    default = Given(_DEFAULT_MODEL_SERVER, "INFERENCE_SERVER_URL")
    return {"backend": Given("tgi", "INFERENCE_SERVER_URL"), "backend_url": default, **server}


def _refuse_what_is_gone(variables: Mapping[str, str]) -> None:
    if _is_set(variables, "PERFORM_OOM_TEST"):
        raise ConfigError(
            "PERFORM_OOM_TEST is not needed: the local engine sizes its KV cache from free memory and logs "
            "how many tokens fit. Set --kv-memory to choose a size, or run `make gpu-check` to try a GPU."
        )
    if variables.get("OA_PROTOCOL_VERSION", "v2").lower() != "v2":
        raise ConfigError("OA_PROTOCOL_VERSION: only v2 exists. Choose a prompt layout with --chat-template.")


def _is_set(variables: Mapping[str, str], name: str) -> bool:
    return name in variables and _is_true(Given(variables[name], name))


def _is_true(given: Given) -> bool:
    try:
        return TypeAdapter(bool).validate_python(given.value)
    except ValidationError:
        raise ConfigError(f"{given.source}: write true or false.") from None


def _scheme(url: str | None) -> str:
    return (url or "").strip().partition("://")[0].lower()
