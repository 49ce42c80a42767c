import pytest

from worker.errors import ConfigError
from worker.settings import Settings, load_settings
from worker.settings.sources import with_dotenv

ENV = "# fleet\nCHAT_WORKER_MODEL=org/modèle\nCHAT_WORKER_CONCURRENCY=4\nCHAT_WORKER_REVISION=\n"
TOML = '# fleet\nmodel = "org/modèle"\nconcurrency = 4\nrevision = ""\n'
SAVED_AS = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}
EXPECTED = Settings(model="org/modèle", concurrency=4)


def from_dotenv(tmp_path, data, environment=None):
    (tmp_path / ".env").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_settings({}, with_dotenv(environment or {}, tmp_path / ".env"))


def from_toml(tmp_path, data):
    (tmp_path / "w.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_settings({}, {}, config=tmp_path / "w.toml")


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_are_read_however_an_editor_saved_them(tmp_path, save):
    assert from_dotenv(tmp_path, save(ENV)) == from_toml(tmp_path, save(TOML)) == EXPECTED


def test_dotenv_takes_quotes_export_comments_spaces_and_any_case(tmp_path):
    text = "export chat_worker_model = 'org/modèle'  # ours\n\n  Chat_Worker_Concurrency=\"4\""
    assert from_dotenv(tmp_path, text) == EXPECTED


def test_toml_takes_a_section_any_case_and_numbers_in_quotes(tmp_path):
    assert from_toml(tmp_path, '[chat-worker]\nModel = "org/modèle "\nCONCURRENCY = "4"') == EXPECTED
    assert from_toml(tmp_path, "drain-timeout = 5\nbackend_key = 1234").backend_key == "1234"


def test_flags_beat_the_environment_which_beats_dotenv_which_beats_toml(tmp_path):
    (tmp_path / "w.toml").write_text(
        "\n".join(f'{n} = "toml"' for n in ("model", "revision", "tokenizer", "system"))
    )
    (tmp_path / ".env").write_text(
        "\n".join(f"chat_worker_{n}=dotenv" for n in ("model", "revision", "tokenizer"))
    )
    environment = {"CHAT_WORKER_MODEL": "env", "CHAT_WORKER_REVISION": "env", "CHAT_WORKER_TOKENIZER": ""}
    environment["CHAT_WORKER_CONFIG"] = str(tmp_path / "w.toml")
    got = load_settings({"model": "flag", "system": None}, with_dotenv(environment, tmp_path / ".env"))
    assert (got.model, got.revision, got.tokenizer, got.system) == ("flag", "env", "dotenv", "toml")


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("backend_url", "http://a, http://b", ["http://a", "http://b"]),
        ("backend_url", '["http://a"]', ["http://a"]),
        ("backend_header", "Cookie: a=b, c=d", {"Cookie": "a=b, c=d"}),
        ("backend_option", "url=http://a", {"url": "http://a"}),
        ("backend_extra", '{"num_beams": 2}', {"num_beams": 2}),
        ("fallback", "llama3:70b=llama3:8b", {"llama3:70b": "llama3:8b"}),
        ("fallback", "org/a = b, b=org/a", {"org/a": "b", "b": "org/a"}),
        ("fallback", '{"a=1": "b,c"}', {"a=1": "b,c"}),
        ("kv_memory", "2GiB", 2 * 2**30),
        ("kv_memory", "1.5 gb", 1_500_000_000),
        ("kv_memory", "4096", 4096),
        ("backend", "TGI", "tgi"),
        ("trust_remote_code", "Yes", True),
        ("model", '"quoted"', "quoted"),
    ],
)
def test_values_are_taken_as_people_write_them_and_reach_child_processes(name, written, value):
    settings = load_settings({}, {f"CHAT_WORKER_{name}": written})
    assert getattr(settings, name) == value
    assert load_settings({}, settings.as_environment()) == settings


def test_a_misspelt_key_gets_the_nearest_right_one(tmp_path):
    with pytest.raises(
        ConfigError, match=r"CHAT_WORKER_CONCURENCY .* Did you mean CHAT_WORKER_CONCURRENCY\?"
    ):
        from_dotenv(tmp_path, "CHAT_WORKER_CONCURENCY=4")
    with pytest.raises(ConfigError, match=r"w.toml: backend_urls .* Did you mean backend_url\?"):
        from_toml(tmp_path, "backend_urls = []")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("concurrency", "0"),
        ("lease", "nan"),
        ("host", "a..b"),
        ("kv_memory", "lots"),
        ("backend_header", "s3cret"),
        ("backend_extra", "{s3cret"),
    ],
)
def test_a_bad_value_names_its_source_in_one_line_without_the_value(name, value):
    with pytest.raises(ConfigError, match=f"^--{name.replace('_', '-')}: [^\n]+$") as error:
        load_settings({name: value}, {})
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        *(([text], "write MODEL=OTHER") for text in ("a", "a:b", "a=", "=b", "a=b=c", "a=b,c")),
        (["a=a"], "its own fallback"),
        ({"a": "a"}, "its own fallback"),
        ({"a": ""}, "at least 1 character"),
        (["a=b", "a=c"], "one fallback"),
    ],
)
def test_a_fallback_that_could_not_work_is_refused(written, cause):
    with pytest.raises(ConfigError, match=f"^--fallback.*{cause}"):
        load_settings({"fallback": written}, {})


def test_a_file_that_cannot_be_read_is_an_error_not_a_default(tmp_path):
    with pytest.raises(ConfigError, match="line 3: write NAME=VALUE"):
        from_dotenv(tmp_path, "A=1\n\nCHAT_WORKER_MODEL: x\n")
    with pytest.raises(ConfigError, match=r"not valid TOML: .*line 1"):
        from_toml(tmp_path, "model = unquoted")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        from_toml(tmp_path, TOML.encode("cp1252"))
    with pytest.raises(ConfigError, match="Cannot read"):
        load_settings({}, {}, config=tmp_path / "absent.toml")


def test_what_kubernetes_injects_for_a_service_of_our_name_is_ignored():
    injected = {
        "CHAT_WORKER_PORT": "tcp://192.0.2.1:8000",
        "CHAT_WORKER_PORT_8000_TCP_ADDR": "192.0.2.1",
        "CHAT_WORKER_GATEWAY_SERVICE_HOST": "192.0.2.1",
    }
    assert load_settings({}, injected) == Settings()


def test_secrets_are_not_in_the_repr():
    secrets = dict.fromkeys(("coordinator_key", "backend_key", "backend_password"), "s3cret")
    assert "s3cret" not in repr(
        Settings(**secrets, coordinator="redis://:s3cret@a", backend_header=["A: s3cret"])
    )
