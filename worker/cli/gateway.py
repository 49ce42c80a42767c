"""`chat-worker gateway`."""

import typer


def register(app: typer.Typer) -> None:
    pass
