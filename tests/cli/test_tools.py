"""`chat-worker tools`, the tutorial and the example package, as their reader meets them."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from harness.gateway import HI
from harness.processes import ROOT, run_to_end
from harness.waiting import soon
from worker.plugins.loading import open_toolbox
from worker.plugins.sources import Source
from worker.testing.scripted import ScriptedBackend, answer, approve, call, run_reply

TUTORIAL = (ROOT / "docs" / "tutorial-tools.md").read_text()
REFERENCE = (ROOT / "docs" / "plugins.md").read_text()
THEIR_SERVICES = """
class bank:
    async def refund(order, cents, token):
        return {"order": order}

class airline:
    def free_seats(flight):
        return ["2B", "14"]

    def book(flight, seat):
        return f"Seat {seat} on {flight}."
"""
THEIR_OWN_CODE = """
async def search(tenant, question):
    return f"Facts for {tenant}."

def temperature_in(city):
    return 21
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def test_the_tutorial_works_as_it_is_written(tmp_path):
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", TUTORIAL, re.DOTALL))
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    assert len(files["dates.py"].splitlines()) <= 10
    steps = re.findall(r"^\$ chat-worker (tools .*)\n((?:[^$`].*\n)*)", TUTORIAL, re.MULTILINE)
    assert len(steps) == 5
    for command, shown in steps:
        outcome = await run_to_end(*shlex.split(command), cwd=tmp_path)
        has_failed = shown.startswith("Error") or "Add --approve" in shown
        assert (outcome.stderr + outcome.stdout, outcome.returncode) == (shown, has_failed)
    assert (tmp_path / "outbox.txt").read_text() == "bo@example.com Hi\n"
    assert "3 passed" in python("-m", "pytest", "-q", "test_dates.py", "test_mail.py", cwd=tmp_path)
    notes = re.search(r"```python\n([^`]*class Notes.*?)```", TUTORIAL, re.DOTALL)[1]
    (tmp_path / "notes.py").write_text(notes)
    reply = await run_reply(
        tmp_path / "notes.py", call("remember", text="Tea."), ".", options={"path": ":memory:"}
    )
    assert reply.results == ["Saved."]


