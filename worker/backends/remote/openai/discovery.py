"""Works out, from what an OpenAI-compatible server says of itself, which model it has. No I/O."""

from worker.backends.remote.openai.dialect import Dialect
from worker.backends.remote.values import Json
from worker.errors import BackendUnavailable

# The facts that tell two models apart when a server gives them the same name.
_IDENTIFYING = ("id", "root", "model_id", "model_path", "model_name", "n_params", "n_vocab")


def choose_model(models: list[Json], wanted: str | None, dialect: Dialect) -> Json | None:
    """The entry of the model to ask for. One that the server does not list is marked `unlisted`."""
    for field in ("id", "root") if wanted else ():
        for model in models:
            if model.get(field) in (wanted, f"{wanted}:latest"):
                return model
    if len(models) == 1 and (dialect.one_model or not wanted):
        return models[0]
    if (wanted and not dialect.lists_every_model) or (dialect.one_model and not models):
        return {"id": wanted or "default", "unlisted": True}
    return None


def find_model(models: list[Json], chosen: Json) -> Json:
    """The current entry of the chosen model. If that has left the list, the entry of another model."""
    if "unlisted" in chosen:
        return chosen
    if not models:
        raise BackendUnavailable("The model server no longer lists its model.")
    return next((model for model in models if model["id"] == chosen["id"]), models[0])


def fingerprint(listed: Json, facts: Json) -> str:
    """What names the model, from its entry in the list and from all else that the server says."""
    # llama.cpp's router says more about a model while that is loaded, which makes it no other model.
    identity = listed if facts.get("role") == "router" else facts
    names = dict.fromkeys(str(identity[name]) for name in _IDENTIFYING if identity.get(name))
    return f"openai:{' '.join(names)}"
