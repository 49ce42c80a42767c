import pytest

from worker.errors import ConfigError
from worker.launch.coordinator import with_model_config
from worker.settings import Settings, load_settings

OLD = {"MODEL_CONFIG_NAME": "distilgpt2"}


def load(environment, **flags):
    return with_model_config(load_settings(flags, environment, old_names=True))


def test_the_old_defaults_hold():
    assert load(OLD) == Settings(
        coordinator="ws://localhost:8000",
        coordinator_key="0000",
        model_config_name="distilgpt2",
        model="distilgpt2",
        max_context=1024,
        concurrency=1,
        chat_template="oasst",
        backend="tgi",
        backend_url=["http://localhost:8001"],
    )


@pytest.mark.parametrize(
    ("old", "value", "name", "expected"),
    [
        ("backend_url", "wss://a", "coordinator", "wss://a"),
        ("API_KEY", "k", "coordinator_key", "k"),
        ("MAX_PARALLEL_REQUESTS", "4", "concurrency", 4),
        ("INFERENCE_SERVER_URL", "http://a", "backend_url", ["http://a"]),
        ("INFERENCE_SERVER_ROUTE", "/x", "backend_route", "/x"),
        ("BEARER_TOKEN", "t", "backend_key", "t"),
        ("BASIC_AUTH_USERNAME", "u", "backend_user", "u"),
        ("BASIC_AUTH_PASSWORD", "p", "backend_password", "p"),
        ("MODEL_PROMPT_FORMAT", "chatml", "chat_template", "chatml"),
        ("MODEL_PROMPT_FORMAT", "anything", "chat_template", "oasst"),
        ("USE_STOP_SEQUENCES", "True", "stop_at_markers", True),
        ("ENABLE_SAFETY", "1", "safety_url", "http://localhost:8002"),
        ("SAFETY_SERVER_URL", "http://a", "safety_url", None),
        ("RETRY_ON_ERROR", "false", "reconnect", False),
        ("QUANTIZE", "true", "quantize", "int8"),
        ("QUANTIZE", "bitsandbytes-nf4", "quantize", "nf4"),
        ("QUANTIZE", "false", "quantize", None),
        ("MODEL_CONFIG_NAME", "_lorem", "backend", "lorem"),
    ],
)
def test_each_old_name_has_its_effect(old, value, name, expected):
    assert getattr(load({**OLD, old: value}), name) == expected


def test_our_names_win_and_a_q_configuration_quantizes_the_local_model():
    settings = load(
        {"MODEL_CONFIG_NAME": "OA_SFT_Pythia_12Bq", "MAX_PARALLEL_REQUESTS": "2"},
        backend="local",
        concurrency="8",
    )
    assert (settings.backend_url, settings.quantize, settings.concurrency) == ([], "int8", 8)


def test_per_gpu_means_the_local_engine_only_without_a_model_server():
    assert load(OLD, per_gpu=True).backend_url == []
    assert load({**OLD, "INFERENCE_SERVER_URL": "http://a"}, per_gpu=True).backend == "tgi"


def test_the_old_names_do_not_touch_a_redis_worker(logs):
    assert load({"API_KEY": "k", "QUANTIZE": "1"}) == Settings()
    assert load({**OLD, "BACKEND_URL": "http://a"}, coordinator="redis://a") == Settings(
        coordinator="redis://a"
    )
    assert "CHAT_WORKER_BACKEND_URL" in logs[0]


@pytest.mark.parametrize(
    ("environment", "flags", "advice"),
    [
        ({"BACKEND_URL": "http://a"}, {}, "Name a model server with --backend-url"),
        ({}, {"coordinator": "http://a"}, "Name a model server with --backend-url"),
        ({}, {"backend_url": ["ws://a"]}, "is --coordinator here"),
        ({"MODEL_CONFIG_NAME": "nope"}, {}, "must be one of _lorem, distilgpt2"),
        ({}, {"coordinator": "ws://a"}, "--model-config-name"),
        ({"PERFORM_OOM_TEST": "true"}, {}, "--kv-memory"),
        ({**OLD, "OA_PROTOCOL_VERSION": "v1"}, {}, "--chat-template"),
        ({**OLD, "MAX_PARALLEL_REQUESTS": "many"}, {}, "^MAX_PARALLEL_REQUESTS: "),
        ({**OLD, "ENABLE_SAFETY": "perhaps"}, {}, "^ENABLE_SAFETY: "),
        ({**OLD, "NUM_SHARDS": "2"}, {"per_gpu": True}, "Sharded models"),
    ],
)
def test_a_mistake_says_what_to_use_instead(environment, flags, advice):
    with pytest.raises(ConfigError, match=advice):
        load(environment, **flags)
