"""A plugin that writes down each step that it takes, and can be held at one."""

import json
import os
import time
from pathlib import Path

from worker import CallContext, Message, hook, tool


class Ledger:
    """With `holds`, a job waits at the step that its metadata names, until the file `go-STEP` exists."""

    def __init__(self, folder: Path, holds: bool = False):
        self.folder, self.holds = folder, holds

    def __enter__(self): ...

    def __exit__(self, *exc_info):
        (self.folder / f"torn-down-{os.getpid()}").touch()

    def step(self, name, job, call_id=None):
        with (self.folder / job.metadata["case"]).open("a") as file:
            file.write(json.dumps({"step": name, "pid": os.getpid(), "call_id": call_id}) + "\n")
        while self.holds and job.metadata["hold"] == name and not (self.folder / f"go-{name}").exists():
            time.sleep(0.01)

    @hook("before_prompt")
    def retrieve(self, input, request):
        self.step("retrieve", request)
        return [Message(role="system", content=f"Found by {os.getpid()}."), *input]

    @hook
    def before_prompt(self, request):
        self.step("before_prompt", request)

    @hook
    def before_call(self, context):
        self.step("before_call", context)

    @tool(timeout=300)
    def pay(self, context: CallContext):
        self.step("start", context, context.call_id)
        self.step("effect", context, context.call_id)
        return "Paid."

    @tool(timeout=300, idempotent=True)
    def pay_once(self, context: CallContext):
        return self.pay(context)

    @hook
    def after_call(self, context):
        self.step("after_call", context)

    @hook
    def on_text(self, request):
        self.step("on_text", request)
