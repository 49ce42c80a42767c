import pytest

from harness.oasst_server import work_frame
from worker.coordinators.oasst.work import read_work
from worker.errors import InvalidRequest
from worker.protocol import PluginEntry
from worker.reply.options import negotiate, unset_options


def read(*turns, **options):
    return read_work(work_frame(*turns, **options), max_total_length=2048)


def test_a_thread_becomes_a_chat_without_its_unfinished_messages():
    request = read("a", "", "c", None, "e", level=2)
    assert [(message.role, message.content) for message in request.input] == [
        ("user", "a"),
        ("assistant", ""),
        ("user", "c"),
        ("user", "e"),
    ]
    parameters = request.parameters
    assert (parameters.on_overflow, parameters.safety_level, parameters.seed) == ("cut", 2, 2**64 - 59)


def test_a_system_prompt_alone_is_kept_as_it_is():
    assert read("a", system_prompt="Be brief.", user_profile="").input[0].content == "Be brief."
    assert read("a", system_prompt="").input[0].role == "user"


@pytest.mark.parametrize("name", ["user_profile", "user_response_instructions"])
def test_a_profile_or_instructions_join_the_system_message(name):
    alone, _ = read("a", **{name: "VALUE"}).input
    assert (alone.role, alone.content.endswith(":\nVALUE")) == ("system", True)
    both, _ = read("a", system_prompt="Be brief.", **{name: "VALUE"}).input
    assert both.content == f"Be brief.\n\n{alone.content}"


@pytest.mark.parametrize(("given", "taken"), [(0, 2048), (None, 2048), (10**30, 2048), (7, 7)])
def test_no_limit_on_new_tokens_means_the_whole_context(given, taken):
    sampling = {"max_new_tokens": given, "top_k": 0, "top_p": 1, "temperature": 0}
    assert read("a", sampling=sampling).parameters.sampling_parameters.max_new_tokens == taken


def test_an_option_that_is_left_out_is_off_and_not_the_models_default():
    request = read("a", sampling={"top_k": 5, "top_p": None})
    parameters, dropped = negotiate(request, {"top_k", "seed"})
    assert (unset_options(request), dropped) == (frozenset(), [])
    assert (parameters.top_k, parameters.top_p, parameters.temperature) == (5, None, None)


def test_plugins_are_passed_on_without_unknown_fields():
    entry = {"url": "https://plugin.example/ai-plugin.json", "enabled": False, "plugin_config": {"a": 1}}
    assert read("a", plugins=[entry | {"new": 1}]).parameters.plugins == [PluginEntry(**entry)]


@pytest.mark.parametrize(
    ("frame", "field"),
    [
        (work_frame("a", sampling={"max_new_tokens": -1}), "parameters.sampling_parameters.max_new_tokens"),
        (work_frame("a", sampling={"temperature": float("nan")}), "sampling_parameters.temperature"),
        (work_frame("a", sampling={"top_k": "SECRET"}), "parameters.sampling_parameters.top_k"),
        (work_frame("a", seed=2**64), "parameters.seed"),
        (work_frame("a", level=10), "safety_parameters.level"),
        (work_frame("SECRET\ud800"), "thread.messages.0.content"),
        (work_frame(None, system_prompt="SECRET"), "thread.messages"),
        ({"id": "1"}, "thread"),
    ],
)
def test_a_bad_frame_names_the_field_and_not_its_value(frame, field):
    with pytest.raises(InvalidRequest, match=f"{field}: ") as caught:
        read_work(frame, max_total_length=2048)
    assert "SECRET" not in str(caught.value)
