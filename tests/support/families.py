"""Small chat templates, one for each way in which models spell thoughts and calls, and models to match.

A family's `call` is a piece of Jinja. Its template shows earlier calls with it, and `writes` makes what its
model would write.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from jinja2 import Environment

from worker.interface import Token
from worker.prompting.template import ChatTemplate

_JINJA = Environment()
_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
_TEXT = "{{ value if value is string else value | tojson }}"
_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_GEMMA_VALUE = (
    '{% macro show(it) %}{% if it is string %}<|"|>{{ it }}<|"|>{% elif it is mapping %}{{ "{" }}'
    '{% for key, value in it.items() %}{{ key }}:{{ show(value) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif it is iterable %}[{% for value in it %}{{ show(value) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ it | tojson }}{% endif %}{% endmacro %}"
)
_PYTHON = (
    "{{ name }}({% for key, value in arguments.items() %}{{ key }}={{ '%r' % (value,) }}"
    "{{ ', ' if not loop.last }}{% endfor %})"
)
MARKER = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")


def template_of(source, tokenizer=None, response_choice=None):
    with TemporaryDirectory() as folder:
        path = Path(folder, "template.jinja")
        path.write_text(source)
        return ChatTemplate(tokenizer, str(path), response_choice)


def _bars(text):
    """DeepSeek's markers, which have wide bars and low blocks."""
    return re.sub(r"<\|([a-z ]+)\|>", lambda tag: "<\uff5c" + tag[1].replace(" ", "\u2581") + "\uff5c>", text)


def _each_argument(text):
    return "{% for key, value in arguments.items() %}" + text + "{% endfor %}"


@dataclass(frozen=True, kw_only=True)
class Family:
    call: str
    before: str = ""
    between: str = ""
    after: str = ""
    thought: tuple = ("", "")
    opens_thought: bool = False
    """The prompt ends in the thought's opening, unless thinking is turned off."""
    answer: tuple = ("", "")
    has_text_before_calls: bool = True

    @property
    def _calls(self):
        return (
            f"{{{{ {self.before!r} }}}}{{% for call in calls %}}{{{{ {self.between!r} if not loop.first }}}}"
            "{% set name, arguments = call.function.name, call.function.arguments %}"
            f"{self.call}{{% endfor %}}{{{{ {self.after!r} }}}}"
        )

    @property
    def source(self):
        opens, closes = self.thought
        thinking = f"{{{{ {opens!r} + m.reasoning_content + {closes!r} if m.reasoning_content }}}}"
        opening = f"{{{{ {opens + closes!r} if enable_thinking is false else {opens!r} }}}}"
        return (
            "{% if tools %}<|role|>tools{{ '\\n' }}{{ tools | tojson }}<|over|>{% endif %}"
            "{% for m in messages %}<|role|>{{ m.role + '\\n' }}"
            + (thinking if opens else "")
            + f"{{% if m.tool_calls %}}{{{{ m.content }}}}{{% set calls = m.tool_calls %}}{self._calls}"
            f"{{% elif m.role == 'assistant' %}}{{{{ {self.answer[0]!r} + m.content + {self.answer[1]!r} }}}}"
            "{% else %}{{ m.content }}{% endif %}<|over|>{% endfor %}"
            "{% if add_generation_prompt %}<|role|>assistant{{ '\\n' }}"
            + (opening if self.opens_thought else "")
            + "{% endif %}"
        )

    @cached_property
    def template(self):
        return template_of(self.source)

    def writes(self, text="", *calls, thought=None):
        """A turn with this text, and then these calls, each a name and arguments."""
        opens, closes = self.thought
        if self.opens_thought:
            thinking = (thought or "") + closes
        else:
            thinking = opens + thought + closes if thought and opens else ""
        if not calls:
            return thinking + self.answer[0] + text + self.answer[1]
        listed = [{"id": "a1b2c3d4e", "function": {"name": name, "arguments": it}} for name, it in calls]
        return thinking + text + self._written_calls.render(calls=listed)

    @cached_property
    def _written_calls(self):
        return _JINJA.from_string(self._calls)


