"""Reads JavaScript and TypeScript, and adds to each function that could be a tool a call by which it can be taken over.

Nothing is added on a line of its own, so line numbers stay as they were.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Final, NamedTuple

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

FUNCTIONS: Final = ("function_declaration", "function_expression", "arrow_function", "method_definition")
CLASSES: Final = ("class_declaration", "abstract_class_declaration", "class")
# A function may be sent elsewhere as text, as to a browser, and must work there too.
_ENTER: Final = b"(globalThis.__backtrail ?? ((_, __, body) => body()))"
_KNOW_THE_CLASS: Final = b" static { globalThis.__backtrail?.knowClass(this) } "
_DOES_THE_WORK: Final = re.compile(r"_?(?:execute|func|fn|handler|invoke|run|call|callback|function)")


class Function(NamedTuple):
    node: Node
    names: list[str]  # that it may have as a tool


@cache
def _language(has_markup: bool) -> Language:
    return Language(
        tree_sitter_typescript.language_tsx() if has_markup else tree_sitter_typescript.language_typescript()
    )


def parsed(source: bytes, file: str) -> Node:
    return Parser(_language(not file.endswith("ts"))).parse(source).root_node


def text(node: Node | None) -> str:
    return (node.text or b"").decode("utf-8", "replace") if node else ""


def first_part(node: Node | None) -> str:
    """The text of its first part: of a call what is called, and of a declaration the name."""
    return text(node.children[0] if node and node.children else node)


def nodes_in(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.named_children)


def holders_of(node: Node) -> Iterator[Node]:
    """Innermost first."""
    while node.parent:
        yield (node := node.parent)


def own_name(node: Node) -> str:
    """Its own, or that of the variable or member that it is given to."""
    if name := node.child_by_field_name("name"):
        return text(name).strip("'\"#")
    holder = node.parent
    field = {
        "variable_declarator": "name",
        "pair": "key",
        "public_field_definition": "name",
        "assignment_expression": "left",
    }
    given_to = holder.child_by_field_name(field[holder.type]) if holder and holder.type in field else None
    return text(given_to).rpartition(".")[2].strip("'\"#")


def _names_beside(holder: Node) -> Iterator[str]:
    """A `name` or an `id` among an object's or a class's members, or a text or such an object among a call's arguments."""
    for member in holder.named_children:
        value = member.child_by_field_name("value")
        if member.type == "string" and holder.type == "arguments":
            yield text(member)[1:-1]
        elif member.type == "object" and holder.type == "arguments":
            yield from _names_beside(member)
        elif value and value.type == "string" and own_name(value) in ("name", "id"):
            yield text(value)[1:-1]


def _names_of(function: Node) -> list[str]:
    """Frameworks take a tool as `tool(function, {name})`, as `{name, execute}`, or as `name: tool({execute})`."""
    name, holder = own_name(function), function.parent
    is_a_tools_argument = (
        holder and holder.type == "arguments" and holder.parent and "tool" in first_part(holder.parent)[-40:].lower()
    )
    if not (_DOES_THE_WORK.fullmatch(name) or is_a_tools_argument):
        return [name] * bool(name)
    for each in holders_of(function):
        if each.type in ("statement_block", "program"):
            break
        names = list(_names_beside(each)) if each.type in ("object", "arguments", "class_body") else []
        if names := names or [own_name(each)] * bool(
            each.type not in ("pair", "variable_declarator") and own_name(each)
        ):
            return [*names, *[name] * bool(name)]
    return [name or "anonymous"]


def _as_a_value(pattern: Node | None) -> str:
    """An expression that puts together again what a parameter's pattern took apart."""
    if pattern is None:
        return "undefined"
    inner = (
        [_as_a_value(each) for each in pattern.named_children if each.type != "comment"]
        if "pattern" in pattern.type
        else []
    )
    match pattern.type:
        case "required_parameter" | "optional_parameter":
            return _as_a_value(pattern.child_by_field_name("pattern"))
        case "assignment_pattern" | "object_assignment_pattern":
            return _as_a_value(pattern.child_by_field_name("left"))
        case "pair_pattern":
            key = pattern.child_by_field_name("key")
            named = text(key) if key and key.type != "computed_property_name" else f"_{pattern.start_byte}"
            return f"{named}: {_as_a_value(pattern.child_by_field_name('value'))}"
        case "object_pattern":
            return "{" + ", ".join(inner) + "}"
        case "array_pattern":
            return "[" + ", ".join(inner) + "]"
        case "rest_pattern":
            return f"...{inner[0]}"
    return text(pattern) if "identifier" in pattern.type else "undefined"


def _given_to(function: Node) -> str:
    listed = function.child_by_field_name("parameters")
    parameters = listed.named_children if listed else [function.child_by_field_name("parameter")]
    return ", ".join(
        _as_a_value(each) for each in parameters if each and each.type != "comment" and first_part(each) != "this"
    )


def _can_be_wrapped(function: Node, body: Node) -> bool:
    """Its body is to become an arrow function's. That would deepen a recursion, and part a `var` from its parameter."""
    name, parameters = own_name(function), set(re.findall(r"[\w$]+", _given_to(function)))
    if name == "constructor" or any(child.type in ("*", "get", "set") for child in function.children):
        return False
    for node in nodes_in(body):
        if node.type == "variable_declaration" and parameters & {first_part(each) for each in node.named_children}:
            return False
        if (
            node.type == "call_expression"
            and first_part(node) == name
            and function.parent
            and function.parent.type != "pair"
        ):
            return False
    return True


def instrumented(source: bytes, file: str, first_number: int) -> tuple[bytes, list[Function]]:
    """Source that does not parse is left as it is. The functions are numbered from `first_number`."""
    root, functions, additions = parsed(source, file), list[Function](), list[tuple[int, int, bytes]]()
    for node in () if root.has_error else nodes_in(root):
        if not (node.type in (*FUNCTIONS, *CLASSES) and (body := node.child_by_field_name("body"))):
            continue
        if node.type in CLASSES:
            if not re.search(r"(?<!\.)#\w", text(body)):  # a private member could not be restored
                additions.append((body.start_byte + 1, 0, _KNOW_THE_CLASS))
        elif (names := _names_of(node)) and _can_be_wrapped(node, body):
            is_async, number = any(child.type == "async" for child in node.children), first_number + len(functions)
            call = _ENTER + f"({number}, [{_given_to(node)}], {'async ' * is_async}() => ".encode()
            if body.type == "statement_block":
                additions += [(body.start_byte + 1, 0, b" return " + call + b"{"), (body.end_byte - 1, 1, b"}) ")]
            else:
                additions += [(body.start_byte, 0, call + b"("), (body.end_byte, 0, b"))")]
            functions.append(Function(node, names))
    pieces, done = list[bytes](), 0
    for at, _, addition in sorted(additions, key=lambda each: each[:2]):
        pieces += (source[done:at], addition)
        done = at
    return b"".join([*pieces, source[done:]]), functions
