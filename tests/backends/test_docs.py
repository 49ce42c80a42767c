from tests.backends import option_table


async def test_the_tables_are_current():
    page = option_table.PAGE.read_text()
    assert "| `top_k` | yes |" in page
    assert page == await option_table.current_page(), "run python -m tests.backends.option_table"
