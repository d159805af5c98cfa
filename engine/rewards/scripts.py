"""The scripts that have no spaces between words, as a part of a class of characters for the regex package."""

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}"
