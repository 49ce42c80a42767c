import json
import re
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote, urlencode

import pytest

from worker.errors import InvalidRequest
from worker.protocol.secrets import MAX_SECRETS, MAX_SECRETS_BYTES, REDACTED, Mask
from worker.queue.submission import Submission

SECRET = 'hunter2/é "quoted" + more?>>'


def submission(**arguments):
    return Submission("Hi", {"model": "m", "trace": {}, "idempotency_key": "k", **arguments})


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        json.dumps,
        quote,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: json.dumps(text).replace("/", "\\/"),
        lambda text: urlencode({"token": text}),
    ],
)
def test_a_secret_is_masked_however_it_is_quoted(spell):
    masked = Mask([SECRET]).text(f"Refused {spell(SECRET)}.")
    assert re.sub(r"Refused |token=|['\"\\.]", "", masked) == REDACTED


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
@pytest.mark.parametrize("encode", [b64encode, urlsafe_b64encode])
def test_a_secret_is_masked_inside_base64(user, encode):
    masked = Mask([SECRET]).text(encode(f"{user}{SECRET}".encode()).decode())
    before, after = masked.split(REDACTED)
    assert len(before) <= 6
    assert len(after) <= 3


def test_a_token_is_masked_without_its_scheme_and_its_newline():
    assert Mask(["Bearer abcd1234\n"]).text("bad token abcd1234") == f"bad token {REDACTED}"


def test_nothing_is_left_of_a_secret_that_contains_another():
    assert Mask(["abcd", "abcd-efgh"]).text("abcd-efgh") == REDACTED


def test_secrets_that_occur_in_the_mask_itself_do_not_make_the_text_grow():
    pieces = [REDACTED[start:end] for start in range(7) for end in range(start + 4, 11)]
    assert Mask(["a long password", *pieces]).text("a long password") == REDACTED


def test_a_value_too_short_to_be_a_credential_garbles_nothing():
    assert Mask(["", "eu", " "]).text("a museum") == "a museum"


def test_keys_and_numbers_are_masked_too():
    masked = Mask(["1234"]).json({"1234": [1234, 5, True, None, "pin 1234"]})
    assert masked == {REDACTED: [REDACTED, 5, True, None, f"pin {REDACTED}"]}


def test_secrets_change_nothing_that_outlasts_the_reply():
    plain, given = submission(), submission(secrets={"bank": SECRET})
    for name in ("ids", "payload", "owner", "digest", "identity"):
        assert getattr(given, name) == getattr(plain, name)
    assert "hunter2" not in repr(given.request) + str(given.request.model_dump())
    assert given.required - plain.required == {"field:secrets"}
    assert submission(secrets={}).required == plain.required


@pytest.mark.parametrize(
    "secrets",
    [
        "hunter2",
        ["hunter2"],
        {"bank": ["hunter2"]},
        {"bank": None},
        {"": "hunter2"},
        {"bank": "hunter2\ud83d"},
        {"bank": "hunter2" * MAX_SECRETS_BYTES},
        dict.fromkeys("abc", "hunter2" * (MAX_SECRETS_BYTES // 14)),
        {str(number): "hunter2" for number in range(MAX_SECRETS + 1)},
    ],
)
def test_bad_secrets_are_refused_without_being_quoted(secrets):
    with pytest.raises(InvalidRequest, match=r"^secrets") as refusal:
        submission(secrets=secrets)
    assert "hunter2" not in str(refusal.value)
