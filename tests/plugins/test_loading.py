import asyncio
import calendar
import os
import subprocess
import sys
import threading

import pytest
from pydantic import SecretStr

import worker
from harness.waiting import DEADLINE
from tests.plugins.helpers import loaded, module_of, request_for, use
from worker import tool
from worker.errors import ConfigError, UnknownTool
from worker.launch.plugins import open_plugins
from worker.plugins.python import modules
from worker.plugins.sources import Source
from worker.settings import load_settings
from worker.testing.scripted import call, run_reply

GREETER = """
from __future__ import annotations
from dataclasses import dataclass
from worker import tool

@dataclass
class Greeter:
    word: str = "Hello"
    names: tuple[str, ...] = ()

    @tool
    def greet(self) -> str:
        return " ".join([self.word, *self.names])

@tool
def wave(): ...

def unmarked(): ...
"""


@pytest.fixture
def greeter(tmp_path):
    (path := tmp_path / "greeter.py").write_text(GREETER)
    return path


def opened(config=None, **flags):
    return open_plugins(load_settings(flags, {}, config=config))


@pytest.mark.parametrize(
    ("text", "name", "kind", "target"),
    [
        ("calculator", "calculator", "python", "calculator"),
        ("shop.tools:Cart", "tools", "python", "shop.tools:Cart"),
        ("a/my tools.py", "my_tools", "python", "a/my tools.py"),
        ("https://u:p@a.test/api.json?v=2", "a_test", "openapi", "https://u:p@a.test/api.json?v=2"),
        ("shop=http://a.test/mcp/", "shop", "mcp", "http://a.test/mcp/"),
        ("mcp:https://a.test/rpc", "a_test", "mcp", "https://a.test/rpc"),
        ("git=mcp:uvx server --at=http://a.test", "git", "mcp", "uvx server --at=http://a.test"),
    ],
)
def test_a_source_has_a_name_and_a_kind(text, name, kind, target):
    assert Source.parse(text) == Source(name=name, kind=kind, target=target)


async def test_nothing_loads_unless_it_is_named():
    async with opened() as plugins:
        assert tuple(plugins.tools) == ()
        with pytest.raises(UnknownTool, match="calculator"):
            await plugins.select(request_for("calculator"))


async def test_a_request_gets_only_the_tools_that_it_names(greeter):
    async with opened(tools=["calculator", "clock", str(greeter), "clock"]) as plugins:
        assert tuple(plugins.tools) == ("calculator", "clock", "greet", "wave")
        assert list((await plugins.select(request_for("wave", "clock"))).tools) == ["wave", "clock"]


async def test_a_module_is_found_in_the_working_folder_and_can_be_narrowed(greeter, monkeypatch):
    monkeypatch.chdir(greeter.parent)
    try:
        async with loaded("greeter:wave") as toolbox:
            assert list(toolbox.tools) == ["wave"]
    finally:
        sys.modules.pop("greeter", None)


async def test_a_file_imports_its_neighbours_and_shadows_nothing(tmp_path):
    (tmp_path / "neighbour_of_calendar.py").write_text(GREETER)
    (path := tmp_path / "calendar.py").write_text("import calendar\nfrom neighbour_of_calendar import wave")
    async with opened(tools=[str(path)]) as plugins:
        assert (tuple(plugins.tools), sys.modules["calendar"]) == (("wave",), calendar)


