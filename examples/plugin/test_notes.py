import asyncio

from worker.testing.scripted import call, run_reply


def reply(folder, *turns, user="ada"):
    return asyncio.run(run_reply("notes", *turns, options={"path": folder / "notes.db"}, user=user))


def test_a_note_is_kept_for_its_user_alone(tmp_path):
    reply(tmp_path, call("remember", text="Tea, no sugar."), "Noted.")
    assert reply(tmp_path, call("recall"), "Tea.").results == ['["Tea, no sugar."]']
    assert reply(tmp_path, call("recall"), "None.", user="bo").results == ["Error: There are no notes yet."]


def test_a_card_number_is_refused(tmp_path):
    results = reply(tmp_path, call("remember", text="4111 1111 1111 1111"), call("recall"), "Sorry.").results
    assert results == ["Error: Card numbers are never saved.", "Error: There are no notes yet."]
