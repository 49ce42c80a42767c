import json
import re

import pytest

from worker.backends.remote.tgi_facts import tgi_grammar
from worker.protocol import Grammar

ANY_OBJECT = tgi_grammar(Grammar(type="json", value={"type": "object"}))["value"]


@pytest.mark.parametrize("value", [{}, {"a": 'é"\n', "b": -1.5e30}, {"a": [{"b": None}, [True], 0], "c": {}}])
def test_json_mode_takes_objects(value):
    assert re.fullmatch(ANY_OBJECT, json.dumps(value))
    assert re.fullmatch(ANY_OBJECT, json.dumps(value, separators=(",", ":"), ensure_ascii=False))


@pytest.mark.parametrize(
    "text", ["[]", "1", '{"a": 01}', '{"a": 1,}', '{"a": "\n"}', '{"a": "\\x"}', "{a: 1}"]
)
def test_json_mode_takes_nothing_else(text):
    assert not re.fullmatch(ANY_OBJECT, text)
