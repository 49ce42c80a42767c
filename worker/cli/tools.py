"""`chat-worker tools`: lists and calls tools, without a model or a queue."""

import json
import sys
import uuid
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from worker._util.terminal_text import printable
from worker.cli.flags import SecretFlag, parse_secrets, with_settings
from worker.coordinators.memory import MemoryJob
from worker.errors import ConfigError, InvalidRequest
from worker.launch.plugins import open_plugins
from worker.launch.process import run_async
from worker.plugins.base import ToolSpec
from worker.plugins.python.modules import installed_plugins
from worker.protocol import (
    ApprovalRequest,
    DataResponse,
    Event,
    ProgressResponse,
    UncheckedCall,
    UserRequest,
    WorkRequest,
    storable,
)
from worker.reply.journal import Journal
from worker.reply.tools.round import ToolRound
from worker.reply.tools.toolset import Toolset
from worker.settings import Settings
from worker.settings.plugins import PluginSettings
from worker.telemetry.logs import masking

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
    secret: SecretFlag = None,
    approve: Annotated[bool, typer.Option("--approve", help="Approve the call, if it needs that.")] = False,
    answer: Annotated[
        list[str] | None, typer.Option(metavar="JSON", help="The answer to its next question. Repeatable.")
    ] = None,
) -> None:
    """Call a tool as a reply would, and print what the model would read. Exits with 1 if the call fails."""
    # Whoever tries a tool wants its exception's message, and there is no chat here to keep out of the log.
    settings = settings.model_copy(update={"log_level": "trace"})
    job = _ShownJob(_request_of(tenant, user, parse_secrets(secret)), approves=approve, answers=answer or [])
    if not run_async(_call(settings, name, arguments, job), settings):
        raise typer.Exit(1)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


class _ShownJob(MemoryJob):
    """A job that prints what is meant for the interface, and whose user decides by flags."""

    def __init__(self, request: WorkRequest, *, approves: bool, answers: Sequence[str]) -> None:
        super().__init__(request)
        self._approves = approves
        self._answers = list(answers)

    async def send(self, event: Event) -> None:
        await super().send(event)
        if isinstance(event, ProgressResponse):
            share = "" if event.fraction is None else f" ({event.fraction:.0%})"
            _note(f"[progress] {event.text}{share}")
        elif isinstance(event, DataResponse):
            _note(f"[data] {event.name} {json.dumps(event.value, ensure_ascii=False)}")

    commit = send

    def decide(self, asked: UserRequest) -> bool:
        """Settle a request, or say which flag would and return False. Raises `InvalidRequest`."""
        if isinstance(asked, ApprovalRequest):
            if self._approves:
                self.approve(asked.call_id)
            else:
                _note(f"{asked.call.name} needs approval. Add --approve to give it.")
            return self._approves
        _note(f"[question] {asked.question}")
        if not self._answers:
            _note(f"Add --answer JSON, to fit the schema {json.dumps(asked.schema)}.")
            return False
        text = self._answers.pop(0)
        try:
            self.answer(asked.call_id, json.loads(text))
        except (ValueError, InvalidRequest):
            self.answer(asked.call_id, text)  # A shell takes the quotes off a JSON string.
        return True


async def _list(settings: Settings, as_json: bool) -> None:
    async with open_plugins(settings) as toolbox:
        if as_json:
            specs = [tool.spec for tool in toolbox.tools.values()]
            print(json.dumps([spec.model_dump() | {"approval": _approval(spec)} for spec in specs], indent=2))
            return
        if not toolbox.plugins:
            print(_nothing_loaded())
        for spec in (tool.spec for tool in toolbox.tools.values()):
            notes = ["idempotent"] if spec.idempotent else []
            notes += [f"approval: {_approval(spec)}"] if spec.approval else []
            print(printable("  ".join([f"{spec.name}({_signature(spec.parameters)})", *notes])))
            for summary in spec.description.splitlines()[:1]:
                print(f"    {printable(summary)}")
        for stage in fields(toolbox.hooks):
            for hook in getattr(toolbox.hooks, stage.name):
                print(f"hook {stage.name}: {hook.name}")


def _request_of(tenant: str, user: str | None, secrets: dict[str, str]) -> WorkRequest:
    caller = {"tenant": tenant, "user": user, "secrets": secrets}
    try:
        chat = [{"role": "user", "content": ""}]
        return WorkRequest.model_validate({"id": uuid.uuid4().hex, "input": chat, **caller})
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None


async def _call(settings: Settings, name: str, arguments: str, job: _ShownJob) -> bool:
    """Run one call through a reply's own checks and hooks. Returns whether it succeeded."""
    async with open_plugins(settings) as toolbox:
        if name not in toolbox.tools:
            choice = f"Choose from: {', '.join(toolbox.tools)}." if toolbox.tools else _nothing_loaded()
            raise ConfigError(f"There is no tool called {name}. {choice}")
        journal, toolset = Journal(job), Toolset(job.request, {name: toolbox.tools[name]})
        tool_round = ToolRound(journal, toolset, toolbox.hooks, max_result_chars=settings.max_result_chars)
        with masking(journal.channel.mask.text):
            while not journal.state.results:
                if not all(map(job.decide, job.pending)):
                    return False
                await tool_round.run([UncheckedCall(name=name, arguments=storable(arguments))], rounds=0)
        [result] = journal.state.results.values()
        print(printable(result.content))
        return not result.failed


def _approval(spec: ToolSpec) -> str:
    if callable(spec.approval):
        return "sometimes"
    return "always" if spec.approval else "never"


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
