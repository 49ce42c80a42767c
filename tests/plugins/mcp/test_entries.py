"""`mcpServers` files, as clients and their users write them."""

import json
import sys

import pytest

from tests.plugins.helpers import loaded, request_for, use
from tests.plugins.mcp.scripted_server import ScriptedServer, text, tool
from worker.errors import ConfigError
from worker.plugins.loading import open_toolbox
from worker.plugins.mcp.server import read_server
from worker.plugins.sources import Source, read_sources

PLAIN = '{"mcpServers": {"notes": {"command": "sh", "args": ["http://a.test//b,]", "café"]}}}'


@pytest.fixture
def write(tmp_path):
    def write(content, name="mcp.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        content = json.dumps({"mcpServers": content}) if isinstance(content, dict) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def server_in(path, **options):
    [source] = read_sources([path], {f"notes.{name}": value for name, value in options.items()})
    return read_server(source)[0]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        "// Mine\r\n" + PLAIN.replace('"args"', '/* "env": {}, */\r\n\t"args"').replace("]}}", ",],},}"),
        PLAIN.replace("mcpServers", "servers"),
        '{"editor.fontSize": 12, "mcp": ' + PLAIN.replace("mcpServers", "servers") + "}",
        PLAIN.replace('"args"', '"env": null, "type": "stdio", "autoApprove": [], "args"'),
        '{"notes": {"command": "sh http://a.test//b,] café"}}',
        '{"mcp": {"notes": {"type": "local", "command": ["sh", "http://a.test//b,]", "café"]}}}',
    ],
    ids=["BOM", "UTF-16", "comments", "servers", "settings", "extras", "command line", "command list"],
)
def test_every_way_to_write_an_entry_gives_the_same_server(write, content, logs):
    assert server_in(write(content)).command == ["sh", "http://a.test//b,]", "café"]
    assert not logs


def test_variables_and_paths_are_those_of_the_files_workspace(write, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    (tmp_path / ".env").write_text("FROM_FILE=f\nA=replaced")
    env = {
        "A": "${TOKEN}",
        "B": "${env:TOKEN}",
        "C": "${UNSET:-c}",
        "D": "${input:d}",
        "ON": True,
        "NO": None,
    }
    entry = {
        "command": "sh",
        "args": ["${workspaceFolder}${pathSeparator}a", 80],
        "env": env,
        "envFile": ".env",
    }
    server = server_in(write({"notes": entry}, ".vscode/mcp.json"), **{"env.D": "d"})
    assert (server.command, server.cwd) == (["sh", f"{tmp_path}/a", "80"], str(tmp_path))
    assert server.env == {"FROM_FILE": "f", "A": "t", "B": "t", "C": "c", "D": "d", "ON": "true"}


@pytest.mark.parametrize("key", ["url", "serverUrl", "httpUrl"])
def test_a_header_in_a_file_can_name_a_requests_secret(write, key):
    headers = {"Authorization": "Bearer ${secrets.notes}", "X-Team": 7}
    server = server_in(write({"notes": {key: "https://a.test/x", "type": "sse", "headers": headers}}))
    assert (server.url, server.prefers_sse, server.headers) == ("https://a.test/x", True, {"X-Team": "7"})
    assert server.for_user({"notes": "n"}).headers == {"authorization": "Bearer n", "x-team": "7"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{\n"mcpServers": {\n"a": {"command": "C:\\Programs\\a"}}}',
            "not valid JSON: invalid escape at line 3",
        ),
        ('/* a\nb */ {"mcpServers": {"a": {} "b": {}}}', "not valid JSON: .* at line 2 column 30"),
        ('{"mcpServers": {"a": {"args": [“x”]}}}', "not valid JSON"),
        (PLAIN.encode("cp1252"), "not in UTF-8"),
        ('{"mcpServers": {}}', "neither servers under mcpServers nor"),
        ("", "not a JSON or YAML object"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(write, content, message):
    with pytest.raises(ConfigError, match=message):
        read_sources([write(content)], {})


def test_a_missing_file_is_not_taken_for_a_module_nor_a_module_for_a_file():
    with pytest.raises(ConfigError, match=r"mcp\.json does not exist"):
        read_sources(["mcp.json"], {})
    assert Source.parse("pydantic.json").kind == "python"


async def test_a_faulty_server_is_left_out_with_its_remedy_and_the_others_load(write, host, logs):
    url = ScriptedServer(tool("read"), tool("delete_all")).on(host)
    faulty = {
        "absent": ({"command": "no-such-command-here"}, "Check its command"),
        "exits": ({"command": sys.executable, "args": ["-c", "pass"]}, "Check that its command runs"),
        "unset": ({"command": "a", "env": {"A": "${UNSET}"}}, "UNSET is not set. Set it"),
        "prompts": ({"url": url, "headers": {"A": "${input:a}"}}, "Write ${VARIABLE}"),
        "shared": ({"command": "a", "env": {"A": "${secrets.a}"}}, "Use HTTP"),
        "socket": ({"url": url.replace("http", "ws")}, "give http:// or https://"),
        "empty": ({}, "a command or a url"),
        "typed": ({"command": "a", "args": "-y"}, "args: Input should be a valid list"),
    }
    entries = {name: entry for name, (entry, _) in faulty.items()} | {
        "off": {"command": "no-such-command-here", "disabled": True},
        "My notes": {"url": url, "disabledTools": ["delete_*", "gone"], "timeout": 60000},
    }
    async with loaded(write(entries)) as toolbox:
        assert list((await toolbox.select(request_for("My_notes"))).tools) == ["read"]
        assert list(toolbox.tools) == ["read"]
    for name, (_, remedy) in faulty.items():
        assert any(f"plugin {name}:" in line and remedy in line for line in logs), name
    assert any("My_notes ignores timeout" in line for line in logs)
    assert not any("plugin off" in line for line in logs)

    with pytest.raises(ConfigError, match="each server in its file is disabled, or left out"):
        async with loaded(write({"absent": faulty["absent"][0]})):
            pass


async def test_servers_that_share_a_tools_name_each_get_their_own_and_their_options(write, host, logs):
    entries = {}
    for name in ("wiki", "crm"):
        server = ScriptedServer(tool("search"), tool(f"only_{name}"), result={"content": [text(name)]})
        entries[name] = {"url": server.on(host, f"/{name}")}
    path = write(entries)
    options = {"mcp.approval": "true", "mcp.timeout": "5", "crm.approval": "search"}
    async with open_toolbox(read_sources([path], options)) as toolbox:
        assert {name: (await use(toolbox, name), it.spec.approval) for name, it in toolbox.tools.items()} == {
            "wiki_search": ("wiki", True),
            "only_wiki": ("wiki", True),
            "crm_search": ("crm", True),
            "only_crm": ("crm", False),
        }
        assert {it.spec.timeout for it in toolbox.tools.values()} == {5}
        assert (await toolbox.select(request_for("mcp"))).tools.keys() == toolbox.tools.keys()
    assert any("offers search as crm_search" in line and "crm.prefix" in line for line in logs)

    with pytest.raises(ConfigError, match="one of the file's servers: wiki, crm"):
        read_sources([path], {"mcp.key": "for-one-of-them"})
    with pytest.raises(ConfigError, match=r"no tool called only_crm.* --tool-option SERVER\.OPTION"):
        async with open_toolbox(read_sources([path], {"mcp.approval": "only_crm"})):
            pass
    with pytest.raises(ConfigError, match="no tool called serach"):
        async with open_toolbox(read_sources([path], {"crm.approval": "serach"})):
            pass
