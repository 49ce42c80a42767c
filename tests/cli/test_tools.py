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

from harness.processes import ROOT, run_to_end
from worker.testing.scripted import call, run_reply

TUTORIAL = (ROOT / "docs" / "tutorial-tools.md").read_text()
THEIR_OWN_CODE = '''
from worker import tool

async def search(tenant, question):
    return f"Facts for {tenant}."

@tool
def weather(city: str):
    """The temperature."""
    return "21 C"
'''


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def test_the_tutorial_works_as_it_is_written(tmp_path):
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", TUTORIAL, re.DOTALL))
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    assert len(files["dates.py"].splitlines()) <= 10
    steps = re.findall(r"^\$ chat-worker (tools .*dates\.py.*)\n((?:[^$`].*\n)*)", TUTORIAL, re.MULTILINE)
    assert len(steps) == 3
    for command, shown in steps:
        outcome = await run_to_end(*shlex.split(command), cwd=tmp_path)
        assert (outcome.stdout, outcome.returncode) == (shown, shown.startswith("Error"))
    assert "1 passed" in python("-m", "pytest", "-q", "test_dates.py", cwd=tmp_path)
    notes = re.search(r"```python\n([^`]*class Notes.*?)```", TUTORIAL, re.DOTALL)[1]
    (tmp_path / "notes.py").write_text(notes)
    reply = await run_reply(
        tmp_path / "notes.py", call("remember", text="Tea."), ".", options={"path": ":memory:"}
    )
    assert reply.results == ["Saved."]


async def test_the_reference_pages_hook_and_test_work_as_they_are_written(tmp_path):
    hook, test = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
    plugin = tmp_path / "my_module.py"
    plugin.write_text(hook + THEIR_OWN_CODE)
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
