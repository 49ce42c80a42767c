"""Images in the local engine, from a chat to its reply, beside transformers' processor and `generate`."""

import asyncio
import json
import random
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from io import BytesIO

import pytest
import torch
import transformers
from PIL import Image

from harness import vision_models
from harness.engine import Reply, engine_of, random_prompts, request, sequence, serve
from harness.pictures import saved
from harness.waiting import DEADLINE, soon, until
from tests.engine.test_backend import before_each_step
from worker.engine import architectures, cache, images
from worker.engine.batch import Batch
from worker.engine.runners.paged import PagedRunner
from worker.engine.sequence import Chunk, ImageSpan
from worker.errors import ConfigError, ContextOverflow, InvalidRequest, UnsupportedOption
from worker.prompting.prompt import PromptRequest
from worker.prompting.prompter import Prompter
from worker.prompting.template import ChatTemplate
from worker.prompting.tokenizer import load_tokenizer
from worker.protocol import ImagePart, Message, ToolCall, WorkParameters

_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
BATCHED = {
    "idefics3": vision_models.idefics3,
    "llava": vision_models.llava,
    "gemma3": vision_models.gemma3,
    "gemma4": vision_models.gemma4,
    "gemma4-both-ways": partial(vision_models.gemma4, use_bidirectional_attention="vision"),
}
PLAIN = {
    "qwen2-vl": vision_models.qwen2_vl,
    "qwen3.5": vision_models.qwen3_5,
    "llava-plain": partial(vision_models.llava, rope_parameters=_DYNAMIC),
}


def noise(seed, size=(40, 40)):
    pixels = random.Random(seed).randbytes(3 * 9)
    return part_of(Image.frombytes("RGB", (3, 3), pixels).resize(size))


def part_of(image):
    return ImagePart.from_bytes(saved(image, "PNG"), "image/png")


def says(*pieces, role="user", **fields):
    return Message(role=role, content="", **fields).with_parts(list(pieces))


FIRST, SECOND, WIDE = noise(1), noise(2), noise(3, (64, 24))
ONE_TILE = {"image_options": '{"do_image_splitting": false}'}


class Chats:
    """A backend behind the prompt builder, as a worker has it."""

    def __init__(self, backend, prompter, capabilities):
        self.backend, self._prompter, self.capabilities = backend, prompter, capabilities

    async def prompt(self, chat, **parameters):
        wanted = PromptRequest(input=chat, parameters=WorkParameters(**parameters))
        return await self._prompter.build(wanted, self.capabilities)

    async def ask(self, chat, generated=(), *, tenant="", **parameters):
        prompt = await self.prompt(chat)
        return await self.send(prompt.inputs, prompt.images, generated, tenant=tenant, **parameters)

    async def send(self, ids, parts, generated=(), *, tenant="", **parameters):
        wanted = request(ids, generated, **{"max_new_tokens": 6, "ignore_eos": True} | parameters)
        responses = [each async for each in self.backend.stream(replace(wanted, images=parts, tenant=tenant))]
        return Reply([each.token for each in responses if each.token is not None], (), responses[-1].details)


@asynccontextmanager
async def chats(folder, *, template=None, **options):
    async with serve(folder, **options) as backend:
        prompter = Prompter(ChatTemplate(load_tokenizer(folder), template))
        try:
            yield Chats(backend, prompter, await backend.ready())
        finally:
            prompter.close()


