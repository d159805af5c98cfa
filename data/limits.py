"""Sizes past which input is refused at once, so that a damaged file cannot hang a run or exhaust its memory."""

LINE_CHARACTERS = 100_000_000  # one line of a file, which may embed media
TEXT_CHARACTERS = 4_000_000  # the text of one row: about a million tokens
NESTING = 32
IMAGE_PIXELS = 80_000_000
AUDIO_SECONDS = 1800
CONFIG_BYTES = 1_000_000
CONFIG_VALUES = 100_000  # with YAML aliases expanded
