"""Calls that wait for their user, in one process."""

import pytest

from harness.waiting import soon, until
from tests.support.approvals import TOOLS, Bank, chat, model
from tests.support.replies import answer, request, start
from worker import Question, Refusal
from worker.coordinators.memory import MemoryJob
from worker.errors import CallNotFound, DecisionConflict, InvalidRequest, ReplyEnded
from worker.plugins.base import Hooks
from worker.protocol import decode_event, encode_event
from worker.protocol.decisions import Decision
from worker.protocol.state import UNKNOWN_OUTCOME, ReplyState
from worker.reply.tools.round import MAX_CALLS_AT_ONCE, MAX_QUESTIONS_PER_CALL


@pytest.fixture
def bank():
    return Bank()


def new_job(*calls, pause_for=("approval_request", "input_request"), **options):
    return MemoryJob(request(chat(*calls), plugins=TOOLS, **options), pause_for=pause_for)


async def run(job, bank, **parts):
    """The job after the next worker has had it. Its log goes through the stored format."""
    job.events = [decode_event(it.type, encode_event(it), it.request_id) for it in job.events]
    return await answer(job.resumed(), model(), toolbox=bank, **parts)


def kinds(job):
    return [event.type for event in job.events if event.type not in ("attempt", "token")]


async def test_a_call_runs_only_once_it_is_approved(bank):
    job = await run(new_job("refund 5"), bank)
    [asked] = job.pending
    assert (asked.call.name, asked.call.arguments, bank.runs) == ("refund", {"amount": 5}, [])

    job = await run(job, bank)  # A worker that finds nothing decided logs nothing.
    assert (kinds(job), bank.runs) == (["approval_request", "paused"], [])

    job.approve(asked.call.id)
    job = await run(job, bank)
    assert kinds(job)[2:] == ["decision", "tool_call", "tool_result", "generated_text"]
    assert (job.events[-1].text, bank.runs) == ("refund 5 done", [("refund", 5)])


async def test_the_model_reads_why_a_call_was_denied(bank):
    job = await run(new_job("refund 5"), bank)
    job.deny(job.pending[0].call_id, "Too much")
    job = await run(job, bank)
    assert (
        job.events[-1].text == "Error: The user denied this call, so it was not made. Their reason: Too much"
    )
    assert bank.runs == []


async def test_hooks_see_a_call_before_the_user_does_and_again_only_if_the_user_changes_it(bank):
    class Doubling:
        name = "doubling"

        async def before_call(self, call, context):
            if call.arguments["amount"] == 13:
                raise Refusal("Never 13.")
            return {"amount": 2 * call.arguments["amount"]}

    hooks = Hooks(before_call=[Doubling()])
    job = await run(new_job("refund 1", "refund 2", "refund 3", "refund 13"), bank, hooks=hooks)
    assert [asked.call.arguments["amount"] for asked in job.pending] == [2, 4, 6]
    for asked, arguments in zip(job.pending, [None, {"amount": 10}, {"amount": 13}], strict=True):
        job.approve(asked.call_id, arguments)
    job = await run(job, bank, hooks=hooks)
    assert bank.runs == [("refund", 2), ("refund", 20)]
    assert job.events[-1].text.count("Never 13.") == 2
    assert [call.arguments["amount"] for call in job.events[-1].steps[0].tool_calls] == [2, 20, 13, 13]


async def test_parallel_calls_are_decided_one_by_one(bank):
    job = await run(new_job("refund 1", "balance 2", "refund 3"), bank)
    first, second = job.pending
    assert bank.runs == [("balance", 2)]
    job.approve(second.call_id)
    job = await run(job, bank)
    assert (job.is_paused, job.pending, bank.runs[1:]) == (True, [first], [("refund", 3)])
    job.deny(first.call_id)
    job = await run(job, bank)
    # The model reads the results in the order in which it wrote the calls.
    assert job.events[-1].text.endswith("was not made. | balance 2 done | refund 3 done")


async def test_a_reply_that_is_cancelled_half_decided_lists_its_calls_as_they_were_written(bank):
    job = await run(new_job("refund 1", "refund 2", "balance 3"), bank)
    job.approve(job.pending[1].call_id)
    job = await run(job, bank)
    asking, *results = ReplyState("", job.events).success("cancelled").steps
    assert [call.arguments["amount"] for call in asking.tool_calls] == [2, 3]
    assert [result.content for result in results] == ["refund 2 done", "balance 3 done"]


async def test_more_calls_can_wait_than_can_run_at_once(bank):
    job = await run(new_job(*["refund 1"] * (MAX_CALLS_AT_ONCE + 1)), bank)
    for asked in job.pending:
        job.approve(asked.call_id)
    await run(job, bank)
    assert len(bank.runs) == MAX_CALLS_AT_ONCE + 1


async def test_the_user_is_asked_while_other_calls_still_run(bank):
    bank.balance_is_known.clear()
    job = new_job("refund 1", "balance 2", "transfer 3")
    _, running = await start(job, model(), toolbox=bank)
    await until(lambda: len(job.pending) == 2)
    assert not job.is_paused
    bank.balance_is_known.set()
    await soon(running)
    assert job.is_paused


async def test_a_tool_is_called_again_with_each_answer(bank):
    job = await run(new_job("transfer 7"), bank)
    for question, value in [("To whom?", "Ada"), ("Sure?", True)]:
        [asked] = job.pending
        assert asked.question == question
        with pytest.raises(InvalidRequest, match="answer: 1 is not of type"):
            job.answer(asked.call_id, 1)
        with pytest.raises(InvalidRequest, match="waits for an answer"):
            job.approve(asked.call_id)
        job.answer(asked.call_id, value)
        job = await run(job, bank)
    assert (job.events[-1].text, bank.runs) == ("transfer 7 done", [("transfer", 7, "Ada", True)])
    assert kinds(job).count("tool_call") == 1


