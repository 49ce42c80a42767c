"""The ways in which well-known models spell their reasoning and their calls.

Nothing here names a model to choose by. `detection` takes what reads a template's own rendering back.
"""

from worker.prompting.formats.calls import Arguments, CallSyntax, JsonCalls, PythonCalls, Tags
from worker.prompting.formats.responses import ThoughtSyntax

_ARGUMENTS = '{"argument_name": "value"}'
_CALL = f'{{"name": "tool_name", "arguments": {_ARGUMENTS}}}'
_BARE_PYTHON = ("^[ {name}( {word} =", "^[ {name}( ) ]", "^[ {name}( ) ,")


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS_BEGIN, _CALLS_END = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL_BEGIN, _CALL_END = _deepseek("tool call begin"), _deepseek("tool call end")
_SEPARATOR = _deepseek("tool sep")

HERMES = CallSyntax(
    name="hermes",
    opens=("<tool_call>",),
    body=JsonCalls(),
    closes=("</tool_call>",),
    example=f"<tool_call>\n{_CALL}\n</tool_call>",
)

_CALL_SYNTAXES = (
    HERMES,
    CallSyntax(
        name="qwen-xml",
        section=("<tool_call>",),
        opens=("<function={name}>",),
        body=Tags("<parameter={key}>", "</parameter>", is_padded=True),
        closes=("</function>", "</tool_call>"),
        example="<tool_call>\n<function=tool_name>\n<parameter=argument_name>\nvalue\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    CallSyntax(
        name="glm",
        section=("<tool_call>",),
        opens=("<tool_call> {name}",),
        body=Tags("<arg_key>{key}</arg_key> <arg_value>", "</arg_value>"),
        closes=("</tool_call>",),
        example="<tool_call>tool_name\n<arg_key>argument_name</arg_key>\n<arg_value>value</arg_value>\n"
        "</tool_call>",
    ),
    CallSyntax(
        name="llama3",
        opens=("<|python_tag|>",),
        bare=tuple(
            f'^{bracket}{{ {kind}"name" : "{{name}}" , "{key}" :'
            for bracket in ("", "[ ")
            for kind in ("", '"type" : "function" , ', '"type" : "function" , "function" : { ')
            for key in ("parameters", "arguments")
        ),
        body=JsonCalls(),
        example=f'{{"name": "tool_name", "parameters": {_ARGUMENTS}}}',
    ),
    CallSyntax(
        name="mistral-json", opens=("[TOOL_CALLS]",), body=JsonCalls(), example=f"[TOOL_CALLS][{_CALL}]"
    ),
    CallSyntax(
        name="mistral",
        section=("[TOOL_CALLS]",),
        opens=("[TOOL_CALLS] {name} [CALL_ID]{word} [ARGS]", "[TOOL_CALLS] {name} [ARGS]"),
        body=Arguments(),
        example=f"[TOOL_CALLS]tool_name[ARGS]{_ARGUMENTS}",
    ),
    CallSyntax(
        name="harmony",
        section=("<|channel|>{word} to=", "^to=functions."),
        opens=tuple(
            f"{start}to={space}{{name}}...<|message|>"
            for start in ("<|channel|>{word} ", "^")
            for space in ("functions.", "")
        ),
        body=Arguments(),
        closes=("<|call|>",),
        example="<|channel|>commentary to=functions.tool_name <|constrain|>json"
        f"<|message|>{_ARGUMENTS}<|call|>",
    ),
    CallSyntax(
        name="deepseek-v3",
        section=(_CALLS_BEGIN, _CALL_BEGIN),
        opens=(f"{_CALL_BEGIN} function {_SEPARATOR} {{name}} ```json",),
        body=Arguments(),
        closes=(_CALL_END,),
        example=f"{_CALLS_BEGIN}{_CALL_BEGIN}function{_SEPARATOR}tool_name\n```json\n{_ARGUMENTS}\n```"
        f"{_CALL_END}{_CALLS_END}",
    ),
    CallSyntax(
        name="deepseek-v3.1",
        section=(_CALLS_BEGIN, _CALL_BEGIN),
        opens=(f"{_CALL_BEGIN} {{name}} {_SEPARATOR}",),
        body=Arguments(),
        closes=(_CALL_END,),
        example=f"{_CALLS_BEGIN}{_CALL_BEGIN}tool_name{_SEPARATOR}{_ARGUMENTS}{_CALL_END}{_CALLS_END}",
    ),
    CallSyntax(
        name="kimi",
        section=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        opens=tuple(
            f"<|tool_call_begin|> {space}{{name}}:{{word}} <|tool_call_argument_begin|>"
            for space in ("functions.", "")
        ),
        body=Arguments(),
        closes=("<|tool_call_end|>",),
        example="<|tool_calls_section_begin|><|tool_call_begin|>functions.tool_name:0"
        f"<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    CallSyntax(
        name="gemma4",
        section=("<|tool_call>",),
        opens=("<|tool_call> call:{name}",),
        body=Arguments(is_json=False),
        closes=("<tool_call|>",),
        example='<|tool_call>call:tool_name{argument_name:<|"|>value<|"|>}<tool_call|>',
    ),
    CallSyntax(name="granite", opens=("<|tool_call|>",), body=JsonCalls(), example=f"<|tool_call|>[{_CALL}]"),
    CallSyntax(
        name="command-r",
        opens=("<|START_ACTION|>",),
        body=JsonCalls(),
        closes=("<|END_ACTION|>",),
        example=f'<|START_ACTION|>[{{"tool_name": "tool_name", "parameters": {_ARGUMENTS}}}]<|END_ACTION|>',
    ),
    CallSyntax(
        name="pythonic",
        opens=("<|python_start|>",),
        bare=_BARE_PYTHON,
        body=PythonCalls(),
        closes=("<|python_end|>",),
        example='[tool_name(argument_name="value")]',
    ),
    CallSyntax(
        name="lfm2",
        opens=("<|tool_call_start|>",),
        bare=_BARE_PYTHON,
        telltales=("List of tools: ",),
        body=PythonCalls(),
        closes=("<|tool_call_end|>",),
        example='<|tool_call_start|>[tool_name(argument_name="value")]<|tool_call_end|>',
    ),
)

