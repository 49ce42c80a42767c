"""The workers' own tools for the errand of `model.py`."""

from worker import tool


@tool
def locate(person: str) -> str:
    """Find the city that a person is in."""
    return {"Ada": "Tromsø"}[person]


@tool(approval=True)
def weather(city: str) -> str:
    """Tell the weather in a city."""
    return f"snow in {city}"
