"""A document's tokens, in windows. Each token is scored once, and so is the end-of-text token after the last."""

import itertools
import math

from forktune.data.fork import Answer, Fork
from forktune.data.rendering.tokens import Tokens


def windows(text: str, tokens: Tokens, length: int) -> list[Fork]:
    """They are about equally long. With a length of 4, and a tokenizer that begins a text with <s>:

    <s> ⟦a b⟧     <s> b ⟦c d⟧     <s> d ⟦e </s>⟧
    """
    tokenizer = tokens.tokenizer
    # Some data has these written out.
    text = text.removeprefix(tokenizer.bos_token or "").removesuffix(tokenizer.eos_token or "")
    opening, ids = tokens.encode_document(text)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids += end
    count = math.ceil(len(ids) / max(1, length - len(opening) - 1))
    bounds = [len(ids) * number // count for number in range(count + 1)]
    # Without a token of its own, a document begins as in pretraining, after the end of another.
    return [
        Fork(opening + ids[start - 1 : start] if start else opening or end, [Answer(ids[start:stop])])
        for start, stop in itertools.pairwise(bounds)
    ]
