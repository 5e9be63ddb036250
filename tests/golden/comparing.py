"""Compares today's answers with those that an earlier release gave. Fields may be added, and wording may improve."""

import json

from tests.support import sql

FREE_TO_CHANGE = frozenset(("detail", "remedy", "replay_id", "assumptions", "sandbox"))


def as_then(now, then):
    """`now` without the fields that were added since, so that it can be compared with `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {
            name: value if name in FREE_TO_CHANGE and name in now else as_then(now.get(name, "(gone)"), value)
            for name, value in then.items()
        }
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


def assert_views_answer_as_then(views):
    for view, rows in views.items():
        columns = [name for name in rows[0] if name not in FREE_TO_CHANGE]
        now = sql(f"SELECT {', '.join(columns)} FROM {view}")
        bodies = {(row["run_id"], row["event_id"]): json.loads(row["body"]) for row in rows if "body" in row}

        def comparable(row, bodies=bodies, columns=columns):
            """An event's body may gain members."""
            body = bodies and as_then(json.loads(row["body"]), bodies[row["run_id"], row["event_id"]])
            return json.dumps({name: row[name] for name in columns} | {"body": body})

        assert sorted(map(comparable, now)) == sorted(map(comparable, rows)), view


def replay_as_then(now, then):
    """Both reports, made comparable. Under another Python or other packages, the same code is another release."""
    changes = now["release_changes"]
    if changes and all(what.startswith(("python", "packages/")) for what in changes):
        then = {name: then[name] for name in then.keys() - {"status", "replayed_release", "release_changes"}}
    return as_then(now, then), then
