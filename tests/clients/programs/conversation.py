"""What every client's program says and reports.

A program runs in the clients' environment. It takes each of its client's APIs through the same steps, and
prints what the client got.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from pydantic import BaseModel

MODEL = os.environ["MODEL"]
PICTURE = Path(os.environ["PICTURE"]).read_bytes()
GREETING = "Hello, I am Ada."
FOLLOW_UP = "Who am I?"
ERRAND = "How is the weather where Ada is?"
FORM = "Name a city."
LOOK = "What is this?"

_hosts = set()


class City(BaseModel):
    name: str
    population: int


def locate(person: str) -> str:
    """Find the city that a person is in."""
    return {"Ada": "Tromsø"}[person]


def weather(city: str) -> str:
    """Tell the weather in a city."""
    return f"snow in {city}"


def system_prompt(api):
    """It tells the model's server whose requests these are."""
    return f"You talk to {type(api).__name__}."


def report(*apis):
    """Take each API through the steps, which are its methods, and print the results."""
    results = {}
    for api in apis:
        steps = results[type(api).__name__] = {}
        for name in ("chat", "stream", "second_turn", "tools", "streamed_tools", "structured", "image"):
            try:
                steps[name] = getattr(api, name)()
            except Exception:
                steps[name] = {"raised": traceback.format_exc()}
    print(json.dumps({"results": results, "hosts": sorted(_hosts)}))


def _stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    _hosts.add(host := host.decode() if isinstance(host, bytes) else host)
    if host != "127.0.0.1":
        raise PermissionError(f"a client tried to reach {host}")


sys.addaudithook(_stay_on_loopback)
