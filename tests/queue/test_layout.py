import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot

from worker.errors import ReplyNotFound
from worker.queue.layout import Queue


@given(model=st.text(), tenant=st.text(), key=st.none() | st.text())
def test_reply_id_leads_to_its_queue_and_all_keys_share_a_slot(model, tenant, key):
    queue = Queue.of_model(model)
    reply_id = queue.new_reply_id(tenant, key)
    assert Queue.of_reply(reply_id) == queue
    assert {key_slot(name.encode()) for name in (*queue.keys, *queue.reply_keys(reply_id))} == {queue.slot}


def test_tenant_and_idempotency_key_cannot_run_together():
    queue = Queue.of_model("m")
    assert queue.new_reply_id("ab", "c") != queue.new_reply_id("a", "bc")


@pytest.mark.parametrize("text", ["", "*", "0" * 12, "0" * 12 + "-" + "0" * 32 + "\n", "{a}" * 15])
def test_text_that_is_no_reply_id_is_not_found(text):
    with pytest.raises(ReplyNotFound):
        Queue.of_reply(text)


def test_stored_names_never_change():
    assert Queue.of_model("model").keys[0] == "cw1:{a4226181b332}:jobs"
