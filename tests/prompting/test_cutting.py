import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.prompting.cutting import cut
from worker.prompting.fitting import halve_results
from worker.protocol import Message

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.text(max_size=8).map(lambda text: text * 80),
    lambda inner: st.lists(inner, max_size=12) | st.dictionaries(st.text(), inner, max_size=12),
    max_leaves=40,
)


@given(VALUES, st.integers(100, 1500), st.sampled_from([None, 2]), st.booleans())
def test_any_json_stays_json_within_the_limit(value, limit, indent, ascii):
    text = json.dumps([value, "x" * 90], indent=indent, ensure_ascii=ascii)
    shorter = cut(text, limit)
    assert len(shorter) <= limit
    assert json.loads(shorter) == json.loads(text) or "cut.]" in shorter


def test_every_passage_keeps_its_start_and_the_fields_after_them_stay_whole():
    passages = [{"text": letter * 2000, "url": f"https://docs.example/{letter}"} for letter in "abcde"]
    shorter = cut(json.dumps({"passages": passages, "total": 5}), 8000)
    read = json.loads(shorter)
    assert len(shorter) > 7990
    assert read["total"] == 5
    for kept, whole in zip(read["passages"], passages, strict=True):
        assert kept["url"] == whole["url"]
        assert kept["text"].startswith(whole["text"][:1400])
        assert kept["text"].endswith("[The rest was cut.]")


def test_a_long_list_keeps_its_first_records_whole_and_says_how_many_are_missing():
    rows = [{f"column{column}": row for column in range(40)} for row in range(1000)]
    read = json.loads(cut(json.dumps({"rows": rows, "next": "page-2"}), 8000))
    *kept, note = read["rows"]
    assert (kept, note, read["next"]) == (rows[: len(kept)], f"[{1000 - len(kept)} more were cut.]", "page-2")
    assert len(kept) > 10


def test_numbers_stay_as_they_were_written():
    numbers = f"0.10000000000000000001,1e999,{'9' * 5000}"
    assert cut(f'[{numbers},"{"x" * 9000}"]', 8000).startswith(f'[{numbers},"xxx')


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({str(number): number for number in range(5000)}),
        json.dumps({"k" * 9000: 1}),
        json.dumps("\x00" * 9000),
        json.dumps(["\ud83d" * 9000]),
        f"[{'9' * 9000}]",
        "[" * 150 + "]" * 150,
    ],
    ids=["fields", "key", "escapes", "surrogates", "number", "depth"],
)
def test_json_of_an_odd_shape_stays_json(text):
    shorter = cut(text, 100)
    assert len(shorter) <= 100
    assert json.loads(shorter.encode())
    assert "cut.]" in shorter


@pytest.mark.parametrize("text", ["word " * 99, "[1] A source " * 99, '{"a": 1}\n' * 99, "[" * 10**5])
def test_other_text_loses_its_end(text):
    assert cut(text, 100) == text[:80] + "\n[The rest was cut.]"


def test_a_result_that_is_halved_to_fit_the_context_stays_json():
    result = Message(role="tool", tool_call_id="c", content=json.dumps({"text": "x" * 4000, "id": 7}))
    [halved] = halve_results([result])
    assert len(halved.content) <= len(result.content) // 2
    assert json.loads(halved.content)["id"] == 7


def test_json_on_the_last_line_stays_json_after_its_introduction():
    rows = json.dumps({"rows": [{"id": number} for number in range(999)], "total": 999})
    result = cut(f"Found 999 rows.\nThey are sorted.\n{rows}", 300)
    *introduction, last = result.splitlines()
    assert (introduction, json.loads(last)["total"]) == (["Found 999 rows.", "They are sorted."], 999)
    assert len(result) <= 300
