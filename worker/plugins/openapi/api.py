"""Fetches an API's description, and makes its operations tools."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from urllib.request import url2pathname

from pydantic_core import from_json, to_json
from yarl import URL

from worker._util.threads import in_thread
from worker.errors import ToolError
from worker.net.web import SAFE_METHODS, Site, Web, WebRequest, WebResponse, join
from worker.plugins import documents
from worker.plugins.base import CallContext, ToolSpec
from worker.plugins.openapi.credentials import Credentials
from worker.plugins.openapi.operations import MAX_DESCRIPTION_CHARS, Operation, OperationReader, Rules
from worker.plugins.openapi.requests import build_request, methods_by_path
from worker.plugins.openapi.schemas import MissingDocument, References, SchemaNode, Unusable
from worker.protocol import JsonObject

MAX_RESPONSE_BYTES = 256 * 2**10
MAX_OPERATOR_RESPONSE_BYTES = 4 * 2**20
MAX_FETCHES_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class LoadLimits:
    """The limits on loading one plugin's description, all of its documents together."""

    seconds: float
    bytes: int
    documents: int
    effort: int
    operations: int


@dataclass
class ApiTool:
    """One operation of an API, as a tool."""

    spec: ToolSpec
    operation: Operation
    paths: Mapping[str, Collection[str]]
    web: Web
    credentials: Credentials | None = field(repr=False)
    """Only the operator's plugins have any."""

    @property
    def own_name(self) -> str:
        return self.operation.own_name

    @property
    def is_read_only(self) -> bool:
        return self.operation.method in SAFE_METHODS

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str:
        request = build_request(self.operation, arguments, self.paths)
        if request.method not in SAFE_METHODS:
            request = replace(request, headers={**request.headers, "Idempotency-Key": context.call_id})
        credentials = self.credentials.for_user(context.secrets) if self.credentials else None
        sites = credentials.sites() if credentials else ()
        max_bytes = MAX_OPERATOR_RESPONSE_BYTES if credentials else MAX_RESPONSE_BYTES
        response = await self.web.send(request, max_bytes=max_bytes, sites=sites)
        text = _readable(response)
        for secret in credentials.spellings() if credentials else ():  # An error page may quote the request.
            text = text.replace(secret, "[hidden]")
        if not 200 <= response.status < 300:
            raise ToolError(f"HTTP {response.status}: {text}" if text else f"HTTP {response.status}")
        return text or f"Done (HTTP {response.status})."


