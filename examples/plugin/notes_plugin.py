"""Lets the model keep notes for each user."""

import re
import sqlite3
from pathlib import Path

from worker import CallContext, Refusal, ToolCall, ToolError, hook, tool


class Notes:
    def __init__(self, path: Path = Path("notes.db")) -> None:
        self.path = path

    def __enter__(self) -> None:
        # Each call runs on a thread of its own.
        self.db = sqlite3.connect(self.path, check_same_thread=False, isolation_level=None)
        self.db.execute("CREATE TABLE IF NOT EXISTS notes (id TEXT PRIMARY KEY, tenant, user, text)")

    def __exit__(self, *exc_info: object) -> None:
        self.db.close()

    @tool(idempotent=True)
    def remember(self, text: str, context: CallContext) -> str:
        """Save a note for later.

        Args:
            text: What to remember, in one sentence.
        """
        # A call has the same id on every worker, so running it again saves nothing twice.
        row = (context.call_id, context.tenant, context.user, text)
        self.db.execute("INSERT OR IGNORE INTO notes VALUES (?, ?, ?, ?)", row)
        return "Saved."

    @tool(idempotent=True)
    def recall(self, context: CallContext) -> list[str]:
        """All the notes that were saved."""
        query = "SELECT text FROM notes WHERE tenant = ? AND user IS ? ORDER BY rowid"
        if notes := [text for (text,) in self.db.execute(query, (context.tenant, context.user))]:
            return notes
        raise ToolError("There are no notes yet.")


@hook("before_call")
def keep_cards_out(call: ToolCall) -> None:
    if call.name == "remember" and re.search(r"(\d[ -]?){16}", str(call.arguments["text"])):
        raise Refusal("Card numbers are never saved.")
