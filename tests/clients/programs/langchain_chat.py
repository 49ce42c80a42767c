"""langchain-openai, which speaks chat completions unless it is asked for Responses."""

import operator
from base64 import b64encode
from functools import reduce

import conversation as say
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

TOOLS = {"locate": tool(say.locate), "weather": tool(say.weather)}


class LangChain:
    def __init__(self, **options):
        self.model = ChatOpenAI(model=say.MODEL, **options)

    def opening(self, content):
        return [SystemMessage(say.system_prompt(self)), HumanMessage(content)]

    def errand(self, ask):
        model, messages = self.model.bind_tools(list(TOOLS.values())), self.opening(say.ERRAND)
        while (message := ask(model, messages)).tool_calls:
            messages += [message, *(TOOLS[call["name"]].invoke(call) for call in message.tool_calls)]
        return message.text

    def chat(self):
        self.first = self.model.invoke(self.opening(say.GREETING))
        return self.first.text

    def stream(self):
        return [chunk.text for chunk in self.model.stream(self.opening(say.GREETING)) if chunk.text]

    def second_turn(self):
        return self.model.invoke([*self.opening(say.GREETING), self.first, HumanMessage(say.FOLLOW_UP)]).text

    def tools(self):
        return self.errand(lambda model, messages: model.invoke(messages))

    def streamed_tools(self):
        return self.errand(lambda model, messages: reduce(operator.add, model.stream(messages)))

    def structured(self):
        return self.model.with_structured_output(say.City).invoke(self.opening(say.FORM)).model_dump()

    def image(self):
        image = {"type": "image", "base64": b64encode(say.PICTURE).decode(), "mime_type": "image/png"}
        return self.model.invoke(self.opening([{"type": "text", "text": say.LOOK}, image])).text


class LangChainOnResponses(LangChain):
    def __init__(self):
        super().__init__(use_responses_api=True)


say.report(LangChain(), LangChainOnResponses())