class Description:
    """The documents that describe one API, during one attempt to load it. Methods raise `ToolError`."""

    def __init__(self, web: Web, limits: LoadLimits, sites: tuple[Site, ...] = ()) -> None:
        self.skipped: dict[str, str] = {}
        self._web = web
        self._limits = limits
        self._sites = sites
        self._documents: dict[URL, SchemaNode] = {}
        # One for all rounds of fetching, or a chain of documents would multiply the work.
        self._references = References(self._documents, limits.effort)
        self._is_on_disk = False
        self._fetched = self._bytes = 0
        self._deadline = asyncio.get_running_loop().time() + limits.seconds
        self.manifest = self.document = SchemaNode(None, URL())

    async def fetch(self, url: URL, permits: Callable[[URL], bool] = lambda url: True) -> None:
        """Fetch the OpenAPI document at `url`, or the one that a manifest at `url` points to."""
        await self._start_from(await self._fetch(url, permits))

    async def open(self, path: Path, document: object) -> None:
        """Start from a document that was read from the operator's file. It may refer to other files."""
        url = URL(path.as_uri())
        self._is_on_disk = True
        self._documents[url] = SchemaNode(document, url)
        await self._start_from(self._documents[url])

    async def _start_from(self, first: SchemaNode) -> None:
        self.document = first
        if not self.document["paths"].keys and (target := self.document["api"]["url"].text):
            self.manifest = self.document
            self.document = await self._fetch(join(self.manifest.base, target))
        if not self.document["paths"].keys:
            raise ToolError(
                "Its description is neither an OpenAPI document with paths nor an ai-plugin.json."
            )
        sections = {name: await self.follow(self.document[name]) for name in ("paths", "servers")}
        self.document = replace(self.document, value=self.document.value | sections)

    async def follow(self, node: SchemaNode) -> SchemaNode:
        """What a part that the whole API needs refers to, fetching the documents on the way."""
        while True:
            try:
                return self._references.follow(node)
            except MissingDocument as missing:
                await self._fetch_all(list(missing.urls))
            except Unusable as problem:
                raise ToolError(f"In its description, {problem}.") from None

    async def operations(self, rules: Rules) -> list[Operation]:
        """Read the operations, fetching the documents that they refer to and no others."""
        reader = OperationReader(self.document, self._references, rules)
        while True:
            try:
                async with self._web.reading:
                    operations = await in_thread(partial(self._read, reader))
            except MissingDocument as missing:
                await self._fetch_all(list(dict.fromkeys(missing.urls)))
            else:
                self.skipped = reader.skipped
                return operations

    def tools(self, operations: list[Operation], credentials: Credentials | None = None) -> list[ApiTool]:
        paths, tools = methods_by_path(self.document), []
        # What a manifest tells the model about the whole plugin is said once, with the first tool.
        about = self.manifest["description_for_model"].text[:MAX_DESCRIPTION_CHARS]
        for operation in operations:
            definition = operation.definition
            spec = ToolSpec(
                name=definition.name,
                description=f"{definition.description}\n{about}".strip(),
                parameters=definition.parameters,
                idempotent=operation.method in SAFE_METHODS,
            )
            tools.append(ApiTool(spec, operation, paths, self._web, credentials))
            about = ""
        return tools

    def _read(self, reader: OperationReader) -> list[Operation]:
        operations = list(islice(reader.operations(), self._limits.operations + 1))
        if len(operations) > self._limits.operations:
            remedy = "A plugin in --tools can choose some with its option only."
            raise ToolError(f"It has more than {self._limits.operations} operations. {remedy}")
        return operations

    async def _fetch_all(self, urls: list[URL]) -> None:
        """Fetch documents that are referred to. An unreadable one costs only the operations that need it."""
        for start in range(0, len(urls), MAX_FETCHES_AT_ONCE):
            batch = urls[start : start + MAX_FETCHES_AT_ONCE]
            outcomes = await asyncio.gather(*map(self._fetch, batch), return_exceptions=True)
            for url, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, documents.Unreadable):
                    self._references.unreadable[url] = outcome.reason
                elif isinstance(outcome, BaseException):
                    raise outcome

    async def _fetch(self, url: URL, permits: Callable[[URL], bool] = lambda url: True) -> SchemaNode:
        limits = self._limits
        self._fetched += 1
        if self._fetched > limits.documents:
            raise ToolError(f"Its description is spread over more than {limits.documents} documents.")
        try:
            async with asyncio.timeout_at(self._deadline):
                if url.scheme == "file" and self._is_on_disk:
                    node = await self._from_disk(url)
                else:
                    node = await self._from_web(url, permits)
        except TimeoutError:
            raise ToolError(f"Its description did not load within {limits.seconds:g} s.") from None
        self._documents[url] = self._documents[node.base] = node
        return node

    async def _from_disk(self, url: URL) -> SchemaNode:
        path = Path(url2pathname(url.raw_path))
        async with self._web.reading:
            document, size = await in_thread(partial(documents.read, path, self._limits.bytes))
        self._count(size)
        return SchemaNode(document, url)

    async def _from_web(self, url: URL, permits: Callable[[URL], bool]) -> SchemaNode:
        request, room = WebRequest(url=url), self._limits.bytes - self._bytes
        response = await self._web.send(request, max_bytes=room, sites=self._sites, permits=permits)
        if response.status != 200:
            reason = f"cannot be fetched (HTTP {response.status})"
            if response.status in (404, 410):
                raise documents.Unreadable(reason)
            raise ToolError(f"Its description {reason}.")
        self._count(room + 1 if response.is_cut else len(response.body))
        async with self._web.reading:
            return SchemaNode(await in_thread(lambda: documents.parse(response.text)), response.url)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._limits.bytes:
            raise ToolError(f"Its description is larger than {self._limits.bytes // 2**20} MiB.")


def _readable(response: WebResponse) -> str:
    text = response.text
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10:
        size = f"{'over ' if response.is_cut else ''}{len(response.body)} bytes"
        return f"[{response.content_type[:64]}, {size}, which cannot be shown as text]"
    if not response.is_cut:
        return text.strip()
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            start = from_json(text, allow_partial=True)
            return to_json({"note": "Only the start of the response was read.", "start": start}).decode()
    return f"{text} [cut]"
