"""The clients that people use, with their defaults, through a real gateway, Redis and worker.

Each is a program in `programs`, which runs in the environment that .ci/install-client-peers makes. It is
told only where the gateway is, its key, and to keep its traces to itself.
"""

import asyncio
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import pytest_asyncio

from harness import pictures
from harness.fleet import Fleet
from harness.gateway import gateway_process
from harness.processes import START_DEADLINE
from harness.redis_servers import RedisServer
from tests.clients.model import CITY, THOUGHT, AgentServer, functions_in
from tests.support.peers import PEERS

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROGRAMS = Path(__file__).with_name("programs")
PLUGIN = Path(__file__).with_name("town_plugin.py")
INSTALLED = PEERS / "clients"
MODEL = "acme/helper"
KEY = "secret-key-of-acme-0123456789"
PICTURE = pictures.picture()
APIS = {
    "openai_sdk.py": ["OpenAiChat", "OpenAiResponses"],
    "openai_agents.py": ["Agents"],
    "pydantic_agents.py": ["PydanticAi", "PydanticAiOnMessages"],
    "langchain_chat.py": ["LangChain", "LangChainOnResponses"],
    "anthropic_sdk.py": ["Anthropic"],
    "vercel_ai.mjs": ["VercelAi", "VercelAiOnMessages"],
}
"""The ways in which each program talks to the gateway."""

RESULTS = {
    "chat": "Hello, Ada 🙂",
    "stream": ["Hello,", " Ada", " 🙂"],
    "second_turn": "You are Ada.",
    "tools": "There is snow in Tromsø.",
    "streamed_tools": "There is snow in Tromsø.",
    "structured": CITY,
    "image": "It is red and blue.",
}
"""What a client gets from each step."""

GREETING = [("user", "Hello, I am Ada.")]
ERRAND = [
    ("user", "How is the weather where Ada is?"),
    ("assistant", "", THOUGHT, "locate", {"person": "Ada"}),
    ("tool", "Tromsø"),
    ("assistant", "", THOUGHT, "weather", {"city": "Tromsø"}),
    ("tool", "snow in Tromsø"),
]
ROUNDS = [(ERRAND[:length], {"locate": ["person"], "weather": ["city"]}) for length in (1, 3, 5)]
IMAGE = [{"type": "text", "text": "What is this?"}, pictures.image_url(pictures.data_url(PICTURE))]
REQUESTS = [
    (GREETING, {}),
    (GREETING, {}),
    ([*GREETING, ("assistant", RESULTS["chat"]), ("user", "Who am I?")], {}),
    *ROUNDS,
    *ROUNDS,
    ([("user", "Name a city.")], {"the answer": ["name", "population"]}),
    ([("user", IMAGE)], {}),
]
"""What the model's server gets for those steps: the chat, and the fields that each schema requires."""


@dataclass
class Site:
    server: AgentServer
    environment: dict


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(tmp_path_factory):
    if not (INSTALLED / "installed").exists():
        pytest.skip("the clients are missing: run .ci/install-client-peers")
    home = tmp_path_factory.mktemp("clients")
    (home / "keys.toml").write_text(f'[[keys]]\nkey = "{KEY}"\ntenant = "acme"\n')
    (home / "picture.png").write_bytes(PICTURE)
    with RedisServer() as redis:
        async with (
            AgentServer(sees=True) as server,
            gateway_process(redis, keys_file=home / "keys.toml") as gateway,
            Fleet(redis.url, served_name=MODEL, backend="openai", tokenizer="none") as fleet,
        ):
            await fleet.start(backend_url=server.url, tools=f"town={PLUGIN}")
            environment = {
                "PATH": os.environ["PATH"],
                "HOME": str(home),
                "MODEL": MODEL,
                "PICTURE": str(home / "picture.png"),
                "OPENAI_BASE_URL": f"{gateway.url}/v1",
                "OPENAI_API_KEY": KEY,
                "ANTHROPIC_BASE_URL": gateway.url,
                "ANTHROPIC_API_KEY": KEY,
                "OPENAI_AGENTS_DISABLE_TRACING": "1",
                "LANGSMITH_TRACING": "false",
            }
            yield Site(server, environment)


def run(program, environment):
    """What the program reports. Node reads it from its input, so as to look for packages where it runs."""
    if program.suffix == ".mjs":
        command, source = ["node", "--input-type=module"], program.read_text()
    else:
        command, source = [INSTALLED / "bin/python", program], ""
    options = {"cwd": INSTALLED, "env": environment, "capture_output": True, "encoding": "utf-8"}
    outcome = subprocess.run(command, input=source, timeout=START_DEADLINE, **options)
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout.splitlines()[-1])


def chat_in(body):
    """The messages after the system prompt. Each result must name the call before it."""
    chat, call = [], {}
    for message in body["messages"][1:]:
        chat.append((message["role"], message["content"] or ""))
        if message["role"] == "tool":
            assert message["tool_call_id"] == call["id"]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            chat[-1] += (message.get("reasoning"), function["name"], json.loads(function["arguments"]))
    return chat


def schemas_in(body):
    """The fields that each tool requires, or the answer, which is under a grammar or is a forced call."""
    schemas = functions_in(body)
    if "response_format" in body:
        schemas["the answer"] = body["response_format"]["json_schema"]["schema"]
    elif body.get("tool_choice", "auto") != "auto":
        schemas["the answer"] = schemas.popitem()[1]
    return {name: schema["required"] for name, schema in schemas.items()}


@pytest.mark.parametrize("program", APIS)
async def test_a_client_works_with_its_defaults(site, program):
    report = await asyncio.to_thread(run, PROGRAMS / program, site.environment)

    assert report["hosts"] == ["127.0.0.1"]
    for api, results in report["results"].items():
        raised = [f"{api}, {step}: {it['raised']}" for step, it in results.items() if "raised" in it]
        assert not raised, "\n".join(raised)
    assert report["results"] == dict.fromkeys(APIS[program], RESULTS)
    for api in APIS[program]:
        system = {"role": "system", "content": f"You talk to {api}."}
        bodies = [it.parameters for it in site.server.requests if it.parameters["messages"][0] == system]
        assert [(chat_in(body), schemas_in(body)) for body in bodies] == REQUESTS, api


async def test_the_agents_sdk_approves_and_denies_calls_to_the_workers_tools(site):
    report = await asyncio.to_thread(run, PROGRAMS / "openai_agents_approvals.py", site.environment)

    asked, answer = report.pop("denied")
    assert (asked, "The user denied this call" in answer) == (["weather"], True)
    assert report.pop("the tool's own wish") == [["weather"], RESULTS["tools"]]
    ways = ["callback", "interruptions", "streamed", "previous_response_id"]
    assert report == {way: [["locate", "weather"], RESULTS["tools"]] for way in ways}
