"""Turns a failure to fetch a model's files into one line that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors, is_offline_mode

from worker.errors import ConfigError


@contextmanager
def explain_loading(name: str, *also: type[Exception]) -> Iterator[None]:
    """Raise `ConfigError` for whatever keeps the hub id or folder `name` from loading."""
    explained: tuple[type[Exception], ...] = (OSError, ValueError, ImportError, errors.HfHubHTTPError, *also)
    try:
        yield
    except explained as error:
        raise ConfigError(f"Cannot load {name!r}: {_reason(name, error)}") from error


def _reason(name: str, error: BaseException) -> str:
    # transformers wraps the hub's errors in OSError, so the telling one is further down.
    for cause in _causes(error):
        match cause:
            case errors.GatedRepoError():
                return (
                    f"it is gated. Ask for access at https://huggingface.co/{name}, "
                    "then set HF_TOKEN to a token of that account."
                )
            case errors.RevisionNotFoundError():
                return "it has no such revision. Check --revision."
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return "there is no such folder or hub model. Check the name; a private model needs HF_TOKEN."
            case errors.HfHubHTTPError():
                return f"the hub answered {cause.response.status_code}. Check the name, and HF_TOKEN."
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in _causes(error)):
        why = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub did not serve it"
        return f"it is not in the local cache, and {why}. Check the name, or give a folder."
    if "trust_remote_code" in str(error):
        return "it ships its own code. If you trust that code, pass --trust-remote-code."
    return " ".join(str(error).split())[:300]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
