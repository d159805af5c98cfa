"""Checks of a single value, which several sections have."""

import re

from forktune.data.formats import prompt_template
from forktune.engine.config.plugins import FunctionName


class KeyMistake(Exception):
    """A wrong key or value. The loader adds the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def check_url(key: str, url: str, key_variable: str) -> None:
    if not re.match(r"https?://[^\s/]+(/\S*)?$", url):
        raise KeyMistake(key, "write this as an address that starts with http:// or https://.")
    if re.search(r"//[^/]*@|\?", url):
        problem = f"a password or a query here would be saved with the run. Put the key in ${key_variable}."
        raise KeyMistake(key, problem)


def check_function_name(key: str, text: str) -> None:
    function = FunctionName.parse(text)
    if not function.file or not function.name:
        raise KeyMistake(key, f'write this as file.py:function or package.module:function, not "{text}".')


def check_prompt_template(key: str, text: str) -> None:
    try:
        prompt_template.columns_in(text)
    except ValueError as error:
        raise KeyMistake(key, f"{error}. Write a column as {{name}}, and a brace itself as {{{{ or }}}}.") from None