@pytest.mark.parametrize(("agrees", "outbox"), [(True, "bo Hi\n"), (False, "")])
async def test_the_tutorials_application_decides_a_call_in_a_fleet(
    here, tmp_path, monkeypatch, agrees, outbox
):
    *_, plugin, _, application = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mail.py").write_text(plugin)
    (tmp_path / "outbox.txt").touch()

    async def user_agrees(call):
        return agrees

    here.model = "chat"
    async with open_toolbox([Source.parse("mail.py")]) as toolbox:
        model = ScriptedBackend(call("send_mail", to="bo", text="Hi"), "Done.")
        await here.runner(model, concurrency=1, tools=["mail"], toolbox=toolbox)
        names = {"client": here.client, "chat": HI, "token": "t0ken", "user_agrees": user_agrees}
        await soon(eval(compile(application, "tutorial", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    assert (names["event"].text, (tmp_path / "outbox.txt").read_text()) == ("Done.", outbox)


async def test_the_reference_pages_tools_work_as_they_are_written(tmp_path):
    _, refund, book, *_ = re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)
    plugin = tmp_path / "shop.py"
    plugin.write_text(refund + book + THEIR_SERVICES)
    turns = [call("refund", order=1, cents=cents) for cents in (5, 5000)] + [call("book", flight="F1")]
    reply = await run_reply(
        plugin, *turns, ".", decisions=[approve(), answer("2B")], secrets={"bank": "t0ken"}
    )
    assert reply.results == ["Refunded.", "Refunded.", "Seat 2B on F1."]

    listed = await run_to_end("tools", "list", tools=plugin)
    assert "refund(order: integer, cents: integer)  approval: sometimes\n" in listed.stdout
    unanswered = await run_to_end("tools", "call", "book", '{"flight": "F1"}', tools=plugin)
    assert (unanswered.returncode, unanswered.stdout) == (1, "")
    assert 'Which seat?\nAdd --answer JSON, to fit the schema {"enum": ["2B", "14"]}' in unanswered.stderr
    answered = await run_to_end("tools", "call", "book", '{"flight": "F1"}', "--answer=14", tools=plugin)
    assert answered.stdout == "Seat 14 on F1.\n"


async def test_the_reference_pages_hook_and_test_work_as_they_are_written(tmp_path):
    weather, *_, hook, test = re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)
    plugin = tmp_path / "my_module.py"
    plugin.write_text(weather + hook + THEIR_OWN_CODE)
    names = {"run_reply": run_reply, "call": call, "my_module": plugin}
    await eval(compile(test, "plugins.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert names["reply"].prompts[0][-1].content.startswith("Facts for default.\n\n")


async def test_the_example_installs_and_works(tmp_path):
    source, site = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source"), tmp_path / "site"
    python(
        "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--target", site, source
    )
    (source / "notes_plugin.py").unlink()
    path = {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
    assert "2 passed" in python("-m", "pytest", "-q", cwd=source, env=os.environ | path)

    async def tools(*arguments):
        return (await run_to_end("tools", *arguments, env=path, cwd=tmp_path)).stdout

    assert "calculator, clock, notes" in await tools("list")
    assert "hook before_call: notes.keep_cards_out" in await tools("list", "--tools=notes")
    assert await tools("call", "remember", '{"text": "Tea."}', "--tools=notes", "--user=ada") == "Saved.\n"
    assert await tools("call", "recall", "--tools=notes", "--user=ada") == '["Tea."]\n'


async def test_a_result_is_cut_at_the_operators_limit(tmp_path):
    (tmp_path / "rag.py").write_text("import worker\n@worker.tool\ndef find(): return {'text': 'x' * 30000}")
    outcome = await run_to_end("tools", "call", "find", tools="rag.py", max_result_chars=20000, cwd=tmp_path)
    assert 19900 < len(json.loads(outcome.stdout)["text"]) < 20000


async def test_the_list_has_a_form_for_programs():
    [spec] = json.loads((await run_to_end("tools", "list", "--json", tools="calculator")).stdout)
    assert (spec["name"], spec["parameters"]["required"]) == ("calculator", ["expression"])


FAULTY = """
import asyncio, threading
from worker import tool

@tool
def fail():
    raise KeyError("the author needs this")

@tool(timeout=0.05)
async def hang():
    await asyncio.to_thread(threading.Event().wait)
"""


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["fail"], 1, "the author needs this"),
        (["hang"], 1, "no result within 0.05 s"),
        (["fail", "{'a': 1}"], 1, "not a JSON object"),
        (["fall"], 2, "no tool called fall. Choose from: fail, hang."),
    ],
)
async def test_a_call_that_fails_says_why_and_exits(tmp_path, arguments, status, said):
    (tmp_path / "faulty.py").write_text(FAULTY)
    outcome = await run_to_end("tools", "call", *arguments, tools="faulty.py", cwd=tmp_path)
    assert outcome.returncode == status
    assert said in outcome.stdout + outcome.stderr


async def test_a_tools_text_and_an_error_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "loud.py").write_text(
        "from loguru import logger\nfrom worker import CallContext, tool\n"
        "@tool\nasync def loud(context: CallContext) -> str:\n"
        "    'Clears\\x1b[2J the screen.'\n"
        "    logger.warning('log\\x1b[2J')\n"
        "    context.progress('step\\x1b[2J')\n"
        "    context.emit('card', 'value\\x9b[2J')\n"
        "    return 'result\\x1b[2J'\n"
    )
    for arguments, count in ((["list"], 1), (["call", "loud", "{}"], 4), (["call", "\x1b[2J", "{}"], 1)):
        outcome = await run_to_end("tools", *arguments, "--tools", "loud.py", cwd=tmp_path)
        shown = outcome.stdout + outcome.stderr
        assert shown.count("[2J") == count, shown
        assert shown.replace("\n", "").isprintable(), shown
