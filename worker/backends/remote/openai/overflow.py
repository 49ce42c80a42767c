"""Reads from a server's refusal how many tokens can follow a prompt. With no tokenizer, nothing else says."""

from worker.interface import ANSWER_SHARE, GenerateStreamRequest
from worker.protocol import Message


def smaller_budget(meant: dict[str, str], request: GenerateStreamRequest, budget: int) -> int | None:
    """The budget that fits in place of the one that was refused. `None` if the prompt has to shrink.

    `meant` holds the `meanings` of the refusal.
    """
    match {name: int(text) for name, text in meant.items() if text.isdecimal()}:
        case {"context": context, "prompt": prompt}:
            room = context - prompt
        case {"context": context, "total": total}:
            room = context - (total - budget)
        case {"room": room}:
            context = room
        case _:
            return None
    turns = sum(isinstance(item, Message) and item.role == "user" for item in request.inputs)
    if turns > 1 and room + len(request.generated) < context / ANSWER_SHARE:
        return None
    return room if 0 < room < budget else None
