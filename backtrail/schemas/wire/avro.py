"""Generates the Avro schema of the current format: `python -m backtrail.schemas.wire.avro > event.vN.avsc`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from backtrail.schemas.bodies import BODIES, Body
from backtrail.schemas.events import Head, StoredPayload

_PRIMITIVES = {str: "string", int: "long", float: "double", bool: "boolean", bytes: "bytes"}


def current_schema() -> dict[str, Any]:
    hints = {name: hint for name, hint in get_type_hints(Head).items() if name != "body"}
    fields = [{"name": name, "type": _type(hint)} for name, hint in hints.items()]
    fields.append({"name": "body", "type": [_body(body) for body in BODIES]})
    fields.append({"name": "payloads", "type": _type(list[StoredPayload]), "doc": "Last, and outside the hash."})
    return {"type": "record", "name": "Event", "namespace": "backtrail", "fields": fields}


def _body(body: type[Body]) -> dict[str, Any]:
    defaults = body()
    fields = [
        {"name": field.name, "type": _type(field.type), "default": getattr(defaults, field.name)}
        for field in dataclasses.fields(body)
    ]
    return {"type": "record", "name": body.__name__, "doc": body.__doc__, "fields": fields}


def _type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return ["null", _type(arguments[0])]
    if origin in (list, Sequence):
        return {"type": "array", "items": _type(arguments[0])}
    if origin is Mapping:
        return {"type": "map", "values": _type(arguments[1])}
    if is_typeddict(hint):
        fields = [{"name": name, "type": _type(inner)} for name, inner in get_type_hints(hint).items()]
        return {"type": "record", "name": hint.__name__, "fields": fields}
    return _PRIMITIVES[hint]


if __name__ == "__main__":
    print(json.dumps(current_schema(), indent=1))
