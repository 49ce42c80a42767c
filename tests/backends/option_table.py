"""Rewrites the tables of docs/backends.md from what the backends declare.

python -m tests.backends.option_table
"""

import asyncio
import re
from pathlib import Path

from harness.models import DISTILGPT2
from worker.backends.base import BackendOptions
from worker.backends.registry import create_backend
from worker.backends.remote import lightllm, tgi
from worker.backends.remote.gradio import backend as gradio
from worker.backends.remote.openai.dialects import DIALECTS
from worker.protocol import GenerationControls, SamplingParameters
from worker.reply.options import TEMPLATE_OPTIONS

PAGE = Path(__file__).parents[2] / "docs" / "backends.md"

_GENERATED = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
_EVERYWHERE = ("max_new_tokens", "do_sample", "stop", "plugins")
_OPTIONS = [
    name
    for name in (*SamplingParameters.model_fields, *GenerationControls.model_fields)
    if name not in _EVERYWHERE
]
_REAL_SERVERS = {"local": "real models", "gradio": "real Gradio 3.25", "llamacpp": "real server"}


async def current_page():
    return _GENERATED.sub(f"\n{await _own_apis()}\n{_dialects()}\n", PAGE.read_text())


async def _own_apis():
    options = BackendOptions(model=DISTILGPT2, device="cpu", kv_memory=2**26, threads=1)
    async with await create_backend("local", options) as local:
        declared = {"local": (await local.ready()).options}
    declared |= {"tgi": tgi.OPTIONS, "lightllm": lightllm.OPTIONS, "gradio": gradio.OPTIONS}
    # For these, the worker's own template takes the template options.
    columns = {kind: dict.fromkeys(names | TEMPLATE_OPTIONS, "yes") for kind, names in declared.items()}
    columns["tgi"] |= {name: ".".join(map(str, version)) + "+" for name, version in tgi.SINCE.items()}
    columns["lightllm"] |= {"grammar": "opt-in"}
    return _table("`--backend`", _OPTIONS, columns)


def _dialects():
    columns = {}
    for name, dialect in DIALECTS.items():
        chat, raw = (
            {
                *route.declared_options,
                *route.options,
                *(["continues"] if route.continuation is not None else []),
            }
            for route in (dialect.chat, dialect.completions)
        )
        columns[name] = (
            dict.fromkeys(chat, "chat") | dict.fromkeys(raw, "raw") | dict.fromkeys(chat & raw, "yes")
        )
    rows = [row for name in _OPTIONS for row in (("json", "regex") if name == "grammar" else (name,))]
    return _table("`--backend openai`", [*rows, "continues"], columns)


def _table(corner, rows, columns):
    labels = {"json": "`grammar`: JSON", "regex": "`grammar`: regex", "continues": "Continues a reply"}
    lines = [
        [corner, *(f"`{name}`" for name in columns)],
        ["---"] * (len(columns) + 1),
        ["Tested against", *(_REAL_SERVERS.get(name, "stand-in") for name in columns)],
        *(
            [labels.get(row, f"`{row}`"), *(column.get(row, "-") for column in columns.values())]
            for row in rows
        ),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(asyncio.run(current_page()))
