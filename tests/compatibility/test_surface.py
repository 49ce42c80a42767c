from tests.compatibility.surface import pinned, surface


def test_nothing_that_was_released_is_gone():
    assert sorted(pinned() - surface()) == []


def test_nothing_is_promised_by_accident():
    assert sorted(surface() - pinned()) == [], "if these are meant, run python -m tests.compatibility.surface"
