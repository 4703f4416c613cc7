"""The sizes past which input is refused. Each is far from real use, and most keep a wrong file from filling memory."""

# Fewer rows than this say nothing about two models.
FEWEST_COMPARED_ROWS = 20

MOST_COLUMNS = 100_000
LONGEST_VALUE = 16 << 20
LONGEST_LINE = 64 << 20
LARGEST_JSON_ARRAY = 32 << 20
LONGEST_SENTENCE = 10_000
LONGEST_TEXT = 1_000_000

# A compressed file may pass one of these, but not both.
FREE_EXPANSION = 32 << 20
MOST_EXPANSION = 500

LARGEST_CONFIG = 1 << 20
DEEPEST_CONFIG = 32
MOST_CONFIG_VALUES = 100_000
# With every reference written out.
MOST_CONFIG_TEXT = 16 << 20
