from hypothesis import given, settings
from hypothesis import strategies as st

from worker.coordinators.oasst.ledger import Ledger

STEPS = ["arrive", "start", "finish", "ping", "wind down", "resume"]


@settings(max_examples=500)
@given(st.integers(1, 3), st.lists(st.sampled_from(STEPS), max_size=40))
def test_it_closes_only_when_nothing_is_lost_and_always_gets_there(slots, steps):
    ledger, arrived, begun = Ledger(slots), [], []
    # Once work stops arriving, two rounds of serving and a ping must be enough.
    serve = ["start"] * 40 + ["finish"] * 40 + ["ping"]
    for step in [*steps, "wind down", *serve, *serve]:
        if step == "arrive":
            arrived.append(str(len(arrived)))
            ledger.arrive(arrived[-1], None)
        elif step == "start" and ledger.can_start:
            begun.append(ledger.start()[0])
        elif step == "finish" and ledger.started:
            ledger.finish(min(ledger.started))
        elif step in ("wind down", "resume"):
            ledger.winding_down = step == "wind down"
        elif step == "ping" and ledger.caught_up():
            break
    else:
        raise AssertionError("it never closed")
    assert ledger.winding_down
    assert not ledger.started
    assert not 0 < len(ledger.held) < slots
    assert begun + list(ledger.held) == arrived


def test_work_that_arrives_after_the_ping_is_held_again():
    ledger = Ledger(2)
    ledger.winding_down = True
    ledger.arrive("a", "due")
    assert not ledger.can_start
    assert not ledger.caught_up()
    ledger.arrive("b", "held")
    assert ledger.start() == ("a", "due")
    assert not ledger.can_start
