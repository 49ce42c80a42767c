import inspect
import re
import shlex
from typing import get_args

import pytest

from harness.processes import ROOT
from tests.docs import settings_page
from worker import Client
from worker.protocol import OPTION_NAMES, AttemptStarted, Event

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.render(), "run `make docs`"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_option_is_in_a_table_of_the_options_page():
    first_cells = re.findall(r"^\| ([^|]*) \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    names = {*OPTION_NAMES, *inspect.signature(Client.submit).parameters}
    assert names - listed == {"self", "input", "model", "options", "sampling_parameters"}


def test_every_event_that_readers_get_is_on_the_events_page():
    page = (ROOT / "docs/events.md").read_text()
    assert [kind for kind in get_args(Event) if f"`{kind.type}`" not in page] == [AttemptStarted]


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_and_their_flags_exist(page):
    commands = settings_page.commands()
    text = page.read_text().replace("\\\n", " ")
    for block in re.findall(r"```(?:sh|console)\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"(?<!namespace )(?<!generic )(?<![\w:-])chat-worker ([a-z].*)", block):
            words = shlex.split(line, comments=True)
            command = commands.get(" ".join(words[:2])) or commands[words[0]]
            known = {
                flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
            }
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line
        for target in re.findall(r"^make ([a-z-]+)", block, re.MULTILINE):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
