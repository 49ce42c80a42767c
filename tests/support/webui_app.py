"""A real Gradio 3 app with the API of text-generation-webui of April 2023, and a scripted model.

It runs in Gradio's own environment:  python webui_app.py PORT OTHER_HANDLERS
Its handler `state`, tells the tests what it has seen.
"""

import json
import socket
import sys
import time
import zlib

LOOPBACK = ("127.0.0.1", "localhost", "::1")
WORDS = (" amber", " brook", " cedar", " dune", " ember")
state = {"running": 0, "parameters": None, "kept_from": []}


def stay_on_loopback(event, arguments):
    """Gradio calls its makers on import and at launch. Stop that before any name is looked up."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        state["kept_from"].append(host)
        raise socket.gaierror(socket.EAI_NONAME, "only loopback is allowed")


def model(prompt, parameters):
    """Tokens, as bytes: those of the `script` parameter, or words that depend on the text so far."""
    if "script" in parameters:
        yield from (token.encode("latin-1") for token in parameters["script"])
        return
    while sum(map(prompt.count, WORDS)) < parameters.get("words", 12):
        word = WORDS[zlib.crc32(prompt.encode()) % len(WORDS)]
        prompt += word
        yield word.encode()


def textgen(argument):
    prompt, parameters = json.loads(argument)
    state["parameters"] = parameters
    state["running"] += 1
    try:
        yield prompt, "", ""
        reply = b""
        for count, token in enumerate(model(prompt, parameters), 1):
            if token == b"<raise>":
                raise RuntimeError("out of memory")
            time.sleep(parameters.get("delay", 0))
            reply += token
            # It decodes the new tokens alone, and LLaMA's tokenizer drops a space at their start.
            text = reply.decode(errors="replace").removeprefix(" ")
            # The token that completes a stop, or reaches the limit, is never shown.
            if count == parameters["max_new_tokens"] or text.endswith(tuple(parameters["stopping_strings"])):
                return
            state["steps"] = count
            yield prompt + text, "", ""
    finally:
        state["running"] -= 1


def main(port, other_handlers):
    sys.addaudithook(stay_on_loopback)
    import gradio

    with gradio.Blocks(analytics_enabled=False) as app:
        given, shown, button = gradio.Textbox(), gradio.Textbox(), gradio.Button()
        button.click(lambda: json.dumps(state), None, shown, api_name="state", queue=False)
        for _ in range(other_handlers):
            button.click(lambda text: text, given, shown)
        button.click(textgen, given, [shown, gradio.Markdown(), gradio.HTML()], api_name="textgen")
    app.queue().launch(server_name="127.0.0.1", server_port=port, quiet=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
