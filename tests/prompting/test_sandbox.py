"""Templates render as they do in transformers, and no argument makes one costly."""

import gc
import subprocess
import sys
from contextlib import nullcontext
from datetime import datetime

import pytest

from harness.models import SMOLLM
from harness.processes import ROOT
from tests.support import tokenizers
from tests.support.families import FAMILIES, template_of
from tests.support.replies import Script, answer, request
from worker.errors import ConfigError
from worker.prompting import sandbox
from worker.protocol import Message

HI = [Message(role="user", content="Hi")]
ECHO = "{{ messages[0].content }}"


def test_a_template_renders_as_transformers_renders_it():
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') }}\n  {% for m in messages %}\n    {% generation %}\n"
        "{{ {'b': '<é>', 'a': [m.content]} | tojson(indent=2) }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ tools is none }}{{ 'a\nb' | indent(2) | replace('a', 'c') }}"
    )
    tokenizer = tokenizers.plain(SMOLLM)
    theirs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], chat_template=source, tokenize=False
    )
    assert template_of(source, tokenizer).text(HI) == theirs
    assert template_of(source).text(HI) == theirs.removeprefix(tokenizer.bos_token)
    assert str(datetime.now().year) in theirs


def test_without_a_tokenizer_neither_transformers_nor_torch_is_imported():
    program = (
        "import sys; from tests.support.families import FAMILIES; FAMILIES['think+hermes'].template;"
        "sys.exit('transformers' in sys.modules or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize("fault", ["{% if %}", "{{ 1 / 0 }}", "{{ nothing() }}", "{{ 1 | nothing }}"])
def test_a_template_that_cannot_render_is_refused_with_its_line(fault):
    with pytest.raises(ConfigError, match=r"\(line 3\)\. Give another --chat-template"):
        template_of(f"{ECHO}\n\n{fault}")


def test_a_template_that_leaves_out_the_user_is_refused():
    with pytest.raises(ConfigError, match="leaves out the user's message"):
        template_of("Hello")


@pytest.mark.parametrize(
    ("use", "value"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}", 100_000),
        ("{% for a in n %}{% for b in n %}{% for c in n %}{% endfor %}{% endfor %}{% endfor %}", [0] * 9000),
        ("{% for a in n %}{{ n }}{% endfor %}", "x" * 60_000),
        ("{{ '-' * n }}", 10**12),
        ("{{ 'a'.ljust(n) }}", 10**12),
        ("{{ 9 ** n }}", 10**12),
        ("{{ n.replace('x', n) }}", "x" * 60_000),
        (
            "{% set it = namespace(a='x') %}{% for _ in range(n) %}{% set it.a = it.a ~ it.a %}{% endfor %}",
            60,
        ),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(n) }}", 60),
    ],
    ids=range(9),
)
async def test_an_argument_that_makes_rendering_costly_is_refused(use, value):
    template = template_of(f"{ECHO}{{% if n %}}{use}{{% endif %}}")
    final = (await answer(request(chat_template_kwargs={"n": value}), Script([]), template=template)).final
    assert (final.code, final.field) == ("invalid_request", "chat_template_kwargs")


def test_an_argument_cannot_replace_what_the_worker_gives_a_template():
    template = template_of(
        ECHO + "{{ eos_token }}{{ tools }}{{ range(1) | list }}{{ [1] | tojson(indent=n or 1) | length }}"
    )
    arguments = dict.fromkeys(("messages", "eos_token", "tools", "range"), "forged") | {"n": 10**12}
    assert template.text(HI, (), arguments) == "Hi<|endoftext|>None[0]21"


SWITCHED = FAMILIES["think+qwen-xml"].source
OFF_BY_DEFAULT = ECHO + "{{ '<think>' if thinking else '<think></think>' }}"
LEVELS = ECHO + "{{ raise_exception('No') if reasoning_effort == 'most' }}[{{ reasoning_effort }}]</think>."


@pytest.mark.parametrize(
    ("source", "options", "ending", "dropped"),
    [
        (SWITCHED, {}, "<think>\n", ()),
        (SWITCHED, {"reasoning_effort": "none"}, "</think>\n\n", ()),
        (SWITCHED, {"chat_template_kwargs": {"enable_thinking": False}}, "</think>\n\n", ()),
        (
            SWITCHED,
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "<think>\n",
            (),
        ),
        (SWITCHED, {"reasoning_effort": "low"}, "<think>\n", ("reasoning_effort",)),
        (SWITCHED, {"chat_template_kwargs": {"colour": 1}}, "<think>\n", ("chat_template_kwargs",)),
        (OFF_BY_DEFAULT, {"reasoning_effort": "high"}, "Hi<think>", ()),
        (LEVELS, {"reasoning_effort": "high"}, "[high]</think>.", ()),
        (LEVELS, {"reasoning_effort": "none"}, "[low]</think>.", ("reasoning_effort",)),
        (LEVELS, {"reasoning_effort": "most"}, "[]</think>.", ("reasoning_effort",)),
        (ECHO + "<think>", {"reasoning_effort": "none"}, "<think>", ("reasoning_effort",)),
        (ECHO, {"reasoning_effort": "none"}, "Hi", ()),
        (ECHO, {"reasoning_effort": "high"}, "Hi", ("reasoning_effort",)),
    ],
    ids=range(13),
)
async def test_thinking_options_reach_the_template_or_are_named_as_dropped(source, options, ending, dropped):
    backend = Script(["ok"])
    final = (await answer(request(**options), backend, template=template_of(source))).final
    assert (backend.requests[0].inputs[-len(ending) :], final.dropped_options) == (ending, dropped)


@pytest.mark.parametrize("collects", [True, False])
def test_a_pass_of_the_garbage_collector_does_not_count_against_a_template(collects, monkeypatch):
    pauses, now = [60], [0]

    def pause():
        if collects:
            gc.collect()
        now[0] += pauses.pop() if pauses else 0
        return ""

    monkeypatch.setattr(sandbox, "thread_time", lambda: now[0])
    program = sandbox.Program("{{ pause() }}{% for message in messages %}{{ message }}{% endfor %}")
    with nullcontext() if collects else pytest.raises(sandbox.TooCostly):
        assert program.render({"messages": ["Hi"], "tools": None, "pause": pause}) == "Hi"
