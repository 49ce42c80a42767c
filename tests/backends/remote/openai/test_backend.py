"""The OpenAI backend's requests and set-up, against the stand-ins."""

import json
from contextlib import aclosing

import pytest

from harness.model_server import Endless, ErrorEvent, HttpError, Raw, document, ponders, says, sse
from harness.openai_server import DONE, FLAVORS, OpenAiServer
from tests.backends.helpers import chat, collect, connect, request, text_of, thought, thought_of, tokens_of
from tests.backends.remote.openai.serving import serving
from tests.support.recordings import recording
from worker.backends.remote.openai.dialects import DIALECTS
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ConfigError,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
    UnsupportedOption,
)
from worker.protocol import Message, NamedTool, ToolCall, ToolDefinition

HI = chat("Hi")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
JSON = {"type": "json", "value": SCHEMA}
REGEX = {"type": "regex", "value": "a+"}
CLOSED = SCHEMA | {"required": ["n"], "additionalProperties": False}
STRICTLY = {"type": "json_schema", "json_schema": {"name": "reply", "schema": CLOSED, "strict": True}}
TOOLS = (ToolDefinition(name="clock"), ToolDefinition(name="weather"))


@pytest.mark.parametrize(
    ("flavor", "inputs", "given", "sent"),
    [
        ("vllm", HI, {}, {"top_k": -1, "top_p": 1, "temperature": 1, "min_p": 0, "max_tokens": 1024}),
        ("vllm", HI, {"do_sample": False, "top_k": 5}, {"temperature": 0, "top_k": -1}),
        ("vllm", HI, {"logit_bias": {7: -3}, "seed": 2**63 + 5}, {"logit_bias": {"7": -3}, "seed": 5}),
        ("vllm", HI, {"seed": 0, "stop": ["x"]}, {"seed": 0, "stop": None}),
        (
            "vllm",
            "Hi",
            {"grammar": REGEX, "logprobs": True},
            {"structured_outputs": {"regex": "a+"}, "logprobs": 1},
        ),
        ("sglang", HI, {"grammar": REGEX, "top_n_tokens": 3}, {"regex": "a+", "top_logprobs": 3}),
        ("sglang", "Hi", {"grammar": JSON}, {"json_schema": json.dumps(SCHEMA)}),
        ("tgi", HI, {"repetition_penalty": 1.25, "top_p": 1}, {"presence_penalty": -0.75, "top_p": None}),
        ("tgi", "Hi", {"repetition_penalty": 1.25}, {"repetition_penalty": 1.25, "model": "tgi"}),
        ("tgi", HI, {"grammar": JSON}, {"response_format": JSON}),
        ("webui", HI, {"ignore_eos": True}, {"ban_eos_token": True}),
        ("webui", HI, {"logit_bias": {7: -3}}, {"logit_bias": {"7": -3}}),
        ("ollama", HI, {"top_n_tokens": 3}, {"logprobs": True, "top_logprobs": 3}),
        ("openai", HI, {"grammar": JSON | {"value": CLOSED}}, {"response_format": STRICTLY}),
        (
            "openai",
            HI,
            {"grammar": JSON | {"value": {"type": "object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        ("openai", HI, {"extra": {"user": "u"}}, {"user": "u"}),
    ],
)
async def test_each_server_gets_an_option_by_its_own_name(flavor, inputs, given, sent):
    async with serving(flavor) as (server, backend):
        assert (await collect(backend, inputs, **given))[-1].is_end
    assert {name: server.requests[0].parameters.get(name) for name in sent} == sent


async def test_a_job_may_pass_arguments_to_the_template_but_not_its_messages():
    async with serving() as (_, backend):
        assert await collect(backend, HI, extra={"chat_template_kwargs": {"enable_thinking": False}})
        with pytest.raises(InvalidRequest, match="cannot set 'messages'"):
            await collect(backend, HI, extra={"chat_template_kwargs": {"messages": []}})


async def test_a_null_in_extra_takes_a_field_out():
    async with serving("openai", settings={"dialect": "sglang"}) as (_, backend):
        with pytest.raises(InvalidRequest, match="Unrecognized request argument"):
            await collect(backend, HI)
        assert await collect(backend, HI, extra=dict.fromkeys(["min_p", "top_k", "repetition_penalty"]))


async def test_a_dialect_can_be_chosen():
    async with serving("openai", settings={"dialect": "openai"}) as (server, backend):
        assert len(tokens_of(await collect(backend, HI, max_new_tokens=2))) == 2
    assert "max_tokens" not in server.requests[0].parameters


async def test_requests_to_tgi_fit_its_published_schema():
    import jsonschema

    published = json.loads(recording("backends/tgi/openapi.json").read_text())
    async with serving("tgi") as (server, backend):
        await collect(
            backend, HI, ["a"], top_p=0.5, seed=1, top_n_tokens=2, grammar=JSON, frequency_penalty=1
        )
    schema = published["components"]["schemas"]["ChatRequest"] | {"additionalProperties": False}
    jsonschema.Draft7Validator(published | schema).validate(server.requests[0].parameters)


@pytest.mark.parametrize(
    ("flavor", "inputs", "given"),
    [
        ("openai", HI, {"grammar": REGEX}),
        ("tgi", "Hi", {"logprobs": True}),
        ("ollama", "Hi", {"logprobs": True}),
        ("ollama", HI, {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
async def test_what_a_route_would_ignore_is_refused(flavor, inputs, given):
    async with serving(flavor) as (server, backend):
        with pytest.raises(UnsupportedOption):
            await collect(backend, inputs, **given)
    assert server.requests == []


async def test_an_unknown_server_that_sends_no_log_probabilities_is_caught():
    async with serving("tgi", settings={"dialect": "generic"}) as (_, backend):
        with pytest.raises(UnsupportedOption, match="sent none"):
            await collect(backend, "Hi", logprobs=True)


@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("inputs", [HI, "Hi"], ids=["chat", "completions"])
async def test_a_reply_has_its_text_and_usage_and_no_end_token(flavor, inputs):
    async with serving(flavor, generate=says("x\u2028\u2029\x85y", "!")) as (server, backend):
        items = await collect(backend, inputs)
    assert text_of(items) == "x\u2028\u2029\x85y!"
    assert (items[-1].details.finish_reason, items[-1].details.generated_tokens) == ("eos_token", 3)
    counted = None if (flavor, inputs) == ("tgi", "Hi") else len(server.requests[0].inputs.split())
    assert items[-1].details.prompt_tokens == counted


@pytest.mark.parametrize(
    ("fields", "so_far", "rest"),
    [
        ({"generate": says(" three"), "echoes": True}, ["One", " two"], " three"),
        ({"generate": says("One", " two", " three")}, ["One", " two"], " three"),
        ({"generate": says("One", " more")}, ["One", " two"], "One more"),
        ({"generate": says("One")}, ["One", " two"], "One"),
        ({"generate": says("ha", "ha", "!")}, ["ha", "ha"], "haha!"),
        ({"generate": says("\n", "\nTwo")}, ["One", "\n\n"], "Two"),
        ({"generate": says(" ", "2")}, ["1,", " "], "2"),
        ({"generate": says("!", " b")}, ["a", " "], "! b"),
        ({"generate": says("\n", "a")}, ["\n"], "a"),
    ],
)
async def test_a_continuation_repeats_neither_the_text_nor_its_last_white_space(fields, so_far, rest):
    async with serving(**fields) as (_, backend):
        items = await collect(backend, HI, so_far)
    assert text_of(items) == rest


async def test_a_continuation_does_not_count_the_reply_so_far_as_prompt():
    async with serving(generate=says(" three")) as (_, backend):
        counts = [
            (await collect(backend, "One", so_far))[-1].details.prompt_tokens for so_far in ([], [" two"])
        ]
    assert counts == [1, 1]


@pytest.mark.parametrize("so_far", [["One"], ["ha", " ha", " ha"], ["ha", "ha"]])
async def test_the_webuis_echo_is_neither_shown_nor_counted(so_far):
    async with serving("webui", generate=says(" a", " b"), count_tokens=lambda _: len(so_far)) as (
        _,
        backend,
    ):
        items = await collect(backend, HI, so_far, max_new_tokens=len(so_far) + 4)
    details = items[-1].details
    assert (text_of(items), details.finish_reason, details.generated_tokens) == (" a b", "eos_token", 3)


async def test_endless_tokens_without_text_are_not_held_for_an_echo():
    blank = sse({"choices": [{"delta": {}, "token_ids": [7]}]})
    async with (
        serving(faults=[Endless(blank)]) as (_, backend),
        aclosing(backend.stream(request(HI, ["One", " two"]))) as stream,
    ):
        assert tokens_of([await anext(stream) for _ in range(50)])


@pytest.mark.parametrize(
    ("version", "continues_from", "tools"),
    [((2, 4, 1), None, False), ((3, 0, 0), "text", False), ((3, 2, 0), "text", True)],
)
async def test_an_older_tgi_is_not_asked_for_what_its_chat_route_lacks(version, continues_from, tools):
    async with serving("tgi", version=version) as (_, backend):
        found = await backend.ready()
    assert (found.continues_from, "tools" in found.options) == (continues_from, tools)


async def test_white_space_that_is_written_again_does_not_use_up_the_budget():
    async with serving(generate=says(" ", "2", ",", " ", "3")) as (_, backend):
        items = await collect(backend, HI, ["1", ",", " "], max_new_tokens=5)
    assert (text_of(items), items[-1].details.generated_tokens) == ("2,", 2)


@pytest.mark.parametrize(
    ("flavor", "inputs"), [("ollama", "Hi"), ("openai", HI), ("vllm", chat("Hi", "Yes?"))]
)
async def test_a_continuation_that_would_start_anew_is_refused(flavor, inputs):
    async with serving(flavor) as (_, backend):
        with pytest.raises(InvalidRequest, match="cannot continue"):
            await collect(backend, inputs, ["So"])


@pytest.mark.parametrize(
    ("so_far", "opening"),
    [("One", {}), ("One", {"token_ids": [7]}), ("\n\n", {})],
    ids=["at once", "after a hidden <think>", "with only white space so far"],
)
async def test_a_continuation_that_comes_back_as_reasoning_is_refused(so_far, opening):
    choices = {"delta": {}} | opening, {"delta": {"reasoning": " two"}, "finish_reason": "stop"}
    async with serving(faults=[Raw(sse(*({"choices": [choice]} for choice in choices)))]) as (_, backend):
        with pytest.raises(InvalidRequest, match="cannot continue"):
            await collect(backend, HI, [so_far])


async def test_tools_and_their_results_are_sent_in_openais_form():
    call = ToolCall(id="c1", name="weather", arguments={"city": "Köln"})
    messages = [
        *HI,
        Message(role="assistant", content="", tool_calls=[call]),
        Message(role="tool", content="Rain", tool_call_id="c1"),
    ]
    choice = NamedTool(name="clock")
    async with serving("openai") as (server, backend):
        await collect(backend, messages, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    async with serving(settings={"dialect": "llamacpp"}) as (unnamed, backend):
        await collect(backend, messages, tools=TOOLS, tool_choice=choice)
    body = server.requests[0].parameters
    assert body["messages"][1]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": '{"city": "Köln"}',
    }
    assert (body["tool_choice"]["function"], body["parallel_tool_calls"]) == ({"name": "clock"}, False)
    body = unnamed.requests[0].parameters
    assert ([tool["function"]["name"] for tool in body["tools"]], body["tool_choice"]) == (
        ["clock"],
        "required",
    )


async def test_each_part_of_a_tool_call_is_a_sign_of_life():
    parts = [{"function": {"name": "clock"}}, {"function": {"arguments": "{}"}}]
    stream = sse(*({"choices": [{"delta": {"tool_calls": [part]}}]} for part in parts)) + DONE
    async with serving(faults=[Raw(stream)]) as (_, backend):
        items = await collect(backend, HI, tools=TOOLS)
    assert [(item.token, item.is_end) for item in items] == [(None, False), (None, False), (None, True)]
    assert items[-1].details.tool_calls[0].name == "clock"


@pytest.mark.parametrize("flavor", ["vllm", "sglang", "tgi", "openai"])
async def test_too_long_a_chat_is_a_context_overflow(flavor):
    async with serving(flavor) as (_, backend):
        with pytest.raises(ContextOverflow):
            await collect(backend, chat("a " * 9000))


@pytest.mark.parametrize(
    ("flavor", "sent"), [("vllm", [None]), ("sglang", [None]), ("tgi", [99, 97]), ("openai", [1024, 97])]
)
async def test_a_budget_beyond_the_context_is_left_out_or_cut_to_the_room_that_the_server_names(flavor, sent):
    async with serving(flavor, max_total_tokens=100, generate=says("a")) as (server, backend):
        assert text_of(await collect(backend, HI)) == "a"
    assert [request.parameters.get("max_tokens") for request in server.requests] == sent


async def test_old_turns_give_way_before_the_answer_does():
    async with serving("sglang", max_total_tokens=100) as (server, backend):
        with pytest.raises(ContextOverflow):
            await collect(backend, chat("a " * 85, "Yes?", "Hi"))
        items = await collect(backend, chat("a " * 90))
    details = items[-1].details
    assert (len(server.requests), details.generated_tokens, details.finish_reason) == (3, 8, "length")


@pytest.mark.parametrize(
    ("flavor", "fault", "kind"),
    [
        ("tgi", ErrorEvent("overloaded", "Model is overloaded"), BackendOverloaded),
        ("tgi", ErrorEvent(after=1), StreamBroken),
        ("sglang", ErrorEvent("overloaded", "The request queue is full."), BackendOverloaded),
        ("sglang", ErrorEvent("validation", "The input is longer than the context length"), ContextOverflow),
        ("vllm", ErrorEvent(after=2), StreamBroken),
        ("ollama", ErrorEvent(after=2), StreamBroken),
    ],
)
async def test_an_error_inside_a_stream_is_read_in_each_dialect(flavor, fault, kind):
    async with serving(flavor, faults=[fault]) as (_, backend):
        with pytest.raises(kind):
            await collect(backend, HI)


@pytest.mark.parametrize(
    ("flavor", "fields", "model", "sent"),
    [
        ("vllm", {}, None, "stand-in/model"),
        ("vllm", {"other_models": ("lora",)}, "lora", "lora"),
        ("ollama", {"other_models": ("phi:latest",)}, "phi", "phi:latest"),
        ("sglang", {}, "hub/name", "stand-in/model"),
    ],
)
async def test_the_model_is_found_in_the_servers_list(flavor, fields, model, sent):
    async with serving(flavor, model=model, **fields) as (server, backend):
        assert (await backend.ready()).model_id == (model or sent)
        await collect(backend, HI)
    assert server.requests[0].parameters["model"] == sent


@pytest.mark.parametrize("model", [None, "absent"])
async def test_a_model_that_is_unclear_or_absent_is_a_configuration_error(model):
    async with serving(model=model, other_models=("second",)) as (_, backend):
        with pytest.raises(ConfigError, match="one of stand-in/model, second as --model"):
            await backend.ready()


async def test_switches_turn_tools_and_continuation_off():
    async with serving() as (_, usual), serving(settings={"tools": "no", "continue": "no"}) as (_, plain):
        usual, plain = await usual.ready(), await plain.ready()
    assert (usual.input, usual.continues_from, usual.max_total_tokens) == ("messages", "text", 8192)
    assert (usual.options - plain.options, plain.continues_from) == ({"tools"}, None)


@pytest.mark.parametrize(
    ("flavor", "asked"),
    [
        ("openai", []),
        ("sglang", ["/v1/models", "/ready", "/model_info"]),
        ("vllm", ["/v1/models", "/health"]),
    ],
)
async def test_a_health_check_reads_only_cheap_routes_and_spares_a_hosted_api(flavor, asked):
    async with serving(flavor) as (server, backend):
        for _ in range(3):
            server.paths.clear()
            await backend.ready()
        assert server.paths == asked


async def test_a_hosted_api_is_checked_again_as_soon_as_it_fails():
    async with serving("openai", faults=[HttpError(502)]) as (server, backend):
        await backend.ready()
        await backend.ready()
        with pytest.raises(BackendUnavailable):
            await collect(backend, HI)
        server.loading = True
        with pytest.raises(BackendUnavailable, match="loading"):
            await backend.ready()


async def test_a_failure_after_the_finish_reason_loses_only_the_usage():
    stream = sse({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}, {"error": "no usage"})
    async with serving(faults=[Raw(stream)]) as (_, backend):
        items = await collect(backend, HI)
    assert (text_of(items), items[-1].details.generated_tokens) == ("a", 1)


async def test_a_model_that_replaces_the_chosen_one_is_not_asked_for():
    async with serving("ollama") as (server, backend):
        await backend.ready()
        server.model_id = "another/model"
        await backend.ready()
        with pytest.raises(BackendError, match="does not exist"):
            await collect(backend, HI)
    assert server.requests[0].parameters["model"] == "stand-in/model"


async def test_an_adapter_that_is_loaded_later_is_no_other_model():
    async with serving() as (server, backend):
        first = await backend.ready()
        server.other_models = ("lora",)
        assert await backend.ready() == first


async def test_a_model_that_llama_cpps_router_loads_is_no_other_model():
    listed = {"id": "m", "owned_by": "llamacpp"}
    routes = [
        document("/v1/models", lambda: {"data": [listed]}),
        document("/props", lambda: {"role": "router", "model_path": "none"}),
    ]
    server = OpenAiServer(flavor="llamacpp")
    routes += [route for route in server._routes() if route.method == "POST"]
    server._routes = lambda: routes
    async with server, connect("openai", server.url) as backend:
        first = await backend.ready()
        listed["meta"] = {"n_params": 5, "n_vocab": 7}
        assert (await backend.ready()).fingerprint == first.fingerprint


async def test_a_thought_is_continued_from_any_token():
    async with serving("llamacpp", thinks=True, generate=ponders()) as (_, backend):
        whole = await collect(backend, HI)
        assert (await backend.ready()).continues_reasoning
        assert "" not in (thought_of(whole), text_of(whole))
        for cut in range(1, len(whole) - 1):
            both = [*whole[:cut], *await collect(backend, HI, tokens_of(whole[:cut]))]
            assert (thought_of(both), text_of(both)) == (thought_of(whole), text_of(whole))


@pytest.mark.parametrize(
    ("model", "so_far", "rest"),
    [
        (says("One", " two", " three"), ["One", " two"], (" three", "")),
        (says("\n", "\nTwo"), ["One", "\n\n"], ("Two", "")),
        (says("</think>", "\n", "A"), ["One", "\n"], ("", "\nA")),
        (says("One", "</think>", "A"), ["One", " two"], ("One", "A")),
    ],
)
async def test_a_continued_thought_repeats_neither_its_text_nor_its_last_white_space(model, so_far, rest):
    async with serving("llamacpp", thinks=True, generate=model) as (_, backend):
        items = await collect(backend, HI, thought(*so_far))
    assert (thought_of(items), text_of(items)) == rest


async def test_a_server_that_would_think_anew_is_not_asked_to_continue():
    async with serving("llamacpp", thinks=True, continues_thoughts=False) as (server, backend):
        with pytest.raises(InvalidRequest, match="cannot continue a thought"):
            await collect(backend, HI, thought("One", " two"))
    assert server.requests == []


@pytest.mark.parametrize("renders_thoughts", [True, False])
async def test_vllm_continues_an_answer_after_its_thought_but_no_thought(renders_thoughts):
    fields = {"thinks": True, "renders_thoughts": renders_thoughts, "generate": says(" b")}
    async with serving(**fields) as (server, backend):
        with pytest.raises(InvalidRequest, match="cannot continue a thought"):
            await collect(backend, HI, thought(" One", " two"))
        items = await collect(backend, HI, [*thought(" One", " two"), " a"])
    (sent,) = server.requests
    assert ("One two</think> a" in sent.inputs) == renders_thoughts
    assert (text_of(items), items[-1].details.prompt_tokens) == (" b", 3)


async def test_ollama_is_not_asked_to_continue_where_its_renderer_would_open_another_turn():
    async with serving("ollama", closes_last_turn=True) as (server, backend):
        with pytest.raises(InvalidRequest, match="cannot continue a reply"):
            await collect(backend, HI, ["Paris is", " the capital of"])
    assert server.requests == []


async def test_an_sglang_that_is_draining_is_unavailable():
    async with serving("sglang") as (server, backend):
        await backend.ready()
        server.draining = True
        with pytest.raises(BackendUnavailable, match="503"):
            await backend.ready()


@pytest.mark.parametrize("domain", ["openai", "cognitiveservices", "services.ai"])
def test_azures_hosts_have_openais_dialect(domain):
    assert f"mine.{domain}.azure.com".endswith(DIALECTS["openai"].hosts)
