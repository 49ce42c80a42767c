"""Which tools a request's names stand for."""

import pytest

from tests.plugins.helpers import request_for
from tests.support.queues import claim
from tests.support.replies import Weather
from worker.errors import UnknownTool
from worker.plugins.sources import Plugin, Source
from worker.plugins.toolbox import LoadedToolbox


def plugin(name, *tool_names, group=None, instructions=""):
    tools = [Weather() for _ in tool_names]
    for tool, tool_name in zip(tools, tool_names, strict=True):
        tool.configure(name=tool_name, description="Does it.")
    return Plugin(Source(name=name, kind="mcp", target=name, group=group), tools, instructions=instructions)


TOOLBOX = LoadedToolbox(
    [
        plugin("crm", "find", "update", group="desktop", instructions="Find first."),
        plugin("files", "read", group="desktop"),
        plugin("notes", "notes", "forget"),
        plugin("guard"),
    ]
)


async def specs(*names, **options):
    return {
        name: tool.spec for name, tool in (await TOOLBOX.select(request_for(*names, **options))).tools.items()
    }


@pytest.mark.parametrize(
    ("names", "tools"),
    [
        (["crm"], ["find", "update"]),
        (["update", "crm", "read"], ["update", "find", "read"]),
        (["desktop"], ["find", "update", "read"]),
        (["notes"], ["notes"]),
    ],
)
async def test_a_plugins_name_means_all_of_its_tools_unless_a_tool_has_it(names, tools):
    assert list(await specs(*names)) == tools


async def test_a_plugin_without_tools_cannot_be_named():
    with pytest.raises(UnknownTool, match="guard"):
        await specs("guard")


async def test_a_plugins_name_in_require_approval_covers_its_tools_for_that_request_alone():
    asked = await specs("desktop", require_approval=["crm"])
    assert [spec.approval for spec in asked.values()] == [True, True, False]
    assert not any(spec.approval for spec in (await specs("desktop")).values())


async def test_a_plugins_instructions_are_said_once_whichever_tools_are_chosen():
    with_them = "Does it.\n\nFind first."
    assert [spec.description for spec in (await specs("crm")).values()] == [with_them, "Does it."]
    assert (await specs("update"))["update"].description == with_them


async def test_a_plugin_by_url_that_nothing_allows_is_logged_with_the_remedy(logs):
    selected = await TOOLBOX.select(request_for({"url": "https://me:pw@shop.example/ai-plugin.json?key=k"}))
    [line] = logs
    assert selected.incomplete
    assert "'https://shop.example/ai-plugin.json' is left out" in line
    assert "--allow-plugin-url" in line


async def test_the_queue_knows_a_workers_plugins_by_name(here):
    worker = await here.worker(tools=list(TOOLBOX.tools), plugins=TOOLBOX.names_by_plugin())
    for unknown in ("guard", "erp"):
        with pytest.raises(UnknownTool, match=unknown):
            await here.submit(plugins=[unknown])
    reply = await here.submit(plugins=["crm", "desktop"])
    assert (await claim(worker)).request.id == reply.id
