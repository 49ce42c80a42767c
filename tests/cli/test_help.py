"""Each command's help."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from tests.docs.settings_page import commands
from worker.cli.app import build_app

COMMANDS = commands()


def output_of(line):
    result = CliRunner().invoke(build_app([line.split()[0]]), line, env={"COLUMNS": "100"})
    assert result.exit_code == 0, result.output
    return result.output


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[\w-]+", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_an_example_that_parses_and_names_every_flag(name):
    command, brief = COMMANDS[name], output_of(f"{name} -h")
    assert brief == output_of(f"{name} --help")
    assert (brief.count("\n") < 60, "<bool>" in brief) == (True, False)
    flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    assert flags <= flags_in(brief)

    examples = re.findall(rf"^  chat-worker {name}\b(.*)", brief.partition("Main options")[0], re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))


def test_the_main_flags_come_first_and_help_all_explains_the_rest():
    brief, whole = output_of("chat -h"), output_of("chat --help-all")
    assert brief.index("--model VALUE") < brief.index("--lease")
    assert ("frozen or cut-off" in brief, "frozen or cut-off" in whole) == (False, True)
    assert "--no-model-defaults" in whole


def test_the_program_lists_its_commands():
    assert "Chat in the terminal." in CliRunner().invoke(build_app(), "-h").output
