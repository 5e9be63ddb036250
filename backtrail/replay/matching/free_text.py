"""Leaves out of a request the arguments that `--ignore` names, and tells which arguments look like free text."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from backtrail.evidence.contents import leaves
from backtrail.replay.matching.requests import Request, normalised
from backtrail.schemas.values import plain


def _without(tree: Any, path: Sequence[str]) -> Any:
    """A path passes through lists, and through the forms of `value.v1`."""
    if isinstance(tree, list):
        return [_without(item, path) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" in tree:
        return tree | ({"v": _without(tree["v"], path)} if "v" in tree else {})
    kept = {name: value for name, value in tree.items() if name != path[0]}
    return kept | {path[0]: _without(tree[path[0]], path[1:])} if path[1:] and path[0] in tree else kept


def without_ignored(request: Request, ignored: Sequence[str]) -> Request:
    """Each of `ignored` is TOOL.ARGUMENT, or HOST.FIELD for a request's body. The argument may itself be dotted."""
    tree = request.tree
    for item in (item for item in ignored if item.startswith(f"{request.name}.")):
        path = item.removeprefix(f"{request.name}.").split(".")
        tree = _without(tree, ["body", *path] if request.kind == "http" else path)
    if tree is request.tree:
        return request
    return request._replace(tree=tree, text=f"{request.name}\0".encode() + normalised(tree))


def _with_blanks(tree: Any, texts: Collection[str]) -> Any:
    if isinstance(tree, dict):
        return {name: _with_blanks(value, texts) for name, value in tree.items()}
    if isinstance(tree, list):
        return [_with_blanks(item, texts) for item in tree]
    return "" if isinstance(tree, str) and tree in texts else tree


def ignored_texts(request: Request, ignored: Sequence[str]) -> set[str]:
    """Those that only its ignored arguments hold."""
    whole, rest = ({v for _, v in leaves(plain(each.tree))} for each in (request, without_ignored(request, ignored)))
    return {value for value in whole - rest if isinstance(value, str)}


def without_texts(request: Request, texts: Collection[str]) -> Request:
    """For a call inside a tool, which passes on an argument that is ignored."""
    tree = _with_blanks(request.tree, texts) if texts else request.tree
    if tree == request.tree:
        return request
    return request._replace(tree=tree, text=f"{request.name}\0".encode() + normalised(tree))


def options_to_ignore(one: Request, other: Request) -> list[str]:
    """If two calls of a tool differ only in arguments that hold several words, the options that would leave those out.

    A list that also holds an id or a number, as a statement's parameters do, is not offered: a change there would be hidden.
    """

    def named(request: Request) -> Iterator[tuple[str, Any]]:
        for path, value in leaves(plain(request.tree)):
            names = [part for part in path if isinstance(part, str)]
            yield ".".join(names[1:] if request.kind == "http" else names), value

    differing = set(named(one)) ^ set(named(other))
    exact = {
        name for name, value in (*named(one), *named(other)) if not (isinstance(value, str) and " " in value.strip())
    }
    free = {name for name, _ in differing if name} - exact
    return [f"--ignore {one.name}.{name}" for name in sorted(free)] if free >= {name for name, _ in differing} else []
