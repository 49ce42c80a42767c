from tests.docs import models_page
from worker.prompting.formats.known import CALL_SYNTAXES, THOUGHT_SYNTAXES


def test_the_table_of_families_is_current():
    assert models_page.PAGE.read_text() == models_page.render(), "run `make docs`"


def test_the_page_lists_every_format_by_name():
    page = models_page.PAGE.read_text()
    assert [name for name in (*CALL_SYNTAXES, *THOUGHT_SYNTAXES) if f"\n| `{name}` |" not in page] == []
