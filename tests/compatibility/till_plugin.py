"""A tool for workers of any release, which writes down each call that it runs."""

import time
from pathlib import Path

from worker import CallContext, tool


class Till:
    """With `hangs`, a call never returns for the job whose metadata says `in_tool`."""

    def __init__(self, receipts: Path, hangs: bool = False):
        self.receipts, self.hangs = receipts, hangs

    @tool(timeout=300)
    def pay(self, amount: int, context: CallContext):
        with self.receipts.open("a") as file:
            file.write(f"{context.metadata.get('name')} {amount} {context.call_id}\n")
        if self.hangs and context.metadata.get("in_tool"):
            time.sleep(300)
        return f"Paid {amount}."
