"""What people write for a missing number, or after one: patterns for both Python and Arrow."""

ERRORS = r"#[^\s#]+[!?]|#n/[ad]|#nv|err:\d{3}"  # a spreadsheet's, in any language
FLAGS = " b?c?d?e?f?n?p?r?s?u?z?|[*#]"  # Eurostat's, such as p for provisional, or a star
WORDS = r"na|n/a|n\.a\.|<na>|nan|nat|null|none"
MARKS = rf"(?i:{WORDS}|{ERRORS}|[-–—.?]|: ?[a-z]{{0,3}})"
SYMBOLS = r"\*+|[-.]{2,}|…"  # marks among numbers; with no numbers, levels such as a rating
