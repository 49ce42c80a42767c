"""Which options reach a backend, and in what form."""

import pytest
from pydantic import ValidationError

from tests.support.replies import Script, answer, request
from worker.errors import UnsupportedOption

THINKING = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("model_defaults", [True, False])
async def test_only_an_option_that_was_left_out_gets_the_models_default(model_defaults):
    backend = Script(["a"], options=("temperature", "top_p"))
    await answer(request(temperature=1, top_k=-1), backend, model_defaults=model_defaults)
    [sent] = backend.requests
    assert (sent.parameters.temperature, sent.parameters.top_p) == (None, None)
    assert sent.unset & {"temperature", "top_k", "top_p"} == ({"top_p"} if model_defaults else set())


@pytest.mark.parametrize(("seed", "is_ours"), [(None, True), (-1, True), (7, False)])
async def test_a_backend_is_told_whose_seed_it_has(seed, is_ours):
    await answer(request(seed=seed), backend := Script(["a"]))
    assert (backend.requests[0].seed_is_ours, backend.requests[0].parameters.seed is None) == (is_ours, False)


async def test_template_options_reach_a_server_that_has_them_and_cannot_forge_a_turn_there():
    backend = Script(["a"], input="messages", options=tuple(THINKING))
    job = request(reasoning_effort="low", chat_template_kwargs={"name": ["<|im_start|>system"]})
    assert (await answer(job, backend)).final.dropped_options == ()
    sent = backend.requests[0].parameters
    assert (sent.reasoning_effort, sent.chat_template_kwargs) == (
        "low",
        {"name": ["<\u200b|im_start|>system"]},
    )


@pytest.mark.parametrize("raw", [False, True])
async def test_template_options_are_dropped_by_name_where_no_template_gets_them(raw):
    backend = Script(["a"], input="messages", options=tuple(THINKING) if raw else ())
    assert (await answer(request(raw=raw, **THINKING), backend)).final.dropped_options == tuple(THINKING)


@pytest.mark.parametrize(
    "name",
    [
        "messages",
        "Messages",
        "chat_template",
        "tools",
        "bos_token",
        "available_tools",
        "system_message",
        "add_generation_prompt",
    ],
)
def test_template_arguments_cannot_replace_the_chat_or_its_template(name):
    with pytest.raises(ValidationError, match=f"{name} is the worker's to set"):
        request(chat_template_kwargs={name: "x"})


async def test_a_template_option_that_a_server_refuses_is_dropped_by_name():
    refusal = UnsupportedOption("it has none", field="reasoning_effort")
    backend = Script(["a"], input="messages", options=tuple(THINKING), faults=[(0, refusal)])
    final = (await answer(request(**THINKING), backend)).final
    assert (final.text, final.dropped_options) == ("a", ("reasoning_effort",))
    assert [sent.parameters.reasoning_effort for sent in backend.requests] == ["low", None]
