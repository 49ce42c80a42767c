import pytest

from worker.errors import UnknownTool
from worker.plugins.base import SelectedTools, ToolSpec

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Weather:
    """A tool, and the toolbox that holds it."""

    def __init__(self):
        self.spec = ToolSpec(name="weather", description="The weather in a city.", parameters=CITY)
        self.runs = []
        self.behaviour = None

    def configure(self, **changes):
        self.spec = self.spec.model_copy(update=changes)

    async def __call__(self, arguments, context):
        self.runs.append((arguments, context))
        return await self.behaviour(arguments) if self.behaviour else f"Sunny in {arguments['city']}"

    async def select(self, request):
        if request.parameters.plugins != ["weather"]:
            raise UnknownTool("plugins: no such tool")
        return SelectedTools({"weather": self})


@pytest.fixture
def weather():
    return Weather()
