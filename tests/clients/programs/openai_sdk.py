"""OpenAI's own SDK, on chat completions and on Responses."""

import json
from base64 import b64encode

import conversation as say
import openai
from pydantic import BaseModel

IMAGE_URL = f"data:image/png;base64,{b64encode(say.PICTURE).decode()}"
client = openai.OpenAI()


class Person(BaseModel):
    person: str


class Place(BaseModel):
    city: str


TOOLS = [
    openai.pydantic_function_tool(Person, name="locate"),
    openai.pydantic_function_tool(Place, name="weather"),
]


def run(call):
    return getattr(say, call.name)(**json.loads(call.arguments))


def user(content):
    return {"role": "user", "content": content}


class OpenAiChat:
    def body(self, *messages):
        system = {"role": "system", "content": say.system_prompt(self)}
        return {"model": say.MODEL, "messages": [system, *messages]}

    def ask(self, *messages, **options):
        return client.chat.completions.create(**self.body(*messages), **options).choices[0].message

    def ask_streamed(self, *messages, **options):
        with client.chat.completions.stream(**self.body(*messages), **options) as events:
            return events.get_final_completion().choices[0].message

    def errand(self, ask):
        messages = [user(say.ERRAND)]
        while (message := ask(*messages, tools=TOOLS)).tool_calls:
            [call] = message.tool_calls
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": run(call.function)}]
        return message.content

    def chat(self):
        self.first = self.ask(user(say.GREETING))
        return self.first.content

    def stream(self):
        chunks = client.chat.completions.create(**self.body(user(say.GREETING)), stream=True)
        return [text for chunk in chunks if (text := chunk.choices[0].delta.content)]

    def second_turn(self):
        return self.ask(user(say.GREETING), self.first, user(say.FOLLOW_UP)).content

    def tools(self):
        return self.errand(self.ask)

    def streamed_tools(self):
        return self.errand(self.ask_streamed)

    def structured(self):
        completion = client.chat.completions.parse(**self.body(user(say.FORM)), response_format=say.City)
        return completion.choices[0].message.parsed.model_dump()

    def image(self):
        parts = [{"type": "text", "text": say.LOOK}, {"type": "image_url", "image_url": {"url": IMAGE_URL}}]
        return self.ask(user(parts)).content


class OpenAiResponses:
    def body(self, input):
        return {"model": say.MODEL, "instructions": say.system_prompt(self), "input": input}

    def results(self, response):
        return [
            {"type": "function_call_output", "call_id": item.call_id, "output": run(item)}
            for item in response.output
            if item.type == "function_call"
        ]

    def chat(self):
        self.first = client.responses.create(**self.body(say.GREETING))
        return self.first.output_text

    def stream(self):
        with client.responses.stream(**self.body(say.GREETING)) as events:
            pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert events.get_final_response().output_text == "".join(pieces)
        return pieces

    def second_turn(self):
        body = self.body(say.FOLLOW_UP)
        return client.responses.create(**body, previous_response_id=self.first.id).output_text

    def tools(self):
        """The gateway keeps the history."""
        response = client.responses.parse(**self.body(say.ERRAND), tools=TOOLS)
        while results := self.results(response):
            response = client.responses.parse(
                **self.body(results), tools=TOOLS, previous_response_id=response.id
            )
        return response.output_text

    def streamed_tools(self):
        """The client keeps the history."""
        items = [user(say.ERRAND)]
        while True:
            with client.responses.stream(**self.body(items), tools=TOOLS) as events:
                response = events.get_final_response()
            if not (results := self.results(response)):
                return response.output_text
            items += [*response.output, *results]

    def structured(self):
        return client.responses.parse(**self.body(say.FORM), text_format=say.City).output_parsed.model_dump()

    def image(self):
        parts = [{"type": "input_text", "text": say.LOOK}, {"type": "input_image", "image_url": IMAGE_URL}]
        return client.responses.create(**self.body([user(parts)])).output_text


say.report(OpenAiChat(), OpenAiResponses())
