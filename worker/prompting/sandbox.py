"""Runs a Jinja chat template as transformers does, but within a bound on time and memory.

A template is a program, and a caller chooses its input. Rendering it here also spares a worker that has no
tokenizer the second that importing transformers takes.
"""

import gc
import json
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import CancelledError
from contextvars import ContextVar
from datetime import datetime
from time import thread_time
from typing import Any, ClassVar, NoReturn, TypeVar

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.filters import do_indent
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from worker.prompting.cancellation import checkpoint

T = TypeVar("T")

MAX_RENDERED_CHARS = 2**26
MAX_RENDER_SECONDS = 5.0
_MAX_INDENT_CHARS = 16
_MAX_EXPONENT = 64
_MAX_NUMBER_BITS = 4096
_DEADLINE: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class RenderError(Exception):
    """A template could not be compiled or rendered. The message has the line at fault."""


class TooCostly(RenderError):
    """A template took more time or memory than it may."""


class Program:
    """A compiled chat template. Making it and rendering it raise `RenderError`."""

    def __init__(self, source: str) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.constants = [it.value for it in tree.find_all(nodes.Const) if isinstance(it.value, str)]
            self.constants += [it.data for it in tree.find_all(nodes.TemplateData)]
            self.removed = [*_removed_texts(tree)]
            self._template = _ENVIRONMENT.from_string(_Metering().visit(tree).set_environment(_ENVIRONMENT))
        except TemplateSyntaxError as error:
            raise RenderError(f"{_sentence(error.message)} (line {error.lineno})") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """The rendered text. It may take half a second of CPU time, and more for each message and tool."""
        collections = _full_collections()
        try:
            return self._render(variables)
        except TooCostly:
            if _full_collections() == collections:
                raise
        # In a large process, one pass of the garbage collector can take all the time that a template has.
        return self._render(variables)

    def _render(self, variables: Mapping[str, Any]) -> str:
        more = 0.002 * len(variables["messages"]) + 0.01 * len(variables["tools"] or ())
        seconds = min(0.5 + more, MAX_RENDER_SECONDS)
        _DEADLINE.set(thread_time() + seconds)
        parts, size = [], 0
        try:
            for part in self._template.generate({**variables, **_GLOBALS}):
                size += len(part)
                _check_size(size)
                parts.append(part)
        except (CancelledError, TooCostly):
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
            raise RenderError(_sentence(error) + (f" (line {lines[-1]})" if lines else "")) from None
        return "".join(parts)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and here only renders its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Metering(NodeTransformer):
    """Makes each turn of a loop look at the clock, and each growing value have its size checked."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_metered")
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        node.node = _filtered(node.node, "_sized")
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    """Refuses an operation whose result would be huge, before it is made."""

    intercepted_binops = frozenset({"*", "**"})
    # Templates that were written for llama.cpp keep lists of their own.
    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {(list, "append"): True, (list, "pop"): True}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict goes by the object's type, and takes a third of a long chat's rendering."""
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and abs(right) > _MAX_EXPONENT:
            raise TooCostly("it computes too large a number")
        for sequence, times in ((left, right), (right, left)):
            if isinstance(sequence, Sized) and isinstance(times, int):
                _check_size(len(sequence) * times)
        return _sized(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _check_clock()
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "replace":
                return _replace(text, *arguments)
            if function.__name__ in ("center", "ljust", "rjust", "zfill") and arguments:
                _check_size(arguments[0])
        return _sized(super().call(context, function, *arguments, **named))


def _removed_texts(tree: nodes.Template) -> Iterator[str]:
    """The texts that the template replaces with nothing."""
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        match node:
            case (
                nodes.Call(node=nodes.Getattr(attr="replace"), args=[old, new])
                | nodes.Filter(name="replace", args=[old, new])
            ) if isinstance(old, nodes.Const) and new == nodes.Const(""):
                yield str(old.value)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _metered(items: Iterable[T]) -> Iterator[T]:
    for number, item in enumerate(items):
        if number % 64 == 0:
            _check_clock()
        yield item


def _full_collections() -> int:
    count: int = gc.get_stats()[-1]["collections"]
    return count


def _check_clock() -> None:
    checkpoint()
    if thread_time() > _DEADLINE.get():
        raise TooCostly("it takes too long")


def _sized(value: T) -> T:
    if isinstance(value, str | list | tuple):
        _check_size(len(value) if isinstance(value, str) else 8 * len(value))
    elif isinstance(value, int) and value.bit_length() > _MAX_NUMBER_BITS:
        raise TooCostly("it computes too large a number")
    return value


def _check_size(size: int) -> None:
    if size > MAX_RENDERED_CHARS:
        raise TooCostly(f"it makes more than {MAX_RENDERED_CHARS} characters")


def _replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    text, old, new = str(text), str(old), str(new)
    _check_size(text.count(old) * len(new))
    return str(text.replace(old, new, count))


def _narrow(indent: Any) -> Any:
    return (
        indent[:_MAX_INDENT_CHARS] if isinstance(indent, str) else indent and min(indent, _MAX_INDENT_CHARS)
    )


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=_narrow(indent), default=list, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _sentence(error: object) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
)
_ENVIRONMENT.filters |= {
    "tojson": _tojson,
    "replace": _replace,
    "indent": lambda text, width=4, *flags, **named: do_indent(text, _narrow(width), *flags, **named),
    "_metered": _metered,
    "_sized": _sized,
}
_GLOBALS = {
    **_ENVIRONMENT.globals,
    "raise_exception": _raise_exception,
    "strftime_now": lambda format: datetime.now().strftime(format),
}
"""These are passed last, so that no argument can replace one."""