async def test_options_come_from_flags_toml_and_variables(greeter, tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "Hej")
    (config := tmp_path / "worker.toml").write_text(
        f"tools = ['{greeter}']\n[tool_option.greeter]\nword = '${{GREETING}}'\nnames = ['Ada', 'Bo']"
    )
    async with opened(config) as plugins:
        assert await use(plugins, "greet") == "Hej Ada Bo"
    for_a_child = load_settings({}, {}, config=config).as_environment()
    async with open_plugins(load_settings({}, for_a_child)) as plugins:
        assert await use(plugins, "greet") == "Hej Ada Bo"
    async with opened(tools=[f"hi={greeter}"], tool_option=["hi.word=a=b, c"]) as plugins:
        assert await use(plugins, "greet") == "a=b, c"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tools": ["calculater"]}, "no such module or installed plugin. Installed: calculator, clock"),
        ({"tools": ["missing.py"]}, "missing.py does not exist"),
        ({"tools": [os.devnull]}, "is not a Python file"),
        ({"tools": ["json"]}, "nothing in it is marked"),
        ({"tools": ["json:nothing"]}, "nothing called nothing"),
        ({"tools": ["mcp: "]}, "give a module"),
        ({"tools": ["ftp://u:hunter2@a.test"]}, "give http:// or https://"),
        ({"tools": ["clock", "again=clock"]}, "Two tools are called clock, in clock and in again"),
        (
            {"tools": ["clock"], "tool_option": ["cluck.a=hunter2"]},
            "no plugin is called cluck. The plugins are clock",
        ),
        ({"tools": ["clock"], "tool_option": ["clock=hunter2"]}, "write PLUGIN.OPTION=VALUE"),
        ({"tools": ["clock"], "tool_option": ["clock.a=hunter2"]}, "a is not one of its options"),
        ({"tools": ["clock"], "tool_option": ["clock.a=${NOT_SET_AT_ALL}"]}, "NOT_SET_AT_ALL is not set"),
        ({"tools": ["a=clock", "a=calculator"], "tool_option": ["a.b=c"]}, "Several plugins are called a"),
        ({"allow_plugin_network": ["localhost"]}, "--allow-plugin-network"),
        ({"allow_plugin_url": ["a.test"]}, "--allow-plugin-url"),
    ],
)
async def test_a_mistake_in_the_settings_is_one_clear_line(flags, message):
    with pytest.raises(ConfigError, match=message) as error:
        async with opened(**flags):
            pass
    assert "\n" not in str(error.value)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport not_installed", r"No module named 'not_installed' \(.*broken.py, line 2\)"),
        ("def f(:", r"SyntaxError.*broken.py, line 1"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
async def test_a_plugin_that_does_not_import_is_shown_where(tmp_path, code, message):
    (path := tmp_path / "broken.py").write_text(code)
    with pytest.raises(ConfigError, match=message):
        await run_reply(path, "Hi")


class Shop:
    def __init__(self, key: SecretStr, limit: int = 3):
        self.key, self.limit = key, limit

    @tool
    def show(self):
        return [self.key.get_secret_value(), self.limit]


class Outlet(Shop):
    @tool
    @staticmethod
    def hours():
        return "9 to 5"


async def test_a_class_takes_typed_options_and_its_base_is_not_loaded_twice():
    plugin, turns = module_of(Shop, Outlet), ([call("show"), call("hours")], ".")
    assert (await run_reply(plugin, *turns, options={"key": "12", "limit": 5})).results == [
        '["12",5]',
        "9 to 5",
    ]
    with pytest.raises(ConfigError, match=r"needs --tool-option sample\.key=VALUE"):
        await run_reply(plugin, *turns)
    with pytest.raises(ConfigError, match="option limit: Input should be a valid integer") as error:
        await run_reply(plugin, *turns, options={"key": "k", "limit": "hunter2"})
    assert "hunter2" not in str(error.value)


def recorder(name, notes, fail_in=None):
    def note(step):
        notes.append((f"{step} {name}", asyncio.get_running_loop()))
        if step == fail_in:
            raise OSError("no database")

    class Recorder:
        async def __aenter__(self):
            note("enter")

        async def __aexit__(self, *exc_info):
            note("exit")

        @tool(name=name)
        async def use(self):
            note("use")

    Recorder.__name__ = name
    return Recorder


async def test_set_up_calls_and_teardown_share_one_loop_and_a_failed_teardown_stops_no_other(logs):
    notes = []
    await run_reply(module_of(recorder("a", notes), recorder("b", notes, "exit")), call("a"), ".")
    assert [step for step, _ in notes] == ["enter a", "enter b", "use a", "exit b", "exit a"]
    assert len({loop for _, loop in notes}) == 1
    assert any("teardown of the plugin sample failed" in line for line in logs)


async def test_a_failed_set_up_undoes_the_earlier_ones():
    notes = []
    with pytest.raises(ConfigError, match="set-up failed with OSError: no database"):
        await run_reply(module_of(recorder("a", notes), recorder("b", notes, "enter")), ".")
    assert [step for step, _ in notes] == ["enter a", "enter b", "exit a"]


async def test_a_teardown_that_hangs_is_left_behind(monkeypatch, logs):
    monkeypatch.setattr(modules, "TEARDOWN_TIMEOUT", 0.05)
    released = threading.Event()

    class Stubborn(Shop):
        def __enter__(self): ...

        def __exit__(self, *exc_info):
            released.wait(DEADLINE)

    await run_reply(Stubborn, ".", options={"key": "k"})
    released.set()
    assert any("did not tear down" in line for line in logs)


@pytest.mark.parametrize(
    ("coordinator", "names"), [("ws://127.0.0.1:1", ["clock"]), ("redis://127.0.0.1:1", [])]
)
async def test_only_open_assistant_reaches_the_operators_plugins_by_an_entry(coordinator, names):
    async with opened(tools=["clock"], coordinator=coordinator) as plugins:
        selection = await plugins.select(request_for({"url": "clock"}))
    assert (list(selection.tools), selection.incomplete) == (names, not names)


def test_the_package_exports_few_names_and_imports_them_lazily():
    names = "CallContext Client ImagePart Message Question Refusal Reply ReplyContext SyncClient SyncReply"
    names += " ToolCall ToolError ToolResult WorkRequest hook tool"
    assert [getattr(worker, name).__name__ for name in worker.__all__] == names.split()
    check = "from worker import hook, tool; import sys; assert not {'pydantic', 'redis'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
