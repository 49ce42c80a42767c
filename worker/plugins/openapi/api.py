"""Fetches an API's description, and makes its operations tools."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from yarl import URL

from worker._util.threads import in_thread
from worker.errors import ToolError
from worker.net.web import SAFE_METHODS, Site, Web, WebRequest, WebResponse, join
from worker.plugins.base import CallContext, ToolSpec
from worker.plugins.openapi import documents
from worker.plugins.openapi.operations import MAX_DESCRIPTION_CHARS, Operation, OperationReader, Rules
from worker.plugins.openapi.requests import build_request, methods_by_path
from worker.plugins.openapi.schemas import MissingDocument, References, SchemaNode
from worker.protocol import JsonObject

MAX_RESPONSE_BYTES = 256 * 2**10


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
    sites: tuple[Site, ...]
    secrets: tuple[str, ...] = field(repr=False)
    """What must not reach the model. Only the operator's plugins have sites and secrets."""

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str:
        request = build_request(self.operation, arguments, self.paths)
        if request.method not in SAFE_METHODS:
            request = replace(request, headers={**request.headers, "Idempotency-Key": context.call_id})
        response = await self.web.send(request, max_bytes=MAX_RESPONSE_BYTES, sites=self.sites)
        text = _readable(response)
        for secret in self.secrets:  # An error page may quote the request.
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
        self._fetched = self._bytes = 0
        self._deadline = asyncio.get_running_loop().time() + limits.seconds
        self.manifest = self.document = SchemaNode(None, URL())

    async def fetch(self, url: URL, permits: Callable[[URL], bool] = lambda url: True) -> None:
        """Fetch the OpenAPI document at `url`, or the one that a manifest at `url` points to."""
        self.document = await self._fetch(url, permits)
        if not self.document["paths"].keys and (target := self.document["api"]["url"].text):
            self.manifest = self.document
            self.document = await self._fetch(join(self.manifest.base, target))
        if not self.document["paths"].keys:
            raise ToolError("Its URL gives neither an OpenAPI document with paths nor an ai-plugin.json.")

    async def operations(self, rules: Rules) -> list[Operation]:
        """Read the operations, fetching the documents that they refer to and no others."""
        # One for all rounds, or a chain of documents would multiply the work.
        references = References(self._documents, self._limits.effort)
        while True:
            reader = OperationReader(self.document, references, rules)
            try:
                async with self._web.reading:
                    operations = await in_thread(partial(self._read, reader))
            except MissingDocument as missing:
                await self._fetch(missing.url)
            else:
                self.skipped = reader.skipped
                return operations

    def tools(
        self, operations: list[Operation], sites: tuple[Site, ...] = (), secrets: tuple[str, ...] = ()
    ) -> list[ApiTool]:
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
            tools.append(ApiTool(spec, operation, paths, self._web, sites, secrets))
            about = ""
        return tools

    def _read(self, reader: OperationReader) -> list[Operation]:
        operations = list(islice(reader.operations(), self._limits.operations + 1))
        if len(operations) > self._limits.operations:
            raise ToolError(f"It has more than {self._limits.operations} operations.")
        return operations

    async def _fetch(self, url: URL, permits: Callable[[URL], bool] = lambda url: True) -> SchemaNode:
        limits = self._limits
        self._fetched += 1
        if self._fetched > limits.documents:
            raise ToolError(f"Its description is spread over more than {limits.documents} documents.")
        try:
            async with asyncio.timeout_at(self._deadline):
                request, room = WebRequest(url=url), limits.bytes - self._bytes
                response = await self._web.send(request, max_bytes=room, sites=self._sites, permits=permits)
                self._bytes += len(response.body)
                if response.status != 200:
                    raise ToolError(f"Its description cannot be fetched (HTTP {response.status}).")
                if response.is_cut:
                    raise ToolError(f"Its description is larger than {limits.bytes // 2**20} MiB.")
                async with self._web.reading:
                    node = SchemaNode(await in_thread(lambda: documents.parse(response.text)), response.url)
        except TimeoutError:
            raise ToolError(f"Its description did not load within {limits.seconds:g} s.") from None
        self._documents[url] = self._documents[response.url] = node
        return node


def _readable(response: WebResponse) -> str:
    text = response.text
    if "\0" in text or text.count("\ufffd") > 1 + len(text) // 10:
        size = f"{'over ' if response.is_cut else ''}{len(response.body)} bytes"
        return f"[{response.content_type[:64]}, {size}, which cannot be shown as text]"
    return f"{text} [cut]" if response.is_cut else text.strip()
