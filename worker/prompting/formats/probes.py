"""Renders small made-up chats, to learn from the result what a template does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from worker.prompting.formats.notation import TAG
from worker.prompting.renderer import Renderer
from worker.prompting.sandbox import RenderError, TooCostly
from worker.protocol import JsonObject, Message, ToolCall, ToolDefinition

# Words that no template has of its own.
QUESTION, ANSWER, THOUGHT = "Zqquestion", "Zqanswer", "Zqthought"
CALL = ToolCall(id="Zq1234567", name="zq_tool", arguments={"zq_first": "Zqtext", "zq_second": 73519})
TOOL = ToolDefinition(
    name=CALL.name,
    description="Zqdescription",
    parameters={
        "type": "object",
        "properties": {
            "zq_first": {"type": "string", "description": "One."},
            "zq_second": {"type": "integer", "description": "Another."},
        },
        "required": ["zq_first"],
    },
)
ASKING = Message(role="user", content=QUESTION)
ANSWERING = Message(role="assistant", content=ANSWER)
CALLING = Message(role="assistant", content="", tool_calls=[CALL])
RESULT = Message(role="tool", content="Zqresult", tool_call_id=CALL.id)

_ATOM = re.compile(rf"\s*(?:{TAG}|\w+|\S)")


@dataclass(frozen=True)
class Prober:
    """Renders probes through one template. A chat that the template refuses comes out as no text."""

    renderer: Renderer

    def render(
        self,
        chat: Sequence[Message],
        *,
        with_tool: bool = False,
        arguments: JsonObject | None = None,
        generation_prompt: bool = True,
    ) -> str:
        tools = [TOOL] if with_tool else []
        try:
            return self.renderer.render(chat, tools, arguments, generation_prompt=generation_prompt)
        except TooCostly:
            raise
        except RenderError:
            return ""

    def after_question(self, *turns: Message, with_tool: bool = False) -> str:
        """All that follows the user's words, where these turns end the chat."""
        text = self.render([ASKING, *turns], with_tool=with_tool, generation_prompt=False)
        return text.rpartition(QUESTION)[2]

    def written_by_model(self, turn: Message) -> str:
        """A turn as the model writes it, which is without what the prompt has written for it."""
        prompt = self.render([ASKING], with_tool=True).rpartition(QUESTION)[2]
        text = self.after_question(turn, with_tool=True)
        return text[len(shared_start(text, prompt)) :]

    @cached_property
    def generation_prompt(self) -> str:
        """What the template adds to a chat so that the model answers it."""
        text = self.render([ASKING]).rpartition(QUESTION)[2]
        return text[len(shared_start(text, self.after_question())) :].strip()


def shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too, white space aside. It never ends inside a tag or a word."""
    pairs = zip(_ATOM.findall(text), _ATOM.findall(other), strict=False)
    return "".join(own for own, _ in takewhile(lambda pair: pair[0].strip() == pair[1].strip(), pairs))
