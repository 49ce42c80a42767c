"""What holds for TGI on both of its APIs, the native one and OpenAI's."""

from worker.backends.remote.errors import COMMON_WORDING

TGI_WORDING = (
    *COMMON_WORDING,
    # Its OpenAI routes put the status 422 on every failure, so only the words tell them apart.
    r"(?-i:^(?P<refusal>Input validation|Template|Missing|Tool))",
    r"(?P<overflow>`inputs`.*tokens)",
    r"must be <= (?P<context>\d{1,9})\. Given: (?P<prompt>\d{1,9}) `inputs`",
)


def within_tgi_range(mass: float) -> float:
    """TGI reads a probability mass as a 32-bit float, and refuses one that rounds to 0 or 1."""
    return min(max(mass, 1e-30), 0.9999999)
