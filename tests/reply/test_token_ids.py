"""A raw prompt that is given as token ids."""

from types import SimpleNamespace

import pytest

from harness.models import SMOLLM
from tests.support import tokenizers
from tests.support.replies import Script, answer, request, taken_over
from worker.plugins.base import Hooks, Rewrite
from worker.prompting.template import ChatTemplate
from worker.protocol import requirements


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(tokenizers.plain(SMOLLM))


@pytest.fixture
def letters(template):
    """Ids that spell a word, and that no encoder would choose for it."""
    return [token for letter in "Once" for token in template.encode(letter)]


def of_ids(ids, **options):
    return request(" ".join(map(str, ids)), raw=True, input_is_ids=True, **options)


async def test_a_backend_gets_the_very_ids_after_a_takeover_too(template, letters):
    backend = Script(["a", "b"], input="ids")
    job = await taken_over(of_ids(letters), backend, after=2, template=template)
    assert [it.inputs for it in backend.requests] == [letters, letters] != [template.encode("Once")] * 2
    assert (job.final.text, job.final.usage.prompt_tokens) == ("ab", 4)
    assert requirements.of_request(job.request) == {"field:input_is_ids"}


async def test_truncate_and_the_context_count_the_ids(template, letters):
    backend = Script(["a"], input="ids", limits={"max_total_tokens": 4})
    assert (await answer(of_ids(letters), backend, template=template)).final.code == "context_overflow"
    await answer(of_ids(letters, truncate=2), backend, template=template)
    assert backend.requests[0].inputs == letters[2:]


async def test_a_server_gets_their_text_unless_it_would_score_other_tokens(template, letters):
    backend = Script(["a"], options=("prompt_logprobs",))
    await answer(of_ids(letters), backend, template=template)
    await answer(of_ids(template.encode("Once"), prompt_logprobs=True), backend, template=template)
    refused = await answer(of_ids(letters, prompt_logprobs=True), backend, template=template)
    assert [it.inputs for it in backend.requests] == ["Once", "Once"]
    assert (refused.final.code, refused.final.field) == ("unsupported_option", "input")


async def test_a_hook_reads_their_text_and_its_rewrite_stands(template, letters):
    async def before_prompt(context):
        return Rewrite(f"{context.input}, {context.request.input}")

    backend = Script(["a"], input="ids")
    hooks = Hooks(before_prompt=[SimpleNamespace(name="guard", before_prompt=before_prompt)])
    await answer(of_ids(letters), backend, template=template, hooks=hooks)
    assert backend.requests[0].inputs == template.encode("Once, Once")


@pytest.mark.parametrize(
    "job",
    [of_ids([10**6]), of_ids([-1]), of_ids(["9" * 5000]), of_ids([" "]), request("5", input_is_ids=True)],
)
async def test_what_is_no_list_of_the_models_ids_is_refused(template, job):
    final = (await answer(job, Script([], input="ids"), template=template)).final
    assert (final.code, final.field) == ("invalid_request", "input")


async def test_a_worker_without_a_tokenizer_says_so():
    assert "no tokenizer" in (await answer(of_ids([5]), Script([]))).final.error
