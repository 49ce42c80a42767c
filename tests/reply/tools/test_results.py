"""Images in the results of tools, and in the input that a hook rewrites."""

from types import SimpleNamespace

import pytest

from harness.pictures import encoded, image_part, picture
from harness.tool_scripts import call, turns
from tests.support.replies import Script, answer, request, taken_over
from worker.errors import MediaRefused, Refusal
from worker.interface import IMAGE_MARK
from worker.plugins.base import Hooks, Rewrite, ToolResult
from worker.protocol import IMAGE_NOTE, ToolResultResponse, encode_event, requirements
from worker.reply.tools.results import MAX_RESULT_IMAGES

CAT, MAP = picture(), picture(size=(8, 8))
SIGHTED = {"media": frozenset({"image"})}
QUESTION = [{"role": "user", "parts": [{"type": "text", "text": "Where is Tom?"}, image_part(CAT)]}]


def model(**fields):
    return Script(turns(call(city="Oslo"), "Sunny."), **fields)


def returning(weather, *images):
    async def behaviour(arguments):
        return ToolResult("A map.", images)

    weather.behaviour = behaviour
    return weather


def seen(backend):
    return [image.read() for image in backend.requests[-1].images]


def times_stored(job, data):
    return b"".join(map(encode_event, job.events)).count(encoded(data).encode())


async def test_the_model_sees_a_tools_image_after_a_death_at_any_event(weather):
    weather.configure(idempotent=True)
    asked, toolbox, backend = (
        request(QUESTION, plugins=["weather"]),
        returning(weather, MAP),
        model(limits=SIGHTED),
    )
    whole = await answer(asked, backend, toolbox=toolbox)
    assert f"<tool_response>\nA map.{IMAGE_MARK}\n</tool_response>" in backend.requests[-1].inputs
    assert whole.final.messages[1]["content"] == f"A map.\n{IMAGE_NOTE}"
    assert requirements.of_event(*whole.of(ToolResultResponse)) == {"media:image"}
    for after in range(1, len(whole.events) - 1):
        backend = model(limits=SIGHTED)
        job = await taken_over(asked, backend, after=after, toolbox=toolbox)
        assert (job.final, seen(backend), times_stored(job, MAP)) == (whole.final, [CAT, MAP], 1)


async def test_a_blind_model_reads_a_note_and_the_job_requires_nothing_new(weather):
    backend = model()
    job = await answer(request(plugins=["weather"]), backend, toolbox=returning(weather, MAP))
    assert f"A map.\n{IMAGE_NOTE}" in backend.requests[-1].inputs
    assert (times_stored(job, MAP), requirements.of_event(*job.of(ToolResultResponse))) == (0, set())


@pytest.mark.parametrize("input", ["Hi", QUESTION], ids=["the tool's", "the caller's"])
async def test_when_a_server_refuses_images_only_a_tools_may_be_left_out(weather, input):
    backend = model(limits=SIGHTED, faults=[(None, None), (0, MediaRefused("it is blind"))])
    job = await answer(request(input, plugins=["weather"]), backend, toolbox=returning(weather, MAP))
    if input is QUESTION:
        assert (job.final.code, job.final.field) == ("unsupported_option", "input")
    else:
        assert (job.final.text, seen(backend)) == ("Sunny.", [])
        assert IMAGE_NOTE in backend.requests[-1].inputs


async def test_the_model_is_told_of_images_that_are_bad_or_too_many(weather):
    backend, toolbox = model(limits=SIGHTED), returning(weather, b"Hello", *[MAP] * MAX_RESULT_IMAGES)
    [result] = (await answer(request(plugins=["weather"]), backend, toolbox=toolbox)).of(ToolResultResponse)
    _, bad, surplus = result.content.splitlines()
    assert bad.startswith("[Left out image 1: it is not an image")
    assert surplus == f"[Left out the images after the first {MAX_RESULT_IMAGES}.]"
    assert (result.failed, seen(backend)) == (False, [MAP] * (MAX_RESULT_IMAGES - 1))


async def test_a_hook_that_refuses_a_result_withholds_its_images(weather):
    async def refuse(call, result, context):
        raise Refusal("Secret.")

    hooks, backend = (
        Hooks(after_call=[SimpleNamespace(name="guard", after_call=refuse)]),
        model(limits=SIGHTED),
    )
    job = await answer(request(plugins=["weather"]), backend, toolbox=returning(weather, MAP), hooks=hooks)
    assert (times_stored(job, MAP), seen(backend)) == (0, [])


async def test_a_rewrite_stores_only_the_images_that_it_adds():
    async def rewrite(context):
        redacted = context.input[0].map_text(lambda text: text.replace("Tom", "X"))
        return Rewrite([redacted, {"role": "user", "parts": [image_part(MAP)]}])

    hooks = Hooks(before_prompt=[SimpleNamespace(name="redact", before_prompt=rewrite)])
    backend = Script(["Here."], limits=SIGHTED)
    job = await taken_over(request(QUESTION), backend, after=1, hooks=hooks)
    assert (times_stored(job, CAT), times_stored(job, MAP), seen(backend)) == (0, 1, [CAT, MAP])
    assert "Where is X?" in backend.requests[-1].inputs
