"""What a log adds up to, and the changes on the way there."""

import asyncio
from itertools import takewhile

from hypothesis import example, given, settings

from tests.support.cuts import HARDEST, cut_logs, scenarios
from worker.protocol import (
    AttemptStarted,
    ReasoningResponse,
    ResetResponse,
    TokenResponse,
    ToolCall,
    ToolCallResponse,
    ToolResultResponse,
    UncheckedCall,
    Usage,
)
from worker.protocol.items import (
    CallItem,
    Delta,
    Ended,
    ItemDone,
    ItemStarted,
    ReasoningItem,
    ResultItem,
    Retracted,
    TextItem,
)
from worker.protocol.state import ReplyState

CALL = ToolCall(id="c", name="tide")


def event(kind, **fields):
    return kind(request_id="r", **fields)


def attempt(**fields):
    return event(AttemptStarted, fingerprint="f", **fields)


def token(text, **fields):
    return event(TokenResponse, text=text, **fields)


FIRST_ROUND = [
    attempt(prompt_tokens=100),
    event(ReasoningResponse, text="Ask."),
    token("So. ", finish_reason="tool_calls", calls=(UncheckedCall(name="tide", arguments=""),)),
    event(ToolCallResponse, call=CALL),
    event(ToolResultResponse, call_id="c", content="4 m"),
]


def test_items_keep_the_order_of_thoughts_text_and_calls():
    state = ReplyState("r", [*FIRST_ROUND, event(ReasoningResponse, text="Say."), token("4"), token(" m")])
    kinds = [ReasoningItem, TextItem, CallItem, ResultItem, ReasoningItem, TextItem]
    assert [(item.index, type(item)) for item in state.items] == list(enumerate(kinds))
    assert [item.done for item in state.items] == [True] * 5 + [False]
    assert (state.text, state.reasoning, state.open_text) == ("So. 4 m", "Ask.Say.", "4 m")


def test_a_workers_reset_takes_back_only_the_open_pass():
    state = ReplyState("r", [*FIRST_ROUND, event(ReasoningResponse, text="Gone"), token("Gone")])
    [retracted] = state.apply(event(ResetResponse))
    assert [item.index for item in retracted.items] == [4, 5]
    assert state.apply(token(state.text_to_resend, generated=False)) == []
    started, _ = state.apply(token("New"))
    assert (started.item.index, state.text, state.reasoning, state.tokens) == (6, "So. New", "Ask.", 2)


def test_a_reset_from_the_start_takes_back_calls_too():
    state = ReplyState("r", FIRST_ROUND)
    [retracted] = state.apply(event(ResetResponse, from_start=True))
    assert (len(retracted.items), state.success("cancelled")) == (4, ReplyState("r").success("cancelled"))


def test_usage_counts_the_prompt_of_every_pass_once():
    takeover = [attempt(prompt_tokens=5000), token("a"), attempt(prompt_tokens=5000), attempt()]
    assert ReplyState("r", [*FIRST_ROUND, *takeover]).usage == Usage(5100, 2)
    counted_by_server = token("b", finish_reason="eos_token", prompt_tokens=4990)
    assert ReplyState("r", [*FIRST_ROUND, *takeover, counted_by_server]).usage == Usage(5090, 3)


def test_only_a_turn_with_calls_keeps_its_reasoning():
    state = ReplyState("r", [*FIRST_ROUND, event(ReasoningResponse, text="Say."), token("4 m")])
    assert [turn.get("reasoning") for turn in state.success("eos_token").messages] == ["Ask.", None, None]
    assert state.success("tool_calls", [CALL]).messages[-1]["reasoning"] == "Say."


def replay_changes(log):
    """Each item's text or kind, as a reader is left with it who sees nothing but the changes."""
    state, texts, growing, final = ReplyState("r1"), {}, set(), None
    for change in (change for logged in log for change in state.apply(logged)):
        assert final is None
        match change:
            case ItemStarted(item):
                assert not growing
                texts[item.index] = [type(item), ""]
                growing.add(item.index)
            case Delta(item, text):
                assert text
                assert item.index in growing
                texts[item.index][1] += text
            case ItemDone(item):
                growing.remove(item.index)
            case Retracted(items):
                for item in items:
                    del texts[item.index]
                    growing.discard(item.index)
            case Ended():
                final = change.final
    assert not growing
    return state, final, texts.values()


@example(HARDEST)
@given(scenarios)
@settings(max_examples=40)
def test_the_changes_of_any_log_add_up_to_its_final_event(scenario):
    for log in asyncio.run(cut_logs(scenario)):
        state, final, items = replay_changes(log)
        text = "".join(text for kind, text in items if kind is TextItem)
        assert text == final.text + state.text_to_resend
        since_reset = takewhile(lambda logged: not isinstance(logged, ResetResponse), reversed(log))
        assert final.text == "".join([it.text for it in since_reset if isinstance(it, TokenResponse)][::-1])
        assert "".join(text for kind, text in items if kind is ReasoningItem) == final.reasoning
        assert sum(kind is CallItem for kind, _ in items) == sum(len(step.tool_calls) for step in final.steps)
