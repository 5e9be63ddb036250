"""Guesses from a tool's name that it changes something, where nobody declared whether it does."""

import re
from typing import Final

_CHANGING_VERBS: Final = frozenset(
    [
        "add",
        "approve",
        "book",
        "buy",
        "cancel",
        "change",
        "charge",
        "close",
        "commit",
        "create",
        "delete",
        "deploy",
        "drop",
        "edit",
        "exchange",
        "insert",
        "issue",
        "merge",
        "modify",
        "move",
        "pay",
        "place",
        "post",
        "publish",
        "purchase",
        "push",
        "refund",
        "remove",
        "rename",
        "reserve",
        "return",
        "save",
        "schedule",
        "send",
        "set",
        "submit",
        "transfer",
        "update",
        "upload",
        "write",
    ]
)
_READING_VERBS: Final = frozenset(
    ["calculate", "check", "fetch", "find", "get", "list", "load", "look", "lookup", "query", "read", "search", "view"]
)


def _first_words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())[:2]


def sounds_like_a_read(name: str) -> bool:
    return not _READING_VERBS.isdisjoint(_first_words(name))


def sounds_like_an_effect(name: str) -> bool:
    return not _CHANGING_VERBS.isdisjoint(_first_words(name)) and not sounds_like_a_read(name)
