import os
import random
import string
from pathlib import Path
from unittest import mock

import pytest

from datamodules.io.secrets import conceal, reveal

FORMS = [
    "https://me:{}@host.example/a.txt",
    "https://{}@host.example/a.txt",
    "ftp://me:{}@host.example:21/a.txt",
    "s3://key:{}@bucket/a/*.txt",
    "https://host.example/a.txt?X-Amz-Signature={}&download=true",
    "zip://a.txt::https://me:{}@host.example/a.zip",
]


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("form", FORMS)
def test_a_secret_is_hidden_in_any_text_and_comes_back(form):
    generator = random.Random(form)
    for _ in range(50):
        secret = "Zq" + "".join(
            generator.choices(string.ascii_letters + string.digits + "%+-_~!$=", k=generator.randint(4, 40))
        )
        address = form.format(secret)
        for value in (
            address,
            f"Cannot read {address}: no.",
            f"[{address}, b.txt]",
            str(Path(address)),
            {"source": [address]},
        ):
            hidden = conceal(value)
            assert secret not in str(hidden)
            assert conceal(hidden) == hidden
        assert reveal(conceal(address)) == address


@pytest.mark.parametrize(
    "text",
    [
        "me@home.txt",
        "hf://datasets/a/b@main/c",
        "http://host:8080/a@2",
        "https://host/a?download=true",
        "s3://a/b?.txt",
    ],
)
def test_what_holds_no_secret_stays(text):
    assert conceal(text) == text
