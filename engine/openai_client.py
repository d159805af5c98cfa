"""The openai client, for a server that is not OpenAI's. This imports an extra."""

import os
from typing import Any

import openai


def headers_without_account(key: str) -> dict[str, Any]:
    """Return the client's `default_headers`, with which it sends this key and nothing of the user's OpenAI account.

    It would send any server what it finds in $OPENAI_ORG_ID, $OPENAI_PROJECT_ID and $OPENAI_CUSTOM_HEADERS.
    """
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    names = [name for name in ("OpenAI-Organization", "OpenAI-Project", *custom) if name.lower() != "authorization"]
    return {**dict.fromkeys(names, openai.omit), "Authorization": f"Bearer {key}"}
