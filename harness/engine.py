"""How the tests run the engine, and what they compare it with."""

import asyncio
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import torch

from harness.tiny_models import VOCABULARY
from worker.backends.base import BackendOptions
from worker.backends.local import LocalBackend
from worker.engine.sequence import Sequence
from worker.interface import GenerateStreamParameters, GenerateStreamRequest, StreamDetails


@asynccontextmanager
async def serve(model, *, audit=True, **options):
    """A loaded backend. On the way out, every sequence must be gone and every page accounted for."""
    options = {"device": "cpu", "dtype": "float32", "threads": 1} | options
    async with LocalBackend(BackendOptions(model=model, **options)) as backend:
        scheduler = engine_of(backend).scheduler
        yield backend
    if audit:
        assert scheduler.idle
        scheduler.audit()


def engine_of(backend):
    return backend._loaded[0].engine


def request(prompt, generated=(), *, unset=(), **parameters):
    parameters = {"do_sample": "seed" in parameters, "max_new_tokens": 12} | parameters
    return GenerateStreamRequest(
        inputs=prompt,
        parameters=GenerateStreamParameters(**parameters),
        generated=tuple(generated),
        unset=frozenset(unset),
    )


def sequence(tokens, *, prompt_length=None, new_tokens=100, **parameters):
    tokens = list(tokens)
    return Sequence(
        tokens=tokens,
        prompt_length=prompt_length or len(tokens),
        max_length=len(tokens) + new_tokens,
        parameters=request(tokens, **parameters).parameters.normalized(),
    )


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    prompt_tokens: tuple = ()
    details: StreamDetails | None = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(token.text for token in self.tokens if not token.special)


async def ask(backend, prompt, generated=(), *, started=None, **parameters):
    reply = Reply()
    async for response in backend.stream(request(prompt, generated, **parameters)):
        assert reply.details is None, "nothing follows the details"
        if response.prompt_tokens:
            assert not reply.tokens
            reply.prompt_tokens = response.prompt_tokens
        if response.token is not None:
            reply.tokens.append(response.token)
        reply.details = response.details
        if started:
            started.set()
    assert reply.details.generated_tokens == len(reply.tokens)
    return reply


async def ask_staggered(backend, prompts, **parameters):
    """Each request arrives once the one before it has a token, so prefill and decode share steps."""
    async with asyncio.TaskGroup() as group:
        tasks = []
        for prompt in prompts:
            started = asyncio.Event()
            tasks.append(group.create_task(ask(backend, prompt, started=started, **parameters)))
            await started.wait()
    return [task.result() for task in tasks]


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def generate(model, prompt, max_new_tokens=12, **options):
    """The ids of transformers' own greedy reply."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_new_tokens, **options
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
