"""Sizes past which input is refused at once, so that a damaged file cannot hang a run or exhaust its memory."""

LINE_CHARACTERS = 100_000_000  # one line of a file or one row of a JSON array, which may embed media
CELL_CHARACTERS = 30_000_000  # one cell of a CSV file: a data URL of 22 MB
TEXT_CHARACTERS = 4_000_000  # the text of one row: about a million tokens
NESTING = 32
SHEET_AREA = 5_000_000  # the rectangle around a sheet's filled cells, unless it is as full as the next line says
SHEET_AREA_PER_FILLED_CELL = 20
IMAGE_PIXELS = 80_000_000  # without data.max_pixels
IMAGE_PIXELS_BEFORE_SCALING = 250_000_000  # phones take 200-megapixel photos
IMAGE_ASPECT_RATIO = 200  # many processors enlarge the short side to a fixed length, and the long side with it
AUDIO_SECONDS = 1800  # of a clip, or of the stretch that a row takes from a longer file
VIDEO_PIXELS = 500_000_000  # of all the frames that are sampled from one video
CONFIG_BYTES = 1_000_000
CONFIG_VALUES = 100_000  # with YAML aliases expanded
CONFIG_CHARACTERS = 10_000_000  # likewise
