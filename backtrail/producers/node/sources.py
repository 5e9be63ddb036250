"""A Node.js release's files, as the package found them: its manifest, its stored source, and each tool's version.

A tool's version covers all the user's code that its own leads to by name. Where a name could mean several things it
covers them all, since a tool that is wrongly called changed only makes a gate ask to run it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Final

import orjson
from tree_sitter import Node

from backtrail.producers.capture.file_rules import is_never_recorded, without_secret_settings
from backtrail.producers.node.protocol import Message
from backtrail.producers.node.syntax import CLASSES, FUNCTIONS, first_part, holders_of, nodes_in, own_name, parsed, text
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.release.source_files import code_without_secrets
from backtrail.schemas.manifests import ReleaseManifest
from backtrail.schemas.sources import MAX_SOURCE_BYTES, SourceFile, SourceFiles

_CODE: Final = re.compile(r"\.[cm]?[jt]sx?$")
_NAMES: Final = (
    "identifier",
    "shorthand_property_identifier",
    "shorthand_property_identifier_pattern",
    "type_identifier",
)
_CHANGE_THEIR_ARGUMENT: Final = ("Object.assign", "Object.definePropert", "Reflect.set")
_DECLARATIONS: Final = ("function_declaration", "generator_function_declaration", "enum_declaration", *CLASSES[:2])


class _Module:
    def __init__(self, file: str, source: bytes) -> None:
        self.file, self.source = file, source

    @cached_property
    def root(self) -> Node | None:
        root = parsed(self.source, self.file) if _CODE.search(self.file) else None
        return None if root is None or root.has_error else root

    @cached_property
    def bearing_on(self) -> Mapping[str, list[Node]]:
        """By a name, the code that declares it, imports it or changes it; and under `NAME()`, the calls of it."""
        found = defaultdict(list)
        for node in nodes_in(self.root) if self.root else ():
            named = None
            if node.type in ("variable_declarator", "assignment_expression", "augmented_assignment_expression"):
                named = node.child_by_field_name("name") or node.child_by_field_name("left")
            elif node.type in _DECLARATIONS:
                named = node.child_by_field_name("name")
            elif node.type in ("import_statement", "export_specifier"):
                named = node
            elif node.type in ("call_expression", "new_expression"):
                callee = node.child_by_field_name("function") or node.child_by_field_name("constructor")
                found[text(callee).rpartition(".")[2] + "()"].append(node)
                is_at_the_top = (
                    node.parent and node.parent.parent == self.root and node.parent.type == "expression_statement"
                )
                named = (
                    callee
                    if is_at_the_top and "." in text(callee) and not text(callee).startswith("console.")
                    else None
                )
                if text(callee).startswith(_CHANGE_THEIR_ARGUMENT):
                    named = next(iter(node.children[-1].named_children), None)
            for name in {text(each) for each in nodes_in(named) if each.type in _NAMES} if named else ():
                found[name].append(node)
        return found


class Sources:
    def __init__(self, told: Message) -> None:
        self.entry, self._root, self.packages = str(told["entry"]), str(told["root"]), dict(told["packages"])
        self._modules = {file: _Module(file, own["text"].encode()) for file, own in told["files"].items()}
        self._imports: dict[str, dict[str, str]] = {file: own["imports"] for file, own in told["files"].items()}
        self._versions: dict[tuple[str, int], str] = {}

    def holds(self, file: str) -> bool:
        return file in self._modules

    def manifest(self, name: str, original_hashes: Mapping[str, str] = {}) -> bytes:
        hashes = {
            os.path.relpath(file, self._root): sha256(each.source).hexdigest() for file, each in self._modules.items()
        }
        code = {file: original_hashes.get(digest, digest) for file, digest in hashes.items()}
        return ReleaseManifest(name=name, code=code, packages=self.packages).canonical()

    def stored(self, folder: str, redactor: Redactor) -> bytes | None:
        """The files within the folder that the agent ran in, without their secrets."""
        files = {}
        for file, module in self._modules.items():
            if not (
                (name := os.path.relpath(file, folder)).startswith("..")
                or (is_never_recorded(file) and not _CODE.search(file))
            ):
                clean = (
                    code_without_secrets(module.source, redactor)
                    if _CODE.search(file)
                    else without_secret_settings(file, module.source, redactor)
                )
                files[name] = SourceFile(
                    text=redactor.scrub(clean).decode("latin-1"), sha256=sha256(module.source).hexdigest()
                )
        if not 0 < sum(len(file.text) for file in files.values()) <= MAX_SOURCE_BYTES:
            return None
        document = SourceFiles(import_path=[], files=files, packages={}, python="")
        return orjson.dumps(document.model_dump(), option=orjson.OPT_SORT_KEYS)

    def _imported(self, module: _Module, node: Node, name: str) -> Iterator[tuple[_Module, Node | None]]:
        """What an import, or a text that names a file, brings in. No node stands for a whole file."""
        for specifier in (text(each)[1:-1] for each in nodes_in(node) if each.type in ("string", "template_string")):
            if other := self._modules.get(self._imports[module.file].get(specifier, "")):
                specifiers = (each for each in nodes_in(node) if each.type == "import_specifier")
                theirs = next(
                    (
                        text(each.child_by_field_name("name"))
                        for each in specifiers
                        if text(each.named_children[-1]) == name
                    ),
                    "",
                )
                declared = other.bearing_on.get(theirs)
                yield from [(other, each) for each in declared] if declared else [(other, None)]

    def _handed_in(self, module: _Module, node: Node, names: set[str]) -> Iterator[tuple[_Module, Node | None]]:
        """What makes the object of a method, or calls a function whose parameters this code has closed over."""
        for holder in holders_of(node):
            parameters = holder.child_by_field_name("parameters") or holder.child_by_field_name("parameter")
            is_its_object = holder.type in (*CLASSES, "object") and "this" in names
            if is_its_object:
                yield module, holder
            if is_its_object or (holder.type in FUNCTIONS and names & set(re.findall(r"[\w$]+", text(parameters)))):
                for other in self._modules.values():
                    yield from ((other, call) for call in other.bearing_on.get(own_name(holder) + "()", ()))

    def _leads_to(self, module: _Module, node: Node | None) -> Iterator[tuple[_Module, Node | None]]:
        if node is None:
            yield from (
                (self._modules[file], None) for file in self._imports[module.file].values() if file in self._modules
            )
            return
        yield from self._imported(module, node, "")
        inner = list(nodes_in(node))
        names = {text(each) for each in inner if each.type in (*_NAMES, "this")}
        yield from self._handed_in(module, node, names)
        scopes = {*holders_of(node), node}
        for name in names:
            for other in module.bearing_on.get(name, ()):
                if other.type == "import_statement":
                    yield from self._imported(module, other, name)
                    yield (
                        module,
                        other.child_by_field_name("source")
                        if text(other.child_by_field_name("source"))[1] != "."
                        else node,
                    )
                elif _can_be_seen(other, scopes, name):
                    yield module, other
                    if other.type == "variable_declarator" and any(
                        each.type == "export_statement" for each in holders_of(other)
                    ):
                        yield from self._changes_by_importers(module, name)

    def _changes_by_importers(self, module: _Module, name: str) -> Iterator[tuple[_Module, Node]]:
        for file, importer in self._modules.items():
            bearing = importer.bearing_on.get(name, ()) if module.file in self._imports[file].values() else ()
            if any(each.type == "import_statement" for each in bearing):
                yield from ((importer, each) for each in bearing if each.type.endswith("_expression"))

    def _version_of(self, module: _Module, start: Node | None) -> str:
        seen, pending = {(module, start)}, [(module, start)]
        while pending:
            pending += (new := [each for each in set(self._leads_to(*pending.pop())) if each not in seen])
            seen.update(new)
        pieces = {node.text or b"" if node else own.source for own, node in seen}
        used = (
            f"{name} {version}".encode()
            for name, version in self.packages.items()
            if any(name.encode() in p for p in pieces)
        )
        return sha256(b"\0".join(sorted({*pieces, *used}))).hexdigest()[:16]

    def version_of(self, file: str, line: int, function: Node | None = None) -> str:
        """Of a function that was found, or of the tool that is declared on this line. Empty if the file is not known."""
        if (module := self._modules.get(file)) is None:
            return ""
        place = (file, function.start_byte if function else -line)
        if place not in self._versions:
            nodes = nodes_in(module.root) if module.root else ()
            if function:  # a loader may have changed the source, and then the whole file counts
                own = (each for each in nodes if each.byte_range == function.byte_range and each.text == function.text)
            else:
                own = (each for each in nodes if each.type == "call_expression" and each.start_point.row + 1 == line)
            self._versions[place] = self._version_of(module, next(own, None))
        return self._versions[place]


def _can_be_seen(code: Node, scopes: set[Node], name: str) -> bool:
    """Whether code that bears on a name is about the variable that is seen from within these scopes."""
    block = next(each for each in holders_of(code) if each.type in ("statement_block", "program"))
    if block in scopes or block.type == "program":
        return True
    if code.type in ("variable_declarator", *_DECLARATIONS):
        return False
    # It is an assignment elsewhere, which counts unless its own function declares the name.
    function = next((each for each in holders_of(code) if each.type in FUNCTIONS), None)
    declared = (
        (first_part(each) for each in nodes_in(function) if each.type in ("variable_declarator", "required_parameter"))
        if function
        else ()
    )
    return not any(name in re.findall(r"[\w$]+", each) for each in declared)
