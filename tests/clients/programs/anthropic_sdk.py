"""Anthropic's own SDK. Its tool runner makes the rounds of calls."""

from base64 import b64encode

import anthropic
import conversation as say

TOOLS = [anthropic.beta_tool(say.locate), anthropic.beta_tool(say.weather)]
client = anthropic.Anthropic()


def user(content):
    return {"role": "user", "content": content}


def text_of(message):
    return "".join(block.text for block in message.content if block.type == "text")


class Anthropic:
    def body(self, *messages):
        system = say.system_prompt(self)
        return {"model": say.MODEL, "max_tokens": 1024, "system": system, "messages": list(messages)}

    def errand(self, **options):
        runner = client.beta.messages.tool_runner(**self.body(user(say.ERRAND)), tools=TOOLS, **options)
        return text_of(runner.until_done())

    def chat(self):
        self.first = client.messages.create(**self.body(user(say.GREETING)))
        return text_of(self.first)

    def stream(self):
        with client.messages.stream(**self.body(user(say.GREETING))) as events:
            return list(events.text_stream)

    def second_turn(self):
        body = self.body(user(say.GREETING), self.first.to_param(), user(say.FOLLOW_UP))
        return text_of(client.messages.create(**body))

    def tools(self):
        return self.errand()

    def streamed_tools(self):
        return self.errand(stream=True)

    def structured(self):
        message = client.messages.parse(**self.body(user(say.FORM)), output_format=say.City)
        return message.parsed_output.model_dump()

    def image(self):
        source = {"type": "base64", "media_type": "image/png", "data": b64encode(say.PICTURE).decode()}
        blocks = [{"type": "text", "text": say.LOOK}, {"type": "image", "source": source}]
        return text_of(client.messages.create(**self.body(user(blocks))))


say.report(Anthropic())