async def test_a_declined_question_ends_its_call(bank):
    job = await run(new_job("transfer 7"), bank)
    job.deny(job.pending[0].call_id, "Later")
    job = await run(job, bank)
    assert job.events[-1].text.endswith("question, so it stopped. Their reason: Later")


async def test_a_tool_that_never_stops_asking_is_stopped(bank):
    async def ask(arguments, context):
        return Question("More?")

    ask.spec, job = bank.tools["transfer"].spec, new_job("transfer 1")
    bank.tools["transfer"] = ask
    while (job := await run(job, bank)).is_paused:
        job.answer(job.pending[0].call_id, "yes")
    assert kinds(job).count("input_request") == MAX_QUESTIONS_PER_CALL
    assert "was stopped" in job.events[-1].text


async def test_a_job_that_cannot_ask_never_runs_such_a_call(bank):
    job = await run(new_job("refund 1", "transfer 2", pause_for=()), bank)
    assert job.events[-1].text.count("this chat cannot ask") == 2
    assert (bank.runs, {"approval_request", "input_request"} & set(kinds(job))) == ([], set())


async def test_a_request_can_ask_for_more_approvals_but_only_of_tools_that_it_has(bank):
    job = await run(new_job("balance 1", require_approval=["balance"]), bank)
    assert ([asked.call.name for asked in job.pending], bank.runs) == (["balance"], [])
    failed = (await run(new_job("balance 1", require_approval=["balanse"]), bank)).events[-1]
    assert (failed.code, failed.field, bank.runs) == ("invalid_request", "require_approval", [])


async def test_a_decision_stands_against_a_worker_whose_tool_does_not_ask(bank):
    job = await run(new_job("refund 5"), bank)
    bank.tools["refund"].spec = bank.tools["refund"].spec.model_copy(update={"approval": False})
    assert (await run(job, bank)).is_paused
    assert bank.runs == []


async def test_the_first_decision_wins_and_a_bad_one_changes_nothing(bank):
    job = await run(new_job("refund 1", "refund 2"), bank)
    first, second = (asked.call_id for asked in job.pending)
    with pytest.raises(CallNotFound):
        job.approve("call_other")
    for arguments in ({}, {"amount": 101}, {"amount": "1"}, {"amount": 1, "x": float("nan")}, [1]):
        with pytest.raises(InvalidRequest):
            job.approve(first, arguments)
    with pytest.raises(InvalidRequest, match="asked no question"):
        job.answer(first, "yes")
    assert job.decisions == {}

    job.approve(first)
    job.approve(first, {"amount": 1})
    for conflicting in (lambda: job.deny(first), lambda: job.approve(first, {"amount": True})):
        with pytest.raises(DecisionConflict, match="approved already"):
            conflicting()
    job.cancel()
    job = await run(job, bank)
    assert job.events[-1].finish_reason == "cancelled"
    job.approve(first)
    with pytest.raises(ReplyEnded):
        job.approve(second)


async def test_what_cannot_be_stored_is_refused_and_a_plain_decision_is_still_taken(bank):
    job = await run(new_job("refund 1", "refund 2", "transfer 3"), bank)
    first, second, question = (asked.call_id for asked in job.pending)
    deep = []
    for _ in range(220):
        deep = [deep]
    for value in ("\ud83d", float("inf"), deep, object()):
        with pytest.raises(InvalidRequest):
            Decision.read("answered", answer=value)
    with pytest.raises(InvalidRequest):
        job.deny(first, "\ud83d")
    job.approve(first, {"amount": 1, "note": "x" * 600_000})
    with pytest.raises(InvalidRequest, match="bytes in all"):
        job.answer(question, "x" * 600_000)
    job.approve(second)
    assert len(job.pending) == 1


async def to_its_end(job, bank):
    while (job := await run(job, bank)).is_paused:
        for asked in job.pending:
            if asked.type == "input_request":
                job.answer(asked.call_id, "Ada" if asked.question == "To whom?" else True)
            elif asked.call.arguments["amount"] == 1:
                job.approve(asked.call_id)
            else:
                job.deny(asked.call_id)
    return job


async def test_a_takeover_after_any_event_runs_no_call_twice_and_no_denied_one():
    whole = await to_its_end(new_job("refund 1", "refund 2", "transfer 3"), Bank())
    refund, _, transfer = (call.id for call in whole.events[-1].steps[0].tool_calls)
    for cut in range(len(whole.events)):
        history, bank = whole.events[:cut], Bank()
        asked = sum(event.type.endswith("_request") for event in history)
        decisions = {number: it for number, it in whole.decisions.items() if number <= asked}
        job = await to_its_end(MemoryJob(whole.request, history, decisions=decisions), bank)

        has_refunded = any(it.type == "tool_call" and it.call.id == refund for it in history)
        assert [run for run in bank.runs if run[0] == "refund"] == [("refund", 1)] * (not has_refunded)
        last = next((it.type for it in reversed(history) if call_id_of(it) == transfer), "")
        may_have_run = last in ("tool_call", "decision", "tool_result")
        assert (("transfer", 3, "Ada", True) in bank.runs) != may_have_run, cut
        results = {step.tool_call_id: step.content for step in job.events[-1].steps}
        assert (results[transfer] == UNKNOWN_OUTCOME) == (last in ("tool_call", "decision"))


def call_id_of(event):
    return event.call.id if event.type == "tool_call" else getattr(event, "call_id", None)
