"""What the terminal prints of a reply that is reset, and of a table."""

import io
from dataclasses import replace

from rich.console import Console

from tests.support.cuts import HARDEST, cut_logs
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
