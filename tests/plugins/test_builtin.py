from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker import ToolError
from worker.plugins.builtin.calculator import calculator
from worker.plugins.builtin.clock import clock


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(2 + 3) * 4 ^ 2", "80"),
        ("-2 ** 2", "-4"),
        ("2 ^ -1", "0.5"),
        (" 0.1 + 0.2 =", "0.3"),
        ("6 \N{MULTIPLICATION SIGN} 7 \N{DIVISION SIGN} 2", "21"),
        ("17 // 5 + 17 % 5", "5"),
        ("2 ^ 100", "1267650600228229401496703205376"),
        ("round(sqrt(2) * cos(0), 3)", "1.414"),
        ("max(factorial(5), ln(e))", "120"),
    ],
)
def test_the_calculator_calculates(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *((text, "too large") for text in ("9^9^9", "pow(2, 10^9)", "factorial(10^9)", "round(1, -10^9)")),
        *((text, "too large") for text in ("1e999", "2^2000 * 2^2000", "exp(1000)")),
        *(
            (text, "Use only")
            for text in ("__import__('os')", "().__class__", "'a' * 9", "[1] * 9", "1 << 9")
        ),
        *(
            (text, "Use only")
            for text in ("", "True", "1j", "x", "1,000", "abs(x=1)", "(" * 240 + "1" + ")" * 240)
        ),
        *((text, "not defined") for text in ("sqrt(-1)", "(-8) ^ 0.5", "sqrt()", "factorial(1.5)")),
        ("1 / 0", "zero"),
        ("1+" * 300 + "1", "longer"),
    ],
)
def test_the_calculator_refuses_all_else(expression, message):
    with pytest.raises(ToolError, match=message):
        calculator(expression)


@given(st.lists(st.sampled_from([*"0912.+-*/^%(),e\0", "sqrt(", "round(", "factorial(", "999"]), max_size=20))
def test_the_calculator_gives_a_number_or_a_tool_error(pieces):
    with suppress(ToolError):
        float(calculator("".join(pieces)))


@pytest.mark.parametrize(("zone", "hours"), [("UTC", 0), ("", 0), ("asia/kolkata", 5.5), ("Hong Kong", 8)])
def test_the_clock_tells_the_time_in_a_zone(zone, hours):
    before = datetime.now(UTC).replace(microsecond=0)
    weekday, day, time, _ = clock(zone).split()
    told = datetime.fromisoformat(f"{day} {time}")
    assert before <= told <= datetime.now(UTC)
    assert (told.utcoffset(), weekday) == (timedelta(hours=hours), f"{told:%A}")


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../UTC", "Europe"])
def test_the_clock_knows_only_real_zones(zone):
    with pytest.raises(ToolError, match="no such time zone"):
        clock(zone)