THINK = ("<think>\n", "\n</think>\n\n")
FAMILIES = {
    "think+hermes": Family(call=f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n", thought=THINK),
    "think+qwen-xml": Family(
        call="<tool_call>\n<function={{ name }}>{{ '\\n' }}"
        + _each_argument(f"<parameter={{{{ key }}}}>\n{_TEXT}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        thought=THINK,
        opens_thought=True,
    ),
    "think+glm": Family(
        call="<tool_call>{{ name }}"
        + _each_argument(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_TEXT}</arg_value>\n")
        + "</tool_call>",
        thought=("\n<think>", "</think>\n"),
    ),
    "llama3": Family(
        call=_OBJECT.replace('"arguments"', '"parameters"'), between="; ", has_text_before_calls=False
    ),
    "mistral-json": Family(call=_OBJECT, before="[TOOL_CALLS][", between=", ", after="]"),
    "mistral": Family(call="[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]{{ arguments | tojson }}"),
    "mistral-think+mistral": Family(
        call="[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}", thought=("[THINK]", "[/THINK]")
    ),
    "harmony-analysis+harmony": Family(
        call="<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>"
        "{{ arguments | tojson }}",
        between="<|call|><|start|>assistant",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer=("<|channel|>final<|message|>", ""),
    ),
    "think+deepseek-v3": Family(
        call=_bars(
            "<|tool call begin|>function<|tool sep|>{{ name }}\n```json\n{{ arguments | tojson }}\n```"
            "<|tool call end|>"
        ),
        before=_bars("<|tool calls begin|>"),
        between="\n",
        after=_bars("<|tool calls end|>"),
        thought=THINK,
        opens_thought=True,
    ),
    "deepseek-v3.1": Family(
        call=_bars("<|tool call begin|>{{ name }}<|tool sep|>{{ arguments | tojson }}<|tool call end|>"),
        before=_bars("<|tool calls begin|>"),
        after=_bars("<|tool calls end|>"),
    ),
    "kimi": Family(
        call="<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ arguments | tojson }}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "gemma4-thought+gemma4": Family(
        call=_GEMMA_VALUE + "<|tool_call>call:{{ name }}{{ show(arguments) }}<tool_call|>",
        thought=("<|channel>thought\n", "\n<channel|>"),
    ),
    "granite": Family(call=_OBJECT, before="<|tool_call|>[", between=", ", after="]"),
    "command-r-thinking+command-r": Family(
        call='{"tool_call_id": "0", "tool_name": "{{ name }}", "parameters": {{ arguments | tojson }}}',
        before="<|START_ACTION|>[\n",
        between=",\n",
        after="\n]<|END_ACTION|>",
        thought=("<|START_THINKING|>", "<|END_THINKING|>"),
        answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    "lfm2": Family(call=_PYTHON, before="<|tool_call_start|>[", between=", ", after="]<|tool_call_end|>"),
    "pythonic": Family(call=_PYTHON, before="[", between=", ", after="]", has_text_before_calls=False),
}
"""By the name of the format that has to be found."""

UNKNOWN_FAMILIES = {
    "unknown JSON": Family(call=_OBJECT, before="<USE>[", between=", ", after="]</USE>"),
    "unknown arguments": Family(
        call="<|ask|>{{ call.id }}<|who|>{{ name }}<|with|>{{ arguments | tojson }}<|asked|>",
        thought=("<|muse|>", "<|mused|>"),
        answer=("<|say|>", "<|said|>"),
    ),
    "unknown tags": Family(
        call='<use tool="{{ name }}">'
        + _each_argument(f'\n<set name="{{{{ key }}}}" text="{{{{ value is string }}}}">{_TEXT}</set>')
        + "\n</use>\n",
        before="<uses>\n",
        after="</uses>",
        thought=("<ponder>", "</ponder>"),
        opens_thought=True,
    ),
    "unknown Python": Family(call=_PYTHON, before="<run>", between="\n", after="</run>"),
}
"""Made up, so that their formats have to be inferred."""
ALL_FAMILIES = FAMILIES | UNKNOWN_FAMILIES
THINKING_FAMILIES = {name: family for name, family in ALL_FAMILIES.items() if family.thought[0]}


def cut(text, random, *, special=False):
    """The text as tokens of any length. With `special`, each marker is a special token."""
    tokens = []
    for index, piece in enumerate(re.split(f"({MARKER.pattern})", text) if special else [text]):
        if index % 2:
            tokens.append(Token(text=piece, special=True))
        while piece and not index % 2:
            length = random.randint(1, 9)
            tokens.append(Token(text=piece[:length]))
            piece = piece[length:]
    return tokens
