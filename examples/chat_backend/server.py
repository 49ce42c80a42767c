"""A chat backend in front of a gateway. docs/guide.md walks through it."""

import asyncio
import json
import logging
import os
import secrets
import sqlite3
from pathlib import Path
from urllib.parse import quote

import aiohttp
from aiohttp import web

GATEWAY_URL = os.environ.get("GATEWAY_URL", "http://127.0.0.1:8000")
GATEWAY = web.AppKey("gateway", aiohttp.ClientSession)

db = sqlite3.connect("chats.db", isolation_level=None)
db.row_factory = sqlite3.Row
db.executescript("""
    CREATE TABLE IF NOT EXISTS turns (id TEXT PRIMARY KEY, user, question, events_url, text, messages);
    CREATE TABLE IF NOT EXISTS feed (id INTEGER PRIMARY KEY, cursor);
""")


def user_of(request):
    """Your login goes here. This one takes each browser for a user."""
    if "user" not in request.cookies:
        raise web.HTTPUnauthorized
    return request.cookies["user"]


async def index(request):
    response = web.FileResponse(Path(__file__).with_name("index.html"))
    if "user" not in request.cookies:
        response.set_cookie("user", secrets.token_hex(16), httponly=True, samesite="Strict")
    return response


def turns_of(user):
    return db.execute("SELECT * FROM turns WHERE user = ? ORDER BY rowid", [user]).fetchall()


def chat_of(user):
    """The user's chat so far, as the model needs it. Turns that failed are left out."""
    chat = []
    for turn in turns_of(user):
        if messages := json.loads(turn["messages"] or "[]"):
            chat += [{"role": "user", "content": turn["question"]}, *messages]
    return chat


async def ask(request):
    user, given = user_of(request), await request.json()
    question = given["question"]
    await save_open_turns(request.app[GATEWAY], user)
    body = {
        "messages": [*chat_of(user), {"role": "user", "content": question}],
        "user": user,
        "metadata": {"question": question},
        "temperature": 0.3,
    }
    if "refund" in question.lower():
        body |= {"plugins": ["refund"], "tool_choice": "required", "plugin_max_depth": 1}
    async with request.app[GATEWAY].post("/v1/replies", json=body) as answer:
        reply = await answer.json()
    if not answer.ok:
        return web.json_response(reply, status=answer.status)
    turn = {"id": reply["id"], "question": question, "events_url": GATEWAY_URL + reply["events_url"]}
    db.execute(
        "INSERT OR IGNORE INTO turns (id, user, question, events_url) VALUES (?, ?, ?, ?)",
        [turn["id"], user, question, turn["events_url"]],
    )
    return web.json_response(turn)


async def history(request):
    fields = ("id", "question", "events_url", "text")
    return web.json_response([{name: turn[name] for name in fields} for turn in turns_of(user_of(request))])


async def forward(request, action, body=None):
    """Act on one of the user's own replies. The gateway knows our key, but not who may use which reply."""
    reply_id = request.match_info["id"]
    if reply_id not in (turn["id"] for turn in turns_of(user_of(request))):
        raise web.HTTPNotFound
    async with request.app[GATEWAY].post(f"/v1/replies/{reply_id}/{action}", json=body) as answer:
        return web.json_response(await answer.json(), status=answer.status)


async def stop(request):
    return await forward(request, "cancel")


async def decide(request):
    given = await request.json()
    return await forward(request, f"calls/{quote(given['call_id'], safe='')}", {"approve": given["approve"]})


def save(reply, user, question):
    db.execute(
        """INSERT INTO turns (id, user, question, text, messages) VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (id) DO UPDATE SET text = excluded.text, messages = excluded.messages""",
        [reply["id"], user, question, reply["text"], json.dumps(reply.get("messages", []))],
    )


async def save_open_turns(gateway, user):
    """End the user's last reply if it still runs, and save it now, since the next turn builds on it."""
    for turn in turns_of(user):
        if turn["text"] is None:
            async with gateway.post(f"/v1/replies/{turn['id']}/cancel") as answer:
                if answer.ok:
                    save(await answer.json(), user, turn["question"])


async def keep_saving(gateway):
    while True:
        [cursor] = db.execute("SELECT cursor FROM feed").fetchone() or [""]
        try:
            async with gateway.get("/v1/finished", params={"after": cursor, "wait": 30}) as answer:
                answer.raise_for_status()
                page = await answer.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            logging.warning("The feed of finished replies cannot be read: %s", error)
            await asyncio.sleep(1)
            continue
        for reply in page["data"]:
            save(reply, reply["user"], reply["metadata"].get("question"))
        db.execute("REPLACE INTO feed VALUES (1, ?)", [page["cursor"]])


async def connect(app):
    headers = {"Authorization": f"Bearer {os.environ['GATEWAY_KEY']}"}
    async with aiohttp.ClientSession(GATEWAY_URL, headers=headers) as app[GATEWAY]:
        saving = asyncio.create_task(keep_saving(app[GATEWAY]))
        yield
        saving.cancel()


if __name__ == "__main__":
    app = web.Application()
    app.cleanup_ctx.append(connect)
    app.add_routes([web.get("/", index), web.get("/turns", history), web.post("/turns", ask)])
    app.add_routes([web.post("/turns/{id}/stop", stop), web.post("/turns/{id}/decision", decide)])
    web.run_app(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8080")))
