"""The guide's example, in a browser, against `up` with a scripted model."""

import asyncio
import json
import re
import sqlite3
import sys
import tomllib
from contextlib import asynccontextmanager, closing

import aiohttp

from harness.fleet import on_tgi
from harness.processes import ROOT, clean_environment, command
from harness.redis_servers import free_port
from harness.tgi_server import TgiServer
from harness.waiting import until
from tests.gateway.page.browsing import expect, in_one_loop

pytestmark = in_one_loop
EXAMPLE = ROOT / "examples/chat_backend"


async def test_the_code_in_the_guide_is_the_examples():
    def unindented(text):
        return re.sub(r"(?m)^ +", "", text)

    sources = unindented("".join(path.read_text() for path in EXAMPLE.glob("*.*")))
    blocks = re.findall(r"```(?:python|js|toml)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    assert len(blocks) > 10
    assert [block for block in blocks if unindented(block) not in sources] == []


def model(inputs, parameters):
    if parameters.get("grammar"):
        return [json.dumps({"name": "refund", "arguments": {"order": 7}})]
    if inputs.rfind("is refunded") > inputs.rfind("story"):
        return ["It is", " refunded."]
    return ["Once", " <b>upon</b>", " a", " time."]


@asynccontextmanager
async def shop(tgi, folder):
    """The URL of the example's server."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    [key] = tomllib.loads((EXAMPLE / "keys.toml").read_text())["keys"]
    settings = {"keys_file": EXAMPLE / "keys.toml", "tools": EXAMPLE / "shop.py", "cors_origin": url}
    async with command("up", port=0, **settings, **on_tgi(tgi)) as up, aiohttp.ClientSession() as http:
        await up.listening()
        environment = clean_environment({"GATEWAY_URL": up.url, "GATEWAY_KEY": key["key"], "PORT": str(port)})
        server = await asyncio.create_subprocess_exec(
            sys.executable, EXAMPLE / "server.py", cwd=folder, env=environment
        )

        async def answers():
            assert server.returncode is None
            try:
                return (await http.get(url)).ok
            except aiohttp.ClientError:
                return False

        try:
            await until(answers)
            yield url
        finally:
            server.kill()
            await server.wait()


async def test_the_example_streams_reloads_stops_saves_approves_and_keeps_a_budget(browser, tmp_path):
    def saved():
        with closing(sqlite3.connect(tmp_path / "chats.db")) as db:
            return [text for [text] in db.execute("SELECT text FROM turns ORDER BY rowid") if text]

    async def ask(question):
        await page.get_by_label("Question").fill(question)
        await page.get_by_role("button", name="Send").click()

    whole = "Once <b>upon</b> a time."
    async with (
        TgiServer(generate=model, hold_after=2) as tgi,
        shop(tgi, tmp_path) as url,
        await browser.new_context() as ann,
        await browser.new_context() as stranger,
    ):
        page = await ann.new_page()
        answers = page.locator(".answer")
        await page.goto(url)
        await ask("A story")
        await expect(answers).to_have_text(["Once <b>upon</b>"])
        await page.reload()
        await expect(answers).to_have_text(["Once <b>upon</b>"])

        [turn] = await (await ann.request.get(f"{url}/turns")).json()
        await stranger.request.get(url)
        assert (await stranger.request.post(f"{url}/turns/{turn['id']}/stop")).status == 404
        await page.get_by_role("button", name="Stop").click()
        await until(lambda: saved() == ["Once <b>upon</b>"])

        await ask("Another story")
        await expect(answers).to_have_text(["Once <b>upon</b>"] * 2)
        await page.goto("about:blank")
        tgi.release()
        await until(lambda: saved()[1:] == [whole])

        await page.goto(url)
        await ask("Refund order 7")
        await expect(page.get_by_text('Run refund {"order":7}?')).to_be_visible()
        await page.reload()
        assert "is refunded" not in tgi.requests[-1].inputs
        await page.get_by_role("button", name="Approve").click()
        await expect(answers.last).to_have_text("It is refunded.")

        await ask("A last story")
        await expect(answers.last).to_have_text(whole)
        assert all(
            part in tgi.requests[-1].inputs for part in ("Another story", whole, "Order 7 of customer")
        )

        async def is_refused():
            return (await ann.request.post(f"{url}/turns", data={"question": "More"})).status == 429

        await until(is_refused)
        assert (await stranger.request.post(f"{url}/turns", data={"question": "Hi"})).ok
