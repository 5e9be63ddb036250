"""Gives an OTLP request in protobuf the JSON form that the importer reads."""

from typing import Any

from google.protobuf import json_format

from backtrail.producers.importers.otlp import ReadAttributes, attribute_value


def _as_json(message: Any) -> Any:
    return json_format.MessageToDict(message, use_integers_for_enums=True)


def _other_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    is_plain = kind in ("string_value", "int_value", "bool_value")
    return getattr(value, kind) if is_plain else attribute_value(_as_json(value))


def _taken_attributes(span: Any) -> ReadAttributes:
    """Most are plain text, and a span may have hundreds, which the general conversion is slow to go through."""
    found = ReadAttributes((each.key, each.value.string_value or _other_value(each.value)) for each in span.attributes)
    span.ClearField("attributes")
    return found


def as_document(request: Any) -> Any:
    spans = (span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans)
    attributes = list(map(_taken_attributes, spans))
    document = _as_json(request)
    scopes = (scope for resource in document.get("resourceSpans", ()) for scope in resource.get("scopeSpans", ()))
    for span, own in zip((span for scope in scopes for span in scope.get("spans", ())), attributes, strict=True):
        span["attributes"] = own
    return document