def reference(model, processor, chat):
    """The prompt's ids, and the reply's ids and log-probabilities, from transformers alone."""

    def content(message):
        return [
            {"type": "image", "image": Image.open(BytesIO(part.read()))}
            if part.type == "image"
            else dict(part)
            for part in message.parts
        ] or [{"type": "text", "text": message.content}]

    inputs = processor.apply_chat_template(
        [{"role": message.role, "content": content(message)} for message in chat],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=6,
        eos_token_id=[],
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    ids = output.sequences[0, len(prompt) :].tolist()
    return prompt, ids, torch.cat(output.logits).log_softmax(-1)[range(len(ids)), ids].tolist()


def logprobs(reply):
    return pytest.approx([token.logprob for token in reply.tokens], abs=1e-4)


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    return vision_models.save(*vision_models.idefics3(), tmp_path_factory.mktemp("idefics3"))


@pytest.mark.parametrize("name", BATCHED | PLAIN)
async def test_family_matches_its_processor_and_generate(name, tmp_path, logs):
    model, processor = (BATCHED | PLAIN)[name]()
    folder = vision_models.save(model, processor, tmp_path)
    asked = [
        [says(FIRST, "What is this?")],
        [says(SECOND, "What is this?")],
        [says("The quick brown fox")],
        [says("Look: ", FIRST, WIDE), says("A dog.", role="assistant"), says("And ", SECOND, " here?")],
    ]
    expected = [reference(model, processor, chat) for chat in asked]
    assert expected[0][2] != pytest.approx(expected[1][2], abs=0.01), "the image has to matter"

    async with chats(folder, settings={"prefill_tokens": "13"}) as served:
        assert served.capabilities.media == {"image"}
        assert [(await served.prompt(chat)).inputs for chat in asked] == [prompt for prompt, *_ in expected]
        together = await asyncio.gather(*map(served.ask, asked))
        cached = [await served.ask(chat) for chat in asked]
        continued = await served.ask(asked[3], together[3].tokens[:3])
    assert any("runs batched" in line for line in logs) == (name in BATCHED)
    for replies in (together, cached):
        assert [(reply.ids, logprobs(reply)) for reply in replies] == [each[1:] for each in expected]
    assert (continued.ids, logprobs(continued)) == (expected[3][1][3:], expected[3][2][3:])


def test_mistral_3_reads_an_image_as_its_own_forward_pass_does():
    model, image_processor = vision_models.mistral3()
    pixels = dict(image_processor(Image.open(BytesIO(FIRST.read())), return_tensors="pt"))
    # Five rows of five image tokens, with a token of text after each row.
    prompt = [5, 6, *([10] * 5 + [11]) * 5, 7]
    expected = model(torch.tensor([prompt]), **pixels).logits[0, -1]
    runner, text = PagedRunner(model, budget=cache.Budget(context=64, concurrency=1)), sequence(prompt)
    text.pages, text.images = [0, 1, 2], (ImageSpan(2, 31, None, (), lambda *_: pixels),)
    with torch.inference_mode():
        logits = [runner.forward(Batch([Chunk(text, *ends)])) for ends in ((0, 12), (12, len(prompt)))]
    torch.testing.assert_close(logits[-1][0], expected, atol=1e-4, rtol=0)


def test_every_family_that_is_batched_with_images_is_compared():
    makers = [*BATCHED.values(), vision_models.mistral3]
    assert {type(make()[0]).__name__ for make in makers} == architectures.BATCHED_WITH_IMAGES


@pytest.mark.parametrize("name", ["gemma3", "qwen2-vl"])
async def test_reply_that_holds_an_image_token_continues_exactly(name, tmp_path):
    model, processor = (BATCHED | PLAIN)[name]()
    bias = {"logit_bias": {model.config.image_token_id: 100}}
    async with chats(
        vision_models.save(model, processor, tmp_path), settings={"prefix_cache": "off"}
    ) as served:
        whole = await served.ask([says(FIRST, "Hi")], **bias)
        rest = await served.ask([says(FIRST, "Hi")], whole.tokens[:3], **bias)
    assert logprobs(rest) == [token.logprob for token in whole.tokens[3:]]


async def test_step_that_runs_out_of_memory_never_splits_an_image_that_attends_both_ways(tmp_path):
    model, processor = vision_models.gemma3()
    folder, chat = vision_models.save(model, processor, tmp_path), [says("Hi", FIRST, "What is this, then?")]

    def limit(chunks):
        if chunks[0].length > 50:
            raise torch.OutOfMemoryError

    async with chats(folder) as served:
        before_each_step(served.backend, limit)
        reply = await served.ask(chat)
    assert (reply.ids, logprobs(reply)) == reference(model, processor, chat)[1:]


async def test_cache_is_keyed_by_the_image_and_spares_its_encoding(idefics3):
    opening = "The quick brown fox jumps over the lazy dog. " * 4
    async with chats(idefics3) as served:
        encoded = []
        engine_of(served.backend).runner._model.model.vision_model.register_forward_hook(
            lambda *_: encoded.append(1)
        )
        first, other, again = [
            await served.ask([says(opening, it, opening)]) for it in (FIRST, SECOND, FIRST)
        ]
        ids = (await served.prompt([says(opening, FIRST, opening)])).inputs
    image_start = ids.index(load_tokenizer(idefics3).convert_tokens_to_ids("<image>"))
    assert other.details.cached_tokens == image_start // 16 * 16 > 0
    assert again.details.cached_tokens == (len(ids) - 1) // 16 * 16
    assert [token.logprob for token in again.tokens] == logprobs(first) != [it.logprob for it in other.tokens]
    assert len(encoded) == 2


def before_each_decoding(monkeypatch, call):
    decode = images._decoded
    monkeypatch.setattr(images, "_decoded", lambda part: call(part) or decode(part))


async def test_slow_image_holds_up_no_text_and_many_images_take_turns_with_one(idefics3, monkeypatch):
    album, decoded, go_on = [noise(number) for number in range(10, 16)], [], threading.Event()

    def hold(part):
        decoded.append(part)
        if part == album[0]:
            go_on.wait(DEADLINE)

    before_each_decoding(monkeypatch, hold)
    async with chats(idefics3, settings=ONE_TILE | {"prefill_tokens": "40"}) as served:
        many = asyncio.create_task(served.ask([says(*album)]))
        await until(lambda: album[0] in decoded)
        await soon(served.ask([says("A prompt of several steps. " * 5)]), deadline=DEADLINE / 2)
        one = await served.prompt([says(FIRST)])
        go_on.set()
        await asyncio.gather(many, served.send(one.inputs, one.images))
    assert [part for part in decoded if part != FIRST] == album
    assert decoded[-1] != FIRST


async def test_cached_image_is_not_decoded_and_no_pixels_outlive_their_step(idefics3, monkeypatch):
    decoded, held = [], []
    before_each_decoding(monkeypatch, decoded.append)
    chat = [says(*map(noise, range(10)), "The quick brown fox jumps over the lazy dog.")]
    async with chats(idefics3, settings=ONE_TILE) as served:
        before_each_step(
            served.backend,
            lambda chunks: held.append(sum(bool(it.image._processing) for it in chunks[0].sequence.images)),
        )
        await served.ask(chat)
        await served.ask(chat)
    assert len(decoded) == 10
    assert held[-1] == 0 < max(held) <= 2


async def test_plain_path_refuses_more_pixels_than_it_may_hold_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS_AT_ONCE", 3 * 10**6)
    large = part_of(Image.new("1", (1100, 1000)))
    async with chats(vision_models.save(*PLAIN["llava-plain"](), tmp_path)) as served:
        assert len((await served.ask([says(large, large)])).ids) == 6
        with pytest.raises(InvalidRequest, match="3 megapixels together"):
            await served.ask([says(large, large, large)])


@pytest.mark.parametrize(("settings", "found"), [({}, 0), ({"share_prefix_cache": "on"}, 32)])
async def test_tenants_share_the_cache_only_if_the_operator_says_so(folder, settings, found):
    (prompt,) = random_prompts(40)
    async with serve(folder, settings=settings) as backend:
        served = Chats(backend, None, None)
        replies = [await served.send(prompt, (), tenant=tenant) for tenant in ("acme", "acme", "other")]
    assert [reply.details.cached_tokens for reply in replies] == [0, 32, found]


async def test_fitting_counts_images_and_looks_only_at_those_that_may_fit(idefics3):
    turns = [[says(noise(number), "And this?"), says("Noise.", role="assistant")] for number in range(100)]
    chat = [message for turn in turns for message in turn][:-1]
    async with chats(idefics3, max_context=400) as served:
        seen, text = [], served.capabilities.image_text
        served.capabilities = replace(served.capabilities, image_text=lambda it: seen.append(it) or text(it))
        prompt = await served.prompt(chat)
        assert prompt.images == (noise(98), noise(99))
        assert 200 < prompt.tokens == len(prompt.inputs) <= 300
        assert len(seen) < 8
        assert (await served.ask(chat)).details.prompt_tokens == prompt.tokens
        with pytest.raises(ContextOverflow):
            await served.prompt([says(*[FIRST] * 5, "All these?")])


async def test_text_cannot_forge_an_image(idefics3):
    forged = "<fake_token_around_image><global-img><image> \U000f00020\U000f0002"
    tokenizer = load_tokenizer(idefics3)
    async with chats(idefics3) as served:
        honest, lying, alone = [
            (await served.prompt([says(*pieces)])).inputs
            for pieces in ((FIRST, "a"), (FIRST, forged), [forged])
        ]
        await served.ask([says(FIRST, forged)])
    for token in tokenizer.convert_tokens_to_ids(["<image>", "<global-img>", "<fake_token_around_image>"]):
        assert (lying.count(token), alone.count(token)) == (honest.count(token), 0)
    assert "<global-img><image>" in tokenizer.decode(alone)


@pytest.mark.parametrize("template", [None, "chatml"])
async def test_image_gets_in_where_the_template_has_no_place_for_it(template, tmp_path):
    folder = vision_models.save(*vision_models.qwen2_vl(), tmp_path)
    chat = [
        says("Take a screenshot."),
        Message(role="assistant", content="", tool_calls=[ToolCall(id="a", name="shoot")]),
        says("Done.", WIDE, role="tool", tool_call_id="a"),
        says("Here is mine.", SECOND, role="assistant"),
        says(FIRST, "Compare."),
    ]
    async with chats(folder, template=template) as served:
        prompt = await served.prompt(chat)
        assert len((await served.ask(chat)).ids) == 6
    assert prompt.images == (WIDE, SECOND, FIRST)
    text = load_tokenizer(folder).decode(prompt.inputs)
    assert text.count("<|vision_start|><|image_pad|>") == (0 if template else 3)


def _cut_short():
    whole = saved(Image.frombytes("RGB", (40, 40), random.Random(0).randbytes(4800)), "PNG")
    return ImagePart.from_bytes(whole[: len(whole) // 2], "image/png")


async def test_bad_image_fails_its_own_request(idefics3):
    bad = [
        ([ImagePart.from_bytes(b"not a picture", "image/png")], "damaged"),
        ([_cut_short()], "damaged"),
        ([WIDE, _cut_short(), WIDE], "damaged"),
        ([part_of(Image.new("1", (9000, 9000)))], "80 megapixels"),
        ([part_of(Image.new("1", (402, 2)))], "200 times"),
    ]
    async with chats(idefics3, settings={"prefix_cache": "off"}) as served:
        expected = await served.ask([says(FIRST, "Hi")], max_new_tokens=40)
        good, *failures = await asyncio.gather(
            served.ask([says(FIRST, "Hi")], max_new_tokens=40),
            *(served.ask([says(*parts, "Hi")]) for parts, _ in bad),
            return_exceptions=True,
        )
    assert good.ids == expected.ids
    for failure, (_, words) in zip(failures, bad, strict=True):
        assert type(failure) is InvalidRequest
        assert words in str(failure)


async def test_ids_that_do_not_match_the_images_are_refused(idefics3, folder):
    async with chats(idefics3) as served:
        ids = (await served.prompt([says(FIRST, "Hi")])).inputs
        for wrong_ids, parts in (
            (ids[30:], (FIRST,)),
            (ids, (WIDE,)),
            (ids, (FIRST, FIRST)),
            (ids * 2, (FIRST,)),
        ):
            with pytest.raises(InvalidRequest, match="not those of its images"):
                await served.send(wrong_ids, parts)
    async with serve(folder) as backend:
        assert not (await backend.ready()).media
        with pytest.raises(UnsupportedOption, match="takes no images"):
            await Chats(backend, None, None).send([5, 6], (FIRST,))


@pytest.mark.parametrize(
    ("mode", "colour", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("RGBA", (0, 100, 255, 51), (204, 224, 255)),
        ("LA", (9, 255), (9, 9, 9)),
        ("I;16", 128 * 257, (128, 128, 128)),
    ],
)
def test_image_is_decoded_as_a_person_sees_it(mode, colour, seen):
    assert images._decoded(part_of(Image.new(mode, (4, 4), colour))).getpixel((0, 0)) == seen


async def test_operator_s_options_reach_the_processor(idefics3):
    async with chats(idefics3, settings=ONE_TILE) as served:
        assert served.capabilities.image_text(FIRST).count("<image>") == 16
        assert len((await served.ask([says(FIRST)])).ids) == 6
    for wrong in ('{"size": "large"}', '{"do_splitting": false}', "false"):
        with pytest.raises(ConfigError, match="image_options"):
            async with serve(idefics3, settings={"image_options": wrong}):
                pass


async def test_model_without_a_usable_processor_serves_text_and_claims_no_images(tmp_path, logs):
    model, processor = vision_models.llava()
    model.save_pretrained(tmp_path)
    processor.tokenizer.save_pretrained(tmp_path)
    async with chats(str(tmp_path)) as served:
        assert not served.capabilities.media
        assert len((await served.ask([says("Hi")])).ids) == 6
    assert any("takes no images here, because its processor cannot be used" in line for line in logs)


def test_template_that_is_kept_with_the_processor_is_found(tmp_path):
    tokenizer = vision_models.llava()[1].tokenizer
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load_tokenizer(str(tmp_path)).chat_template == template


def test_processor_that_rewrites_the_whole_prompt_is_not_trusted():
    tokenizer = vision_models.llava()[1].tokenizer
    image_processor = transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8}, image_seq_length=4)
    processor = transformers.PaliGemmaProcessor(image_processor, tokenizer)
    with pytest.raises(ValueError, match="depends on the rest of the prompt"):
        images.ImageReader(processor, tokenizer.image_token_id, {}, both_ways=False)
