"""Usage that can be billed, however a reply ends."""

from harness.waiting import soon, until
from tests.support.replies import HANG, MemoryJob, Script, answer, request, start, taken_over
from worker.coordinators.base import Interruption
from worker.errors import ContextOverflow, Refusal
from worker.interface import StreamDetails, Token

WORDS = "Ten words or so, said again. " * 100
THOUGHT = Token(text="Hm", reasoning=True)


async def test_a_servers_counts_are_kept():
    counts = {"prompt_tokens": 800, "cached_tokens": 768, "reasoning_tokens": 48}
    ending = StreamDetails(generated_tokens=50, finish_reason="eos_token", **counts)
    usage = (await answer(request(), Script([THOUGHT, "a", ending]))).final.usage
    assert {name: getattr(usage, name) for name in counts} == counts
    assert (usage.completion_tokens, usage.estimated) == (50, False)


async def test_reasoning_is_counted_once_where_the_server_does_not_count_it():
    successor = Script([Token(text="Or", reasoning=True), THOUGHT, "a"], None)
    job = await taken_over(request(), Script([THOUGHT, "a"]), after=3, successor=successor)
    assert (job.final.usage.reasoning_tokens, job.final.usage.completion_tokens) == (2, 4)


async def test_the_prompt_of_a_cancelled_or_refused_reply_is_estimated_and_marked():
    cancelled, backend = MemoryJob(request(WORDS)), Script(["a", "b"], input="messages", faults=[(1, HANG)])
    _, task = await start(cancelled, backend)
    await until(lambda: backend.sent)
    cancelled.interrupt(Interruption.CANCELLED)
    await soon(task)
    refused = await answer(request(WORDS), Script(["a"], input="messages", faults=[(0, Refusal())]))
    for usage in (cancelled.final.usage, refused.final.usage):
        assert (600 < usage.prompt_tokens < 900, usage.estimated) == (True, True)


async def test_the_final_says_how_many_messages_a_servers_refusal_cost():
    chat = [{"role": role, "content": "Hi"} for role in ["user", "assistant"] * 3 + ["user"]]
    backend = Script(["a"], input="messages", faults=[(0, ContextOverflow("too long"))])
    final = (await answer(request(chat), backend)).final
    assert (final.dropped_messages, len(backend.requests[-1].inputs)) == (4, 3)
