"""OpenAI's Agents SDK, in each of the ways in which it approves calls to a hosted MCP server."""

import asyncio
import json

import conversation as say
from agents import Agent, HostedMCPTool, Runner, RunState


def agent(require_approval="always", **options):
    config = {"type": "mcp", "server_label": "town", "require_approval": require_approval}
    return Agent("helper", model=f"openai/{say.MODEL}", tools=[HostedMCPTool(tool_config=config, **options)])


async def run_streamed(*arguments, **options):
    result = Runner.run_streamed(*arguments, **options)
    async for _ in result.stream_events():
        pass
    return result


async def interrupted(helper, run=Runner.run, *, denies=None, **options):
    """The run stops at each request, and goes on from a state that was saved as JSON."""
    asked, result = [], await run(helper, say.ERRAND, **options)
    while result.interruptions:
        state = await RunState.from_json(helper, result.to_state().to_json())
        for request in state.get_interruptions():
            asked.append(request.name)
            (state.reject if request.name == denies else state.approve)(request)
        result = await run(helper, state)
    return asked, result.final_output


async def by_callback():
    asked = []

    def approve(request):
        asked.append(request.data.name)
        return {"approve": True}

    return asked, (await Runner.run(agent(on_approval_request=approve), say.ERRAND)).final_output


async def main():
    return {
        "callback": await by_callback(),
        "interruptions": await interrupted(agent()),
        "streamed": await interrupted(agent(), run_streamed),
        "previous_response_id": await interrupted(agent(), auto_previous_response_id=True),
        "the tool's own wish": await interrupted(agent("never")),
        "denied": await interrupted(agent("never"), denies="weather"),
    }


print(json.dumps(asyncio.run(main())))
