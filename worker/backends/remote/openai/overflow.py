"""With no tokenizer, a server's refusal is what tells how many tokens can follow a prompt."""

import re

from worker.interface import ANSWER_SHARE, GenerateStreamRequest
from worker.protocol import Message

_CONTEXT = re.compile(r"(?:context length is |must be <= |max_model_len=)(\d{1,9})")
_PROMPT = re.compile(r"Given: (\d{1,9}) `inputs`")
_PROMPT_AND_BUDGET = re.compile(r"ou requested (?:a total of )?(\d{1,10})")


def smaller_budget(refusal: str, request: GenerateStreamRequest, budget: int) -> int | None:
    """The budget that fits in place of the one that was refused. `None` if the prompt has to shrink."""
    if not (found := _CONTEXT.search(refusal)):
        return None
    context = int(found[1])
    if found := _PROMPT.search(refusal):
        room = context - int(found[1])
    elif found := _PROMPT_AND_BUDGET.search(refusal):
        room = context - (int(found[1]) - budget)
    elif "cannot be greater" in refusal:
        room = context  # vLLM cuts any budget up to this one itself.
    else:
        return None
    turns = sum(isinstance(item, Message) and item.role == "user" for item in request.inputs)
    if turns > 1 and room + len(request.generated) < context / ANSWER_SHARE:
        return None
    return room if 0 < room < budget else None
