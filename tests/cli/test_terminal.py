"""What the terminal prints of a reply that is reset, and of Markdown."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from tests.support.cuts import HARDEST, cut_logs
from worker._util.terminal_text import as_json
from worker.cli.terminal import ReplyPrinter
from worker.cli.terminal.markdown import MarkdownStream
from worker.protocol import ResetResponse
from worker.protocol.state import ReplyState

AGAIN = "[The answer starts again.]"


def printed(log, capsys):
    state, printer = ReplyState("r1"), ReplyPrinter()
    for event in log:
        for change in state.apply(event):
            printer.show(change)
    return capsys.readouterr()


async def logs_with_a_reset(second_try):
    logs = await cut_logs(replace(HARDEST, second_try=second_try))
    finished = [log for log in logs if log[-1].finish_reason != "cancelled"]
    return [log for log in finished if any(isinstance(event, ResetResponse) for event in log)]


async def test_a_reset_that_retracts_only_reasoning_leaves_the_answer_alone(capsys):
    outputs = [printed(log, capsys) for log in await logs_with_a_reset("thought")]
    assert {tuple(out.split()) for out, _ in outputs} == {("Go", "ab", "Go🙂")}
    assert not any(AGAIN in err for _, err in outputs)


async def test_a_reset_that_retracts_answer_text_says_so_and_keeps_the_settled_text(capsys):
    outputs = [printed(log, capsys) for log in await logs_with_a_reset("answer")]
    again = [out for out, err in outputs if AGAIN in err and "a!b" in out]
    assert again
    assert all(out.partition("a!b")[0].count("Go") == 1 for out in again)


async def test_a_table_that_is_too_wide_loses_no_text():
    console = Console(file=io.StringIO(), width=30)
    stream = MarkdownStream(console)
    stream.write(f"| a | b |\n|---|---|\n| {'x' * 50} | {'y' * 50} |")
    stream.close()
    assert [console.file.getvalue().count(letter) for letter in "xy"] == [50, 50]


def drawn(text):
    """The words of each line, as a terminal without colours gets them."""
    console = Console(file=io.StringIO(), width=80)
    stream = MarkdownStream(console)
    stream.write(text)
    stream.close()
    return [" ".join(line.split()) for line in console.file.getvalue().split("\n") if line.strip(" ─")]


@pytest.mark.parametrize("text", ["<http://a.test/%1b[2J%1b]0;title%07>", "<http://a.test/%C2%9B2J>"])
async def test_markdown_decodes_nothing_into_an_escape_sequence(text):
    (line,) = drawn(text)
    assert line.startswith("http://a.test/")
    assert line.isprintable()


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("42.", ["42."]),
        ("- - - - - - a\n- b", ["• • • • • • a", "• b"]),
        ("The year:\n\n1945.", ["The year:", "1945."]),
        ("- See ![a cat](https://a.test/c.png) here", ["• See !a cat (https://a.test/c.png) here"]),
        ("| a | b |\n|-|-|\n| `str | None` | default |", ["a b", "str | None default"]),
        ("| a | b |\n|-|-|\n| x | y | z |", ["a b", "x y | z"]),
        ("| a | b |\n|-|-|\n| ` | tick ` |", ["a b", "` tick `"]),
        ("> a | b\n> -|-\n> `x|y` | z", ["▌", "▌ a b", "▌ ──────", "▌ x|y z", "▌"]),
        ("| a |\n|-|\n| x<br>y `<br>` |\n\nA <br> tag", ["a", "x", "y <br>", "A <br> tag"]),
    ],
)
async def test_what_models_write_is_shown_whole(text, lines):
    assert drawn(text) == lines


@pytest.mark.parametrize("text", ["> " * 30 + "end", "".join(f"{'  ' * n}- x\n" for n in range(30)) + "end"])
async def test_text_that_is_nested_too_deep_stays_text(text):
    assert "end" in drawn(text)[-1]


def test_arguments_show_the_characters_that_would_hide_or_reorder_them():
    arguments = {"path": "é\u202etxt.sh\x9b\x7f\U000e0041"}
    assert as_json(arguments) == r'{"path": "é\u202etxt.sh\u009b\u007f\udb40\udc41"}'
