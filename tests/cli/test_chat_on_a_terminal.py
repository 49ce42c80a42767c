"""`chat-worker chat`, driven through a pty as a user would."""

import signal

from harness.pictures import picture
from harness.tgi_server import TgiServer, says
from harness.waiting import soon, until
from tests.cli.screen import CTRL_C, CTRL_D, ENTER, LEFT, ROWS, UP, chat_on_a_terminal, pasted
from tests.gateway.rig import MODEL, Rig
from tests.support.shop import SHOP, shop_worker
from worker.coordinators.base import Interruption
from worker.protocol import ReasoningResponse

APPROVE = "Run it? y, n, or a reason not to:"


async def answer(rig, terminal, text, worker=None):
    """Answer the next job, and return the chat that it had."""
    script = await rig.claim(worker)
    await script.say(text)
    await script.end()
    await terminal.shows(f"{text}\n\n>")
    return script.request.input


async def test_lines_are_edited_recalled_and_pasted_and_commands_stay_out_of_the_chat(redis, tmp_path):
    (tmp_path / "my photo.png").write_bytes(picture())
    (tmp_path / "notes.png").write_text("No image.")
    async with (
        Rig(redis) as rig,
        chat_on_a_terminal(cwd=tmp_path, coordinator=redis.url, system="Hm.") as terminal,
    ):
        await terminal.enter(f"Helo{LEFT}l")
        assert [message.content for message in await answer(rig, terminal, "One")] == ["Hm.", "Hello"]
        await terminal.enter(f"{UP}!")
        assert (await answer(rig, terminal, "Two"))[-1].content == "Hello!"
        await terminal.enter(pasted("a\r\nb\rc"))
        assert (await answer(rig, terminal, "Three"))[-1].content == "a\nb\nc"
        terminal.type("d\re\rf", ENTER)  # A terminal that does not mark its pastes.
        assert (await answer(rig, terminal, "Four"))[-1].content == "d\ne\nf"
        terminal.type("A draft", CTRL_C)
        await terminal.shows("> A draft\n>")

        seeing = await rig.new_worker("vision", media=["image"])
        for command, said in {
            "/help": "/image FILE",
            "/nwe": "There is no command /nwe. Did you mean /new?",
            "/new": "This is a new chat.",
            "/model": f"Chatting with {MODEL}. Also served: vision.",
            "/model other": "No worker serves other.",
            "/model vision": "Chatting with vision.",
            "/image absent.png": "There is no file absent.png.",
            "/image notes.png": "notes.png: it is not an image",
            "/image my\\ photo.png": "The image goes with your next message.",
        }.items():
            await terminal.enter(command)
            await terminal.shows(said)
        await terminal.enter("/etc/hosts is what?")
        _, question = await answer(rig, terminal, "Five", seeing)
        assert (question.content, question.media[0].read()) == ("/etc/hosts is what?", picture())
        await terminal.leave()


async def test_an_answer_is_markdown_as_it_streams_apart_from_its_reasoning(redis, tmp_path):
    code = [f"line_{number} = {number}" for number in range(2 * ROWS)]
    async with Rig(redis) as rig, chat_on_a_terminal(cwd=tmp_path, coordinator=redis.url) as terminal:
        await rig.client.submit("Earlier", model=MODEL)
        await terminal.enter("Hi")
        await terminal.shows("Waiting for a worker, with 1 ahead")
        await rig.claim()
        script = await rig.claim()
        await script.send(ReasoningResponse, text="\nSix sevens.")
        await script.say("It is **42**, or 6*7 and 7*6,\nin a List<int>.\x1b[2J")
        await terminal.shows("> Hi\nSix sevens.\n\nIt is 42, or 6*7 and 7*6,\nin a List<int>.[2J")
        assert (terminal.is_bold("42"), terminal.is_bold("It is")) == (True, False)
        assert b"\x1b[2;3mSix sevens." in terminal.raw  # Dim and italic, of which the emulator has one.

        terminal.type("Ahead")
        await script.say("\n\n1. One\n\n2", ". Two\n\n```python\n", *(f"{line}\n" for line in code))
        await terminal.shows(code[-1])
        await script.say("```\n\nThe")
        await script.end("length")
        await terminal.prompts("> Ahead")
        cut = "[Cut off at the token limit, which --max-tokens sets.]"
        shown = terminal.lines[terminal.lines.index("in a List<int>.[2J") + 1 :]
        assert shown == ["", " 1 One", " 2 Two", "", *code, "", "The", cut, "", "> Ahead"]

        terminal.type(ENTER)
        script = await rig.claim()
        await script.say("Going")
        await terminal.shows("Going")
        terminal.type(CTRL_C)
        assert await soon(script.job.interrupted()) is Interruption.CANCELLED
        await terminal.shows("Going\n[Stopped.]")
        await terminal.leave()


async def test_calls_are_approved_and_questions_answered(redis, tmp_path):
    async with (
        shop_worker(redis) as shop,
        chat_on_a_terminal(cwd=tmp_path, coordinator=redis.url, tools=f"{SHOP}.py") as terminal,
    ):
        await terminal.enter(pasted('refund {"order": 7}\nrefund {"order": 8}'))
        await terminal.shows('[approval] refund {"order": 7}')
        await terminal.enter("y", APPROVE)
        await terminal.shows('[approval] refund {"order": 8}')
        await terminal.enter("Too late", APPROVE)
        await terminal.shows("Done: Refunded 7.")
        await terminal.prompts()
        assert ("Too late" in " ".join(terminal.lines).partition("Done:")[2], shop.refunded) == (True, [7])

        await terminal.enter("book")
        for guests in ("9", "4"):
            await terminal.enter(guests, "guests (integer):")
            await terminal.enter("cellar", "room (garden, cellar):")
            await terminal.enter("n", "smoking (y or n):")
            await terminal.enter("", "note (string):")
        await terminal.enter("007", "Answer (string):")
        await terminal.shows('Done: [{"guests": 4, "room": "cellar", "smoking": false}, "007"]')

        # What is typed before the request shows is no decision.
        await terminal.enter(pasted('search\nrefund {"order": 9}'))
        await terminal.shows("[progress] Reading page 1")
        terminal.type("y")
        shop.may_finish.set()
        await terminal.shows('[sources] [{"title": "Returns policy"')
        await terminal.prompts(APPROVE)
        terminal.type(CTRL_D)
        await terminal.prompts("> y")

        terminal.type(CTRL_C)
        await terminal.enter('refund {"order": 10}')
        await terminal.prompts(APPROVE)
        terminal.type(CTRL_C)
        await terminal.shows("[Stopped.]")
        await terminal.leave()
        assert shop.refunded == [7]


async def test_with_its_own_worker_it_keeps_the_chat_and_a_signal_stops_only_the_answer(tmp_path):
    async with (
        TgiServer(generate=says("Alpha", " beta"), hold_after=1) as tgi,
        chat_on_a_terminal(
            "--stay", "First", cwd=tmp_path, backend_url=tgi.url, tokenizer="none"
        ) as terminal,
    ):
        await terminal.shows("Alpha")
        terminal.process.send_signal(signal.SIGINT)
        await until(lambda: tgi.disconnects == 1)
        tgi.release()
        await terminal.enter("Second")
        await terminal.shows("Alpha beta")
        await terminal.leave()
    assert "First<|endoftext|><|assistant|>Alpha<|endoftext|><|prompter|>Second" in tgi.requests[1].inputs
