"""Shortens text, and compares names that are spelled in different ways."""


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "…"


def normalize(name: str) -> str:
    """Returns a name's letters and digits in lower case, so `dry_run` equals `dryRun`."""
    return "".join(filter(str.isalnum, name[:100])).lower()


def is_typo(word: str, meant: str) -> bool:
    """Returns True if the words are equal, or one edit apart.

    An edit adds, drops or changes one letter, or swaps two neighbouring letters.
    """
    if abs(len(word) - len(meant)) > 1:
        return False
    pairs = enumerate(zip(word, meant, strict=False))
    first_difference = next((index for index, (a, b) in pairs if a != b), len(word))
    word_rest, meant_rest = word[first_difference:], meant[first_difference:]
    swapped = word_rest[1::-1] + word_rest[2:]
    return meant_rest in (word_rest[1:], swapped) or meant_rest[1:] in (word_rest, word_rest[1:])
