"""Shortens text, and compares names that are spelled in different ways."""


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def normalize(name: str) -> str:
    """Equal for `dry_run`, `dryRun`, `DRY-RUN` and `dry run`."""
    return "".join(filter(str.isalnum, name[:100])).lower()


def is_typo(word: str, meant: str) -> bool:
    """They differ by no more than one letter added, lost or changed, or two swapped."""
    if abs(len(word) - len(meant)) > 1:
        return False
    same = next((n for n, (a, b) in enumerate(zip(word, meant, strict=False)) if a != b), len(word))
    one, other = word[same:], meant[same:]
    swapped = one[1::-1] + one[2:]
    return other in (one[1:], swapped) or other[1:] in (one, one[1:])
