"""Scheduling, with integers in place of a model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.engine import sequence
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import RunnerLimits

PAGE = 4


class Machine:
    """Keeps in each slot the text up to it, so that reading another's slot, or a stale one, shows."""

    def __init__(self, *, pages=100, sequences=8, prefill_tokens=8):
        self.scheduler = Scheduler(
            RunnerLimits(sequences=sequences, pages=pages, page_size=PAGE, prefill_tokens=prefill_tokens)
        )
        self.slots = {}

    def add(self, tokens, new_tokens=4):
        added = sequence(tokens, new_tokens=new_tokens)
        self.scheduler.add(added)
        return added

    def step(self):
        chunks = self.scheduler.schedule()
        for owner, start, end in chunks:
            for position in range(end):
                slot = owner.pages[position // PAGE], position % PAGE
                if position >= start:
                    self.slots[slot] = owner.tokens[: position + 1]
                assert self.slots[slot] == owner.tokens[: position + 1]
        for chunk in chunks:
            self.scheduler.complete(chunk)
            if chunk.yields_token:
                chunk.sequence.tokens.append(sum(chunk.sequence.tokens) % 2)
                if chunk.sequence.finish_reason:
                    self.scheduler.remove(chunk.sequence)
        self.scheduler.audit()
        return [tuple(chunk) for chunk in chunks]

    def finish(self):
        while not self.scheduler.idle:
            assert self.step(), "there is work, so a step must do some"


def test_long_prompt_is_cut_up_while_a_running_chat_gets_a_token_each_step():
    machine = Machine()
    chat = machine.add([1, 2], new_tokens=10)
    machine.step()
    long = machine.add(range(20))
    assert [machine.step() for _ in range(3)] == [
        [(chat, 2, 3), (long, 0, 8)],
        [(chat, 3, 4), (long, 8, 16)],
        [(chat, 4, 5), (long, 16, 20)],
    ]


def test_short_prompt_goes_before_the_rest_of_a_long_one():
    machine = Machine()
    long = machine.add(range(100))
    machine.step()
    short = machine.add([7, 7, 7], new_tokens=1)
    assert machine.step() == [(long, 8, 13), (short, 0, 3)]
    assert machine.step() == [(long, 13, 21)]


def test_endless_short_prompts_leave_the_oldest_half_of_every_step():
    machine = Machine(sequences=100)
    long = machine.add(range(99))
    for number in range(10):
        machine.add([100 + number] * 6, new_tokens=1)
        assert machine.step()[0] == (long, 4 * number, 4 * number + 4)


def test_prompts_of_one_length_go_one_after_the_other():
    machine = Machine()
    first, second = (machine.add([number] * 12, new_tokens=1) for number in range(2))
    steps = [machine.step() for _ in range(3)]
    assert steps == [[(first, 0, 8)], [(first, 8, 12), (second, 0, 4)], [(second, 4, 12)]]


def test_short_chat_waits_only_for_the_prefix_that_it_shares_with_a_long_one():
    machine = Machine()
    machine.add([1] * 100)
    machine.add([2] * 4 + [3] * 200)
    short = machine.add([2] * 4 + [4, 4])
    machine.step()
    assert (short, 4, 6) in machine.step()


def test_sequence_beyond_the_limit_waits_until_one_is_removed():
    machine = Machine(sequences=2)
    first, second, third = (machine.add([number]) for number in range(3))
    assert machine.step() == [(first, 0, 1), (second, 0, 1)]
    machine.scheduler.remove(first)
    machine.scheduler.remove(first)
    assert machine.step() == [(second, 1, 2), (third, 0, 1)]


def test_newest_sequence_gives_way_when_pages_run_out():
    machine = Machine(pages=4)
    old, new = machine.add([1, 2], new_tokens=12), machine.add([3, 4], new_tokens=12)
    while not machine.scheduler.preemptions:
        machine.step()
    assert (machine.scheduler.running, list(machine.scheduler.waiting)) == ([old], [new])
    machine.finish()
    assert len(old.tokens) == len(new.tokens) == 14


def test_next_turn_starts_after_the_full_pages_of_the_last():
    machine = Machine(prefill_tokens=100)
    first = machine.add(range(9), new_tokens=5)
    machine.finish()
    second = machine.add([*first.tokens, 7, 7])
    assert machine.step() == [(second, 12, 16)]
    assert (machine.scheduler.reused_tokens, machine.scheduler.prompt_tokens) == (12, 25)


def test_repeated_prompt_still_computes_its_last_token():
    machine = Machine()
    machine.add(range(8))
    machine.finish()
    again = machine.add(range(8))
    assert machine.step() == [(again, 4, 8)]


def test_chats_that_arrive_together_share_their_system_prompt():
    machine = Machine(pages=12)
    chats = [machine.add([*range(16), 100 + number], new_tokens=2) for number in range(4)]
    steps = [machine.step() for _ in range(3)]
    assert steps == [[(chats[0], 0, 8)], [(chats[0], 8, 16)], [(chat, 16, 17) for chat in chats]]
    assert machine.scheduler.pool.free == 12 - 4 - 4


def test_same_tokens_after_a_different_start_are_not_shared():
    machine = Machine(prefill_tokens=100)
    for tokens in ([1] * 4 + [2] * 5, [3] * 4 + [4] * 5):
        machine.add(tokens)
    machine.finish()
    mixed = machine.add([1] * 4 + [4] * 5)
    assert machine.step() == [(mixed, 4, 9)]


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    machine = Machine(pages=6, prefill_tokens=100)

    def reused(token, length):
        machine.add([token] * length, new_tokens=1)
        return machine.step()[0][1]

    assert [reused(1, 9), reused(2, 9), reused(1, 9)] == [0, 0, 8]
    reused(3, 9)
    assert [reused(1, 9), reused(2, 9)] == [8, 4]


def test_sequence_that_could_outgrow_the_cache_is_refused():
    with pytest.raises(ValueError, match="outgrow"):
        Machine(pages=2).add([1], new_tokens=8)


def test_audit_notices_a_lost_page():
    machine = Machine()
    running = machine.add([1, 2])
    machine.step()
    running.pages.pop()
    with pytest.raises(AssertionError):
        machine.scheduler.audit()


# Two kinds of token, mostly one, so that prompts often begin alike.
prompts = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=14)
actions = st.tuples(prompts, st.integers(1, 10)) | st.integers(0, 20) | st.none()


@given(st.integers(6, 12), st.integers(1, 5), st.integers(1, 12), st.lists(actions, min_size=8, max_size=60))
def test_any_arrivals_and_cancellations_end_with_every_page_back(pages, sequences, prefill_tokens, actions):
    machine = Machine(pages=pages, sequences=sequences, prefill_tokens=prefill_tokens)
    wanted = []
    for action in actions:
        if isinstance(action, tuple):
            wanted.append(machine.add(*action))
        elif action is not None and action < len(wanted):
            machine.scheduler.remove(wanted.pop(action))
        else:
            chunks = machine.step()
            assert len(chunks) <= sequences
            assert sum(end - start for _, start, end in chunks if end - start > 1) <= prefill_tokens
            if any(each.pending > 1 for each in machine.scheduler.running):
                assert sum(end - start for _, start, end in chunks) >= prefill_tokens, "the budget is used up"
    machine.finish()
    assert all(len(each.tokens) == each.max_length for each in wanted)
    assert machine.scheduler.pool.free == pages
