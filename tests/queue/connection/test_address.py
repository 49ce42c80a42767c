import pytest

from worker.errors import ConfigError
from worker.queue.connection.address import RedisAddress


@pytest.mark.parametrize(
    ("url", "mode", "seeds", "options"),
    [
        ("redis://", "", [("localhost", 6379)], {}),
        (" REDIS://db:7000/2\n", "", [("db", 7000)], {"db": 2}),
        ("valkey://me:p%40ss@[::1]/", "", [("::1", 6379)], {"username": "me", "password": "p@ss"}),
        ("unix:///run/my%20redis?db=3", "", [("/run/my redis", 0)], {"db": 3}),
        ("redis+cluster://a:1,b", "cluster", [("a", 1), ("b", 6379)], {}),
        (
            "redis+sentinel://:pw@a,b:2/main/4",
            "sentinel",
            [("a", 26379), ("b", 2)],
            {"db": 4, "password": "pw"},
        ),
    ],
)
def test_url_is_understood(url, mode, seeds, options):
    address = RedisAddress.parse(url)
    assert (address.mode, list(address.seeds)) == (mode, seeds)
    assert options.items() <= address.options.items()


def test_sentinels_have_a_login_of_their_own():
    address = RedisAddress.parse("rediss+sentinel://:data@a/main/4?sentinel_password=guide")
    assert (address.master_name, address.options["password"]) == ("main", "data")
    assert (address.sentinel_options["password"], address.sentinel_options["db"]) == ("guide", 0)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        "http://:secret@host",
        "redis://:secret@host:port",
        "redis://:secret@host/one",
        "redis://:secret@host?no_such_option=1",
        "redis+sentinel://:secret@host",
        "redis+ring://:secret@host",
    ],
)
def test_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ConfigError, match="redis://HOST") as failure:
        RedisAddress.parse(url)
    assert "secret" not in str(failure.value)


def test_password_is_never_printed():
    address = RedisAddress.parse("redis://:secret@host")
    assert "secret" not in f"{address} {address!r}"
