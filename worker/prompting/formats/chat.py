"""Chat formats for models that bring no template of their own."""

from dataclasses import dataclass

FALLBACK_EOS = "<|endoftext|>"


@dataclass(frozen=True, kw_only=True)
class Format:
    """The markers that begin each role's turn, and the one that ends a turn."""

    system: str
    user: str
    assistant: str
    end: str | None
    """`None` stands for the tokenizer's EOS."""

    def markers(self, eos: str) -> list[str]:
        return [marker.strip() for marker in (self.system, self.user, self.assistant, self.end or eos)]

    def jinja(self, eos: str) -> str:
        starts = {"system": self.system, "user": self.user, "assistant": self.assistant}
        end = repr(self.end or eos)
        return (
            f"{{% for message in messages %}}{{{{ {starts!r}[message.role] + message.content + {end} }}}}"
            f"{{% endfor %}}{{{{ {self.assistant!r} }}}}"
        )


FORMATS = {
    "oasst": Format(system="<|system|>", user="<|prompter|>", assistant="<|assistant|>", end=None),
    "chatml": Format(
        system="<|im_start|>system\n",
        user="<|im_start|>user\n",
        assistant="<|im_start|>assistant\n",
        end="<|im_end|>\n",
    ),
}
