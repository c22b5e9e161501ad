"""The search box of the list pages."""

MOST_ROWS = 200


def matches(text: str, *fields: str) -> bool:
    """Whether every word of `text` is somewhere in the fields."""
    haystack = " ".join(fields).casefold()
    return all(word in haystack for word in text.casefold().split())
