"""Aliases cannot make a small config take much memory, and no text is lost as a comment."""

import pytest

from forktune import load_config
from forktune.data.errors import InputError
from forktune.engine.config import yaml_text

TEXT = "x" * 20_000


def test_a_long_text_may_be_used_several_times():
    assert yaml_text.parse(f"a: &a {TEXT}\nb: [*a, *a]", "my.yaml")[0] == {"a": TEXT, "b": [TEXT, TEXT]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"a: &a {TEXT}\nb: [{'*a, ' * 600}]", "more than 10,000,000 characters once aliases are expanded"),
        (f"? {TEXT}\n: [{'1, ' * 600}]", "more than 10,000,000 characters"),
        (f"a: &a [{'1, ' * 400}]\nb: [{'*a, ' * 400}]", "more than 100,000 values"),
        ("a: &a [1, 1]\n? [*a, *a]\n: 1", "line 2: not valid YAML: a key is a list"),
    ],
    ids=["a value", "a key", "a list", "a list as a key"],
)
def test_what_would_grow_past_the_limits_is_refused(text, message):
    with pytest.raises(InputError, match=rf"^my\.yaml[:,] {message}"):
        yaml_text.parse(text, "my.yaml")


def test_an_override_with_braces_is_shown_the_quotes_that_it_needs():
    config = {"model": {"name": "any"}}
    with pytest.raises(InputError, match=r"""write 'data\.prompt="TEXT"'"""):
        load_config(config, ["data.prompt={context} {question}"])
    assert load_config(config, ['data.prompt="{context} {question}"']).data.prompt == "{context} {question}"


@pytest.mark.parametrize("text", ["End with #### and the number.", "# Rules", "Be #1"])
def test_a_hash_in_a_prompt_is_not_lost(text):
    assert load_config({"model": {"name": "any"}}, [f"data.system={text}"]).data.system == text


def test_a_prompt_that_yaml_would_cut_at_a_hash_is_refused():
    with pytest.raises(InputError, match=r"my\.yaml, line 2: system: YAML takes all from the #"):
        yaml_text.parse("data:\n  system: End with #### and the number.\n", "my.yaml")
    commented = "system: Be brief. # for all rows\nprompt: '#### {a}' #quoted"
    assert yaml_text.parse(commented, "my.yaml")[0] == {"system": "Be brief.", "prompt": "#### {a}"}
