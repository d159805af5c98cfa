"""Chinese and Japanese have no spaces, so each of their characters counts as a word.

Thai has none either, but its characters are only letters, and its word for "no" ends in its word for "yes".
"""

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # for a class of characters in a pattern
