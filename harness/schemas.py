"""Small JSON schemas that cost a great deal to compile or to check against."""


def record(**properties):
    """An object with exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def chain_of_definitions(length=1000):
    """Each definition is an object whose property refers to the next. llguidance's stack overflows on it."""
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "string"}}}


def shared_constant(properties=900, objects=3000):
    """Every property refers to one large `const`. A copy for each takes gigabytes."""
    return {
        "type": "object",
        "properties": {f"p{n}": {"$ref": "#/$defs/c"} for n in range(properties)},
        "$defs": {"c": {"const": [{"a": n} for n in range(objects)]}},
    }


def optional_properties(count=8000):
    """llguidance takes time quadratic in their number."""
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


def doubling(levels=60, keyword="allOf"):
    """Each definition uses the next one twice."""
    links = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(2)]} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{levels}": {"type": "object"}}}
