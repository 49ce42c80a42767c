import pytest

from worker.errors import ConfigError
from worker.net.endpoint import Endpoint


def endpoint(url="http://gpu-7.internal:8080", **credentials):
    return Endpoint(url, name="model server", **credentials)


def test_routes_go_under_the_path_and_keep_the_query():
    server = endpoint("https://me:pw@host.example/base/?token=abc#x")
    assert str(server.url("/info")) == "https://host.example/base/info?token=abc"
    assert str(server) == "https://host.example/base/"


@pytest.mark.parametrize(
    ("server", "header"),
    [
        (endpoint(key="abc\n"), "Bearer abc"),
        (endpoint(basic_auth=("me", "p@ss")), "Basic bWU6cEBzcw=="),
        (endpoint("http://me:p%40ss@host"), "Basic bWU6cEBzcw=="),
        (endpoint(key=""), None),
    ],
)
def test_credentials_become_one_header(server, header):
    assert server.headers.get("Authorization") == header


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "me:s3cret@host:80"},
        {"url": "ftp://me:s3cret@host"},
        {"url": "http://me:s3cret@"},
        {"url": "http://me:s3cret@host:99999"},
        {"url": "http://me:s3cret@a..b"},
        {"url": "http://me:s3cret@[::1"},
        {"url": "http://me:s3cret@host", "key": "s3cret"},
        {"key": "s3cret\r\nX: y"},
        {"headers": {"X-Key": "s3cret\r\nX: y"}},
        {"headers": {"Bearer s3cret": ""}},
        {"headers": {"Content-Length": "1"}},
        {"headers": {"authorization": "Token s3cret"}, "key": "s3cret"},
    ],
)
def test_a_bad_setting_is_refused_without_being_repeated(arguments):
    with pytest.raises(ConfigError) as caught:
        endpoint(**arguments)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("key k/ey-123 or k%2Fey-123", "key [hidden] or [hidden]"),
        ("bad token query-secret", "bad token [hidden]"),
        ("GPU-7.internal:8080 is down", "[address] is down"),
        ("via 10.0.0.3:80, [fd00::1]:80 or unix:///run/shard", "via [address], [address] or [address]"),
        ("a\r\nb\0\x1bc\ud800", "a b c"),
        ("x" * 395 + "k/ey-123" * 999, "x" * 395 + "[hidd..."),
        ("`top_p` must be > 0.0 and < 1.0", "`top_p` must be > 0.0 and < 1.0"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_quoted_words_hold_no_secret_or_address(said, shown):
    assert endpoint("http://gpu-7.internal:8080?t=query-secret&v=0", key="k/ey-123").quote(said) == shown


def test_a_cookies_name_is_no_secret():
    server = endpoint(headers={"Cookie": "token=czNjcmV0==; theme=dark"})
    assert server.quote("9 tokens for czNjcmV0") == "9 tokens for [hidden]"
