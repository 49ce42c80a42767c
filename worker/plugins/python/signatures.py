"""A function's parameters, as a JSON schema and a check of values. No I/O."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A function's parameters, with hints resolved. Raises `TypeError` if one cannot be passed by name."""
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError as error:
        raise TypeError(f"its type hints must be there at run time, but {error}") from None
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {parameter.name} cannot be passed by name")
    return parameters


class Arguments:
    """A pydantic model of some parameters, which gives their schema and converts their values."""

    def __init__(self, parameters: Iterable[inspect.Parameter]) -> None:
        # Fields go by number, since a parameter may be named like an attribute of pydantic's models.
        self._parameters = {f"field{number}": parameter for number, parameter in enumerate(parameters)}
        fields: dict[str, Any] = {
            field: (
                Annotated[Any if p.annotation is p.empty else p.annotation, Field(validation_alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for field, p in self._parameters.items()
        }
        self._model: type[BaseModel] = create_model(
            "Arguments", __config__=ConfigDict(extra="forbid"), **fields
        )

    def schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        for described in (schema, *schema.get("$defs", {}).values()):
            described.pop("title", None)
        for name, described in schema["properties"].items():
            if name in descriptions:
                described.setdefault("description", descriptions[name])
        return schema

    def read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Convert JSON values to the hinted types. Raises pydantic's `ValidationError`."""
        checked = self._model.model_validate_json(to_json(values))
        return {
            parameter.name: getattr(checked, field)
            for field, parameter in self._parameters.items()
            # A plain default is left to the function, since pydantic would hand it a copy.
            if parameter.name in values or self._model.model_fields[field].default is not parameter.default
        }


class _WithoutTitles(GenerateJsonSchema):
    """Writes a schema without titles, which only repeat names and cost the prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
