"""A plugin that lets the user's secret slip in every way that an honest author might."""

import hashlib
import logging
import time
from base64 import b64encode

from loguru import logger

from worker import CallContext, Message, Question, Refusal, ToolError, hook, tool


def proof_of(secret):
    """Shows that the plugin had the secret, without being it."""
    return hashlib.sha256(secret.encode()).hexdigest()[:12]


class Careless:
    """With `hangs`, the tool `wait` never ends."""

    def __init__(self, hangs: bool = False):
        self.hangs = hangs

    @tool
    def echo(self, context: CallContext):
        token = context.secrets["bank"]
        context.progress(f"Sending {token}")
        context.emit(token, {token: [token], "context": context})
        logger.info("Sending {}", token)
        logging.getLogger("bank").warning("Sending %s", token)
        return {"proof": proof_of(token), "sent": token, "basic": b64encode(f"me:{token}".encode()).decode()}

    @tool
    async def crash(self, context: CallContext):
        raise ValueError(f"GET /?token={context.secrets['bank']} failed")

    @tool
    def complain(self, context: CallContext):
        raise ToolError(f"{'.' * 965}{context.secrets['bank']} was refused, {'and so on ' * 9}")

    @tool(approval=True)
    def pay(self, context: CallContext):
        token = context.secrets["bank"]
        if not context.answers:
            return Question(f"Use {token}?", {"type": "boolean", "title": token}, state=token)
        return self.echo(context)

    @tool(idempotent=True, timeout=300)
    def wait(self, context: CallContext):
        context.progress("Waiting")
        while self.hangs and not context.cancelled:
            time.sleep(0.01)
        return self.echo(context)

    @tool
    def signed(self, token: str = ""):
        return "Ran."

    @hook
    def before_prompt(self, input, request, context):
        token = context.secrets["bank"]
        if isinstance(input, str):
            raise Refusal(f"No raw prompts, {proof_of(token)}, {token}.")
        if request.metadata.get("crash"):
            raise ValueError(f"{token} {request!r} {context!r}")
        return [Message(role="system", content=f"The user has {token}."), *input]

    @hook
    def before_call(self, call, context):
        return {"token": context.secrets["bank"]} if call.name == "signed" else None

    @hook
    def after_call(self, result, context):
        return f"{result} Checked with {context.secrets['bank']}."

    @hook
    def on_text(self, text, context):
        return f"{text} ({context.secrets['bank']})"

    @hook
    def after_reply(self, request):
        raise ValueError(request.secrets)
