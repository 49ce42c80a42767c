"""`chat-worker tools`: lists and calls tools, without a model or a queue."""

import json
import uuid
from dataclasses import fields
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from worker.cli.flags import with_settings
from worker.coordinators.memory import MemoryJob
from worker.errors import ConfigError, InvalidRequest
from worker.launch.plugins import open_plugins
from worker.launch.process import run_async
from worker.plugins.python.modules import installed_plugins
from worker.protocol import UncheckedCall, WorkRequest, storable
from worker.reply.journal import Journal
from worker.reply.tools.round import ToolRound
from worker.reply.tools.toolset import Toolset
from worker.settings import Settings
from worker.settings.plugins import PluginSettings

tools = typer.Typer(no_args_is_help=True, help="Try tools, without a model or a queue.")


@tools.command("list")
@with_settings(PluginSettings)
def list_tools(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print each tool with its whole schema.")] = False,
) -> None:
    """Show the tools and hooks that --tools loads."""
    run_async(_list(settings, as_json), settings)


@tools.command("call")
@with_settings(PluginSettings)
def call_tool(
    settings: Settings,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tool.")],
    arguments: Annotated[str, typer.Argument(metavar="JSON", help="Its arguments, as an object.")] = "{}",
    tenant: Annotated[str, typer.Option(help="The tenant that the tool and hooks see.")] = "default",
    user: Annotated[str | None, typer.Option(help="The user that they see.")] = None,
) -> None:
    """Call a tool as a reply would, and print what the model would read. Exits with 1 if the call fails."""
    # Whoever tries a tool wants its exception's message, and there is no chat here to keep out of the log.
    settings = settings.model_copy(update={"log_level": "trace"})
    if not run_async(_call(settings, name, arguments, {"tenant": tenant, "user": user}), settings):
        raise typer.Exit(1)


async def _list(settings: Settings, as_json: bool) -> None:
    async with open_plugins(settings) as toolbox:
        if as_json:
            print(json.dumps([tool.spec.model_dump() for tool in toolbox.tools.values()], indent=2))
            return
        if not toolbox.plugins:
            print(_nothing_loaded())
        for spec in (tool.spec for tool in toolbox.tools.values()):
            print(f"{spec.name}({_signature(spec.parameters)}){'  idempotent' if spec.idempotent else ''}")
            for summary in spec.description.splitlines()[:1]:
                print(f"    {summary}")
        for stage in fields(toolbox.hooks):
            for hook in getattr(toolbox.hooks, stage.name):
                print(f"hook {stage.name}: {hook.name}")


async def _call(settings: Settings, name: str, arguments: str, caller: dict[str, str | None]) -> bool:
    """Run one call through a reply's own checks and hooks. Returns whether it succeeded."""
    try:
        chat = [{"role": "user", "content": ""}]
        request = WorkRequest.model_validate({"id": uuid.uuid4().hex, "input": chat, **caller})
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None
    async with open_plugins(settings) as toolbox:
        if name not in toolbox.tools:
            choice = f"Choose from: {', '.join(toolbox.tools)}." if toolbox.tools else _nothing_loaded()
            raise ConfigError(f"There is no tool called {name}. {choice}")
        journal = Journal(MemoryJob(request))
        tool_round = ToolRound(journal, Toolset(request, {name: toolbox.tools[name]}), toolbox.hooks)
        await tool_round.run([UncheckedCall(name=name, arguments=storable(arguments))], rounds=0)
        [result] = journal.state.results.values()
        print(result.content)
        return not result.failed


def _nothing_loaded() -> str:
    return (
        f"No tool is loaded. Give --tools a Python file, a module, a URL, or one of: {installed_plugins()}."
    )


def _signature(schema: dict[str, Any]) -> str:
    """A tool's parameters in one line, such as `city: string, days?: integer`."""
    return ", ".join(
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {_type_name(described)}"
        for name, described in schema.get("properties", {}).items()
    )


def _type_name(schema: Any) -> str:
    match schema:
        case {"enum": list(values)} if len(values) <= 8:
            return " | ".join(map(json.dumps, values))
        case {"type": str(kind)}:
            return kind
        case {"type": list(kinds)}:
            return " | ".join(kinds)
        case {"anyOf": list(choices)}:
            return " | ".join(map(_type_name, choices))
        case {"$ref": str(target)}:
            return target.rpartition("/")[2]
    return "any"
