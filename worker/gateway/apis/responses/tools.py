"""A request's `tools` and `tool_choice`: the caller's functions, and the workers' plugins. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from worker.errors import InvalidRequest, UnknownTool
from worker.gateway.bodies import Json, RequestModel
from worker.protocol import Name

_NO_READ_ONLY = "it is not known which tools only read: list their names"


class FunctionTool(RequestModel):
    """A function that the caller offers to the model."""

    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def echo(self) -> Json:
        return self.model_dump(include={"type", "name", "description", "parameters", "strict"})

    def ours(self) -> Json:
        return self.model_dump(include={"name", "description", "parameters", "strict"}, exclude_none=True)


class _ToolFilter(RequestModel):
    """Some of a plugin's tools."""

    model_config = ConfigDict(extra="forbid")  # A misspelling must not let a call run unasked.

    tool_names: list[Name] = Field([], fail_fast=True)
    read_only: Any = None

    @field_validator("read_only")
    @classmethod
    def _is_unknown(cls, read_only: Any) -> Any:
        raise ValueError(_NO_READ_ONLY)


class _ApprovalFilter(RequestModel):
    """Which of a plugin's tools wait for approval. With `never`, all do that it does not list."""

    model_config = ConfigDict(extra="forbid")

    always: _ToolFilter | None = None
    never: _ToolFilter | None = None


_Approval = Annotated[
    Annotated[Literal["always", "never"], Tag("<all>")] | Annotated[_ApprovalFilter, Tag("<some>")],
    Discriminator(lambda given: "<all>" if isinstance(given, str) else "<some>"),
]


class McpTool(RequestModel):
    """A plugin that the workers have loaded. Its URL and credentials, if given, are dropped unread."""

    without_effect: ClassVar[Collection[str]] = ("server_description",)
    unsupported: ClassVar[Mapping[str, str]] = {"connector_id": "name a plugin that the workers have loaded"}

    type: Literal["mcp"]
    server_label: Name
    allowed_tools: list[Name] | None = Field(None, fail_fast=True)
    require_approval: _Approval = "never"

    @field_validator("allowed_tools", mode="before")
    @classmethod
    def _names(cls, allowed: Any) -> Any:
        if isinstance(allowed, dict) and allowed.get("read_only") is not None:
            raise ValueError(_NO_READ_ONLY)
        return allowed.get("tool_names") if isinstance(allowed, dict) else allowed

    def asking(self, tools: Sequence[str], field: str) -> list[str]:
        """Those of the plugin's tools that the request wants to be asked about. Raises `UnknownTool`."""
        rule = self.require_approval
        if isinstance(rule, str):
            return list(tools) if rule == "always" else []
        always = rule.always.tool_names if rule.always else []
        if unknown := set(always) - set(tools):
            problem = f"{self.server_label} has no tool named {min(unknown)} that this key may use"
            raise UnknownTool(problem, field=f"{field}.require_approval")
        if rule.always and not rule.never:
            return always
        exempt = set(rule.never.tool_names if rule.never else ()) - set(always)
        return [name for name in tools if name not in exempt]

    def echo(self) -> Json:
        rule = self.model_dump(include={"require_approval"}, exclude_none=True)
        return self.model_dump(include={"type", "server_label", "allowed_tools"}) | rule


class _HostedTool(RequestModel):
    """A tool of any other type."""

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        kind = str(given["type"])[:64]
        raise ValueError(
            f"tools of type {kind} are not supported: use function, or mcp for a worker's plugin"
        )


def _tag(tool: Any) -> str:
    kind = (tool.get("type") if isinstance(tool, dict) else None) or "function"
    return f"<{kind}>" if kind in ("function", "mcp") else "<hosted>"


Tool = Annotated[
    Annotated[FunctionTool, Tag("<function>")]
    | Annotated[McpTool, Tag("<mcp>")]
    | Annotated[_HostedTool, Tag("<hosted>")],
    Discriminator(_tag),
]


class OfferedTools(NamedTuple):
    """What the model may call."""

    functions: list[Json]
    labels: dict[str, str]
    """The workers' tools, each with the name of its plugin."""
    choice: Json | str


def offered(tools: Sequence[Tool], choice: Any, plugins: Mapping[str, Sequence[str]]) -> OfferedTools:
    """The tools that remain after `tool_choice`. Raises `InvalidRequest`.

    `plugins` has the names of the tools that the caller may use, for each plugin that a live worker has.
    """
    functions = [tool.ours() for tool in tools if isinstance(tool, FunctionTool)]
    labels = {
        name: tool.server_label
        for index, tool in enumerate(tools)
        if isinstance(tool, McpTool)
        for name in _tools_of(tool, plugins, f"tools.{index}")
    }
    match choice:
        case "auto" | "none" | "required":
            return OfferedTools(functions, labels, choice)
        case {"type": "function" | "mcp", "name": str(name)}:
            return OfferedTools(functions, labels, {"name": name})
        case {"type": "mcp"}:
            allowed, mode = [choice], "required"
        case {"type": "allowed_tools", "tools": list(allowed)}:
            mode = choice.get("mode") or "auto"
        case _:
            raise InvalidRequest(
                "use auto, none or required, or name tools to choose from", field="tool_choice"
            )
    if mode not in ("auto", "none", "required"):
        raise InvalidRequest("use auto, none or required", field="tool_choice.mode")
    names = _allowed_names(allowed, {function["name"] for function in functions}, labels)
    functions = [function for function in functions if function["name"] in names]
    return OfferedTools(functions, {name: labels[name] for name in labels if name in names}, mode)


def needing_approval(tools: Sequence[Tool], plugins: Mapping[str, Sequence[str]]) -> set[str]:
    """The workers' tools that `require_approval` selects. Raises `UnknownTool`."""
    return {
        name
        for index, tool in enumerate(tools)
        if isinstance(tool, McpTool)
        for name in tool.asking(plugins.get(tool.server_label) or tool.allowed_tools or (), f"tools.{index}")
    }


def _tools_of(tool: McpTool, plugins: Mapping[str, Sequence[str]], field: str) -> Sequence[str]:
    label, allowed = tool.server_label, tool.allowed_tools
    if label not in plugins:
        if allowed is not None and not plugins:  # The job can wait for a worker that has these tools.
            return allowed
        known = f"They have: {', '.join(plugins) or 'none'}."
        problem = f"no worker of this model has a plugin named {label} that this key may use. {known}"
        raise UnknownTool(problem, field=f"{field}.server_label")
    for name in allowed or ():
        if name not in plugins[label]:
            problem = f"{label} has no tool named {name} that this key may use"
            raise UnknownTool(problem, field=f"{field}.allowed_tools")
    return plugins[label] if allowed is None else allowed


def _allowed_names(allowed: list[Any], functions: set[str], labels: Mapping[str, str]) -> set[str]:
    names: set[str] = set()
    by_label: dict[str, set[str]] = {}
    for name, label in labels.items():
        by_label.setdefault(label, set()).add(name)
    for entry in allowed:
        match entry:
            case {"name": str(name)} if name in functions or name in labels:
                names.add(name)
            case {"server_label": str(label)} if not entry.get("name") and label in by_label:
                names |= by_label[label]
            case _:
                raise InvalidRequest("it names a tool that is not in tools", field="tool_choice")
    return names
