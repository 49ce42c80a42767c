"""Recognizes a field that decides what a result means, when it comes under a wrong name. No I/O.

An unknown field is usually a hint that a newer client has added, and is only listed. But a limit or a format
that is ignored for a slip in its name gives a wrong answer that looks right.
"""

# Each field under the names that the APIs have for it.
_DECISIVE_FIELDS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens"),
    ("response_format", "output_format", "text_format", "format"),
    ("output_config",),
    ("stop_sequences", "stop"),
    ("system", "instructions", "system_prompt"),
    ("tools", "functions"),
    ("tool_choice",),
    ("parameters", "input_schema"),
    ("tool_calls",),
    ("is_error",),
    ("previous_response_id",),
)
_MIN_TYPO_CHARS = 6
"""A shorter name is too often a letter away from a real one, as `stop` is from `top_a`."""
_MAX_NAME_CHARS = 32


def _variants(name: str) -> set[str]:
    """Forms of a name, of which two names share one if they differ in case, separators or a plural.

    Longer names also share one if a letter is missing, added, wrong or out of place.
    """
    letters = name.lower().replace("_", "").replace("-", "").strip()
    variants = {letters, letters.removesuffix("s")}
    if len(letters) >= _MIN_TYPO_CHARS:
        variants |= {letters[:index] + letters[index + 1 :] for index in range(len(letters))}
    return variants


_BY_VARIANT = {variant: names for names in _DECISIVE_FIELDS for name in names for variant in _variants(name)}


def names_meant_by(name: str) -> tuple[str, ...]:
    """All the names of the decisive field that an unknown name seems to mean. Empty for most."""
    if len(name) > _MAX_NAME_CHARS:
        return ()
    matches = _variants(name) & _BY_VARIANT.keys()
    return _BY_VARIANT[min(matches)] if matches else ()
