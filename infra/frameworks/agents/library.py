"""The tools that every agent here shares, and their question. Nothing in this folder mentions Backtrail."""

import sqlite3
from contextlib import closing

QUESTION = "Please lend me the blue atlas."


def find_book(title: str) -> str:
    """Find a book in the catalogue.

    Args:
        title: Part of the book's title.
    """
    with closing(sqlite3.connect("library.db")) as database:
        (shelfmark,) = database.execute("SELECT shelfmark FROM books WHERE instr(title, ?)", (title,)).fetchone()
    return f"It has the shelfmark {shelfmark}."


def lend(shelfmark: str) -> str:
    """Lend a book to the reader.

    Args:
        shelfmark: Where the book stands.
    """
    with closing(sqlite3.connect("library.db")) as database, database:
        number = database.execute("INSERT INTO loans VALUES (?)", (shelfmark,)).lastrowid
    return f"That is loan L-{number}."