_THOUGHT_SYNTAXES = (
    ThoughtSyntax(
        name="think",
        opens="<think>",
        closes="</think>",
        after="\n\n",
        telltales=("<think>", "</think>"),
        wrapper=("^<response>", "</response>", "^<answer>", "</answer>"),
    ),
    ThoughtSyntax(name="mistral-think", opens="[THINK]", closes="[/THINK]", telltales=("[THINK]",)),
    ThoughtSyntax(
        name="harmony-analysis",
        opens="<|channel|>analysis<|message|>",
        closes="<|end|>",
        after="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        skips=(
            *("<|start|>assistant", "<|channel|>final...<|message|>", "<|channel|>{word} <|message|>"),
            *("<|end|>", "<|return|>"),
        ),
        telltales=("<|channel|>analysis",),
        always_calls=True,
    ),
    ThoughtSyntax(
        name="gemma4-thought", opens="<|channel>thought\n", closes="<channel|>", telltales=("<|channel>",)
    ),
    ThoughtSyntax(
        name="command-r-thinking",
        opens="<|START_THINKING|>",
        closes="<|END_THINKING|>",
        answer="<|START_RESPONSE|>",
        skips=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        telltales=("<|START_THINKING|>",),
    ),
    ThoughtSyntax(
        name="apertus",
        opens="<|inner_prefix|>",
        closes="<|inner_suffix|>",
        telltales=("<|inner_prefix|>",),
        holds_calls=True,
    ),
    ThoughtSyntax(
        name="apriel",
        opens="Here are my reasoning steps:\n",
        closes="[BEGIN FINAL RESPONSE]",
        after="\n",
        skips=("[END FINAL RESPONSE]",),
        telltales=("[BEGIN FINAL RESPONSE]",),
    ),
)

CALL_SYNTAXES = {syntax.name: syntax for syntax in _CALL_SYNTAXES}
THOUGHT_SYNTAXES = {syntax.name: syntax for syntax in _THOUGHT_SYNTAXES}
