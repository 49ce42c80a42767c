"""MCP's `input_required`, as a tool's questions. No I/O."""

from typing import Self

from mcp import types
from pydantic import BaseModel, Field, JsonValue, ValidationError

from worker.errors import ToolError
from worker.plugins.base import CallContext, Question
from worker.protocol import JsonObject


class _Form(BaseModel):
    """One thing that a server asks, and the answer once there is one."""

    key: str
    message: str
    requested: JsonObject
    answer: JsonValue = None


class Exchange(BaseModel):
    """What a server has asked in one call. It travels as the question's `state`, so any worker can go on.

    A server may ask several things at once. The user gets them one by one, and the server all the answers.
    """

    request_state: str | None = None
    forms: list[_Form] = []
    """What the server asked last."""
    earlier: list[_Form] = []
    """What it asked before that."""
    reusable: list[_Form] = Field([], exclude=True)
    """After `start_over`, the answers that have not been sent again."""

    @classmethod
    def resume(cls, context: CallContext) -> Self:
        """The exchange of this call so far, with the answer that has just come."""
        if not context.answers:
            return cls()
        exchange = cls.model_validate_json(context.state)
        exchange._unanswered[0].answer = context.answers[-1]
        return exchange

    def question(self) -> Question | None:
        """What to ask the user next, or `None` if it is the server's turn."""
        for form in self._unanswered:
            return Question(form.message, form.requested, self.model_dump_json())
        return None

    def responses(self) -> types.InputResponses | None:
        try:
            return {
                form.key: types.ElicitResult.model_validate({"action": "accept", "content": form.answer})
                for form in self.forms
            } or None
        except ValidationError:
            raise ToolError(
                "The user's answer is not a flat object, so the tool's server cannot take it."
            ) from None

    def take(self, result: types.InputRequiredResult) -> None:
        """Note what the server asks now. Raises `ToolError` for something that is not a form."""
        self.earlier += self.forms
        self.request_state, self.forms = result.request_state, []
        for key, request in (result.input_requests or {}).items():
            if not isinstance(asked := request.params, types.ElicitRequestFormParams):
                raise ToolError(f"The tool's server needs {request.method} of a kind that is not supported.")
            form = _Form(key=key, message=asked.message, requested=asked.requested_schema)
            for old in self.reusable:
                if (old.message, old.requested) == (form.message, form.requested):
                    form.answer = old.answer
                    self.reusable.remove(old)
                    break
            self.forms.append(form)

    def start_over(self) -> None:
        """Forget a state that the server no longer accepts. An answer stands if its question comes again."""
        self.reusable = self.earlier + self.forms
        self.request_state, self.forms, self.earlier = None, [], []

    @property
    def _unanswered(self) -> list[_Form]:
        return [form for form in self.forms if form.answer is None]
