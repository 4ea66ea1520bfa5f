import pytest

from gpufleet.diagnosis import diagnose_text
from gpufleet.diagnosis.quoting import LONGEST_QUOTE
from tests.diagnosis.samples import OUT_OF_MEMORY

SECRET = "Zq7" * 9


def quoted(line):
    return diagnose_text(line).causes[0].quote


@pytest.mark.parametrize(
    "form",
    [
        "hf_{}",
        "sk-proj-{}",
        "ghp_{}",
        "HF_TOKEN={}",
        "AWS_SECRET_ACCESS_KEY={}",
        "password: {}",
        "api_keys=['one', '{}']",
        '"hub_token": "{}"',
        '"key": "{}"',
        "--api-key {}",
        "--api-keys={}",
        "['--hf-token', '{}']",
        "Authorization: Bearer {}",
        "'Authorization': 'Basic {}'",
        "http://ada:{}@192.0.2.8:3128",
        "http://ada:p/{}@proxy.example",
        "https://{}@git.example/wren",
        "https://cdn.example/wren?X-Amz-Signature={}&x=1",
        "--model-config eyJ{}",
    ],
)
def test_secrets_are_masked(form):
    for line in (f"{OUT_OF_MEMORY} {form.format(SECRET)} end", f"{form.format(SECRET)} {OUT_OF_MEMORY}"):
        assert "Zq7" not in quoted(line)
        assert "***" in quoted(line)
        assert OUT_OF_MEMORY in quoted(line)


def test_a_secret_is_masked_where_the_quote_is_cut():
    for padding in range(0, 330, 11):
        assert "Zq7" not in quoted(f"token={SECRET} {'.' * padding} {OUT_OF_MEMORY} {'.' * padding} hf_{SECRET}")


def test_ordinary_values_are_kept():
    line = f"{OUT_OF_MEMORY} max_tokens=256 tokenizer='acme/wren' at http://192.0.2.1:8000/v1"
    assert quoted(line) == line


def test_a_long_line_is_cut_around_the_error():
    quote = quoted(f"{'a ' * 5000}{OUT_OF_MEMORY}{' b' * 5000}")
    assert OUT_OF_MEMORY in quote
    assert len(quote) <= LONGEST_QUOTE + 6


def test_control_characters_do_not_reach_the_terminal():
    assert quoted(f"{OUT_OF_MEMORY} \x1b]0;title\x07 \x9b2J \u202e").isprintable()


def test_a_wrapped_error_is_quoted_without_the_rest_of_a_secret():
    lines = [
        f"RuntimeError: the call that was made with hf_{'a' * 20}",
        f"{'b' * 14} for the third time since the start ended in CUDA out of",
        "memory",
    ]
    (cause,) = diagnose_text("\n".join(lines)).causes
    assert cause.line == 1
    assert cause.quote == "RuntimeError: the call that was made with hf_***"
