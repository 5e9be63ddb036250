"""JavaScript's values, which come already encoded, as a gateway takes them."""

import re
from functools import lru_cache
from typing import Any, Final

import orjson

from backtrail.producers.values.encoding import Encoded
from backtrail.schemas.loose_json import members, text_of

THROWN: Final = "thrown"  # the member of a stored error that holds it as JavaScript had it
_NEVER_SENT: Final = re.compile(r"ECONNREFUSED|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT")
_CUT_OFF: Final = re.compile(r'ECONNRESET|ETIMEDOUT|EPIPE|UND_ERR_|"(?:Abort|Timeout)Error"|ConnectionError')


def value_of(sent: Any) -> Encoded:
    return Encoded(orjson.dumps(members(sent).get("tree")), bool(members(sent).get("lossy")))


def arguments_of(sent: Any) -> dict[str, Any]:
    lossy, named = bool(members(sent).get("lossy")), members(members(sent).get("tree"))
    return {name: Encoded(orjson.dumps(tree), lossy) for name, tree in named.items()}


@lru_cache(maxsize=256)
def _class_named(name: str) -> type[Exception]:
    return type(name, (Exception,), {"__module__": "javascript"})


def error_of(sent: Any) -> Exception:
    """Its cause says, as a Python client's would, whether a request may have arrived. Anything can be thrown."""
    tree = members(sent).get("tree")
    fields = members(tree) if members(tree).get("$") == "js.error" else {"type": "Thrown", "v": tree}
    error = _class_named(re.sub(r"\W", "", text_of(fields.get("type")))[:100] or "Error")(text_of(fields.get("v")))
    vars(error)[THROWN] = Encoded(data := orjson.dumps(tree), False)
    text = data.decode()
    error.__cause__ = (
        ConnectionRefusedError() if _NEVER_SENT.search(text) else ConnectionError() if _CUT_OFF.search(text) else None
    )
    return error
