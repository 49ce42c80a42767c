"""Answers a job that asks only for the length of its prompt."""

from worker.errors import UnsupportedOption
from worker.interface import Capabilities
from worker.prompting.prompt import PromptRequest
from worker.prompting.prompter import Prompter
from worker.protocol import Usage, media_in


async def count_prompt(prompter: Prompter, wanted: PromptRequest, capabilities: Capabilities) -> Usage:
    """The tokens of the whole prompt, whether or not it fits the model. The backend is not asked.

    Raises `UnsupportedOption` where only the backend could know, and `ContextOverflow`.
    """
    if not prompter.can_count:
        raise UnsupportedOption("This model's workers cannot count tokens, because they have no tokenizer.")
    if capabilities.input != "ids" and media_in(wanted.input):
        raise UnsupportedOption(
            "only the model's server can count the tokens of images and files", field="input"
        )
    prompt = await prompter.build_whole(wanted, capabilities)
    return Usage(prompt.tokens, estimated=not prompt.is_counted)
