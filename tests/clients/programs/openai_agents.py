"""OpenAI's Agents SDK, which speaks Responses."""

import asyncio
from base64 import b64encode

import conversation as say
from agents import Agent, Runner, function_tool

TOOLS = [function_tool(say.locate), function_tool(say.weather)]
loop = asyncio.Runner()  # The SDK keeps its connections, and they belong to one event loop.


class Agents:
    def agent(self, **options):
        # Without its prefix, the first part of a name such as `owner/model` is taken for a provider.
        return Agent("helper", instructions=say.system_prompt(self), model=f"openai/{say.MODEL}", **options)

    def ask(self, input, **options):
        return loop.run(Runner.run(self.agent(**options), input))

    async def ask_streamed(self, input, **options):
        result = Runner.run_streamed(self.agent(**options), input)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
        return pieces, result.final_output

    def chat(self):
        self.first = self.ask(say.GREETING)
        return self.first.final_output

    def stream(self):
        return loop.run(self.ask_streamed(say.GREETING))[0]

    def second_turn(self):
        return self.ask(
            [*self.first.to_input_list(), {"role": "user", "content": say.FOLLOW_UP}]
        ).final_output

    def tools(self):
        return self.ask(say.ERRAND, tools=TOOLS).final_output

    def streamed_tools(self):
        return loop.run(self.ask_streamed(say.ERRAND, tools=TOOLS))[1]

    def structured(self):
        return self.ask(say.FORM, output_type=say.City).final_output.model_dump()

    def image(self):
        url = f"data:image/png;base64,{b64encode(say.PICTURE).decode()}"
        parts = [{"type": "input_text", "text": say.LOOK}, {"type": "input_image", "image_url": url}]
        return self.ask([{"role": "user", "content": parts}]).final_output


with loop:
    say.report(Agents())
