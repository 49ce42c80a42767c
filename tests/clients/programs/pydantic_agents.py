"""pydantic-ai, which speaks Responses for `openai:` models, and Messages for `anthropic:` ones."""

import conversation as say
from pydantic_ai import Agent, BinaryContent

TOOLS = [say.locate, say.weather]


class PydanticAi:
    provider = "openai"

    def agent(self, **options):
        return Agent(f"{self.provider}:{say.MODEL}", instructions=say.system_prompt(self), **options)

    def chat(self):
        self.first = self.agent().run_sync(say.GREETING)
        return self.first.output

    def stream(self):
        result = self.agent().run_stream_sync(say.GREETING)
        return list(result.stream_text(delta=True, debounce_by=None))

    def second_turn(self):
        return self.agent().run_sync(say.FOLLOW_UP, message_history=self.first.all_messages()).output

    def tools(self):
        return self.agent(tools=TOOLS).run_sync(say.ERRAND).output

    def streamed_tools(self):
        return self.agent(tools=TOOLS).run_stream_sync(say.ERRAND).get_output()

    def structured(self):
        return self.agent(output_type=say.City).run_sync(say.FORM).output.model_dump()

    def image(self):
        return self.agent().run_sync([say.LOOK, BinaryContent(say.PICTURE, media_type="image/png")]).output


class PydanticAiOnMessages(PydanticAi):
    provider = "anthropic"


say.report(PydanticAi(), PydanticAiOnMessages())
