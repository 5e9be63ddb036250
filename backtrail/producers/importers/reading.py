"""Reads JSON and JSON Lines as people really save them: with a byte-order mark, in UTF-16, with CRLF, or gzipped."""

import json
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, Final

from backtrail.common.compression import inflate
from backtrail.common.memory import limit_bytes
from backtrail.errors import InputError

MAX_FILE_BYTES: Final = 1024**3
_COPIES: Final = 12  # of a file that reading it may hold at once, as bytes, as text and as values
_BYTES_A_VALUE: Final = 400
_BLOCK_BYTES: Final = 16 * 1024**2
_SPACE: Final = re.compile(r"[\s\ufeff\x1a\x1e]*")


def _too_large(path: Path, max_bytes: int) -> InputError:
    why = "" if max_bytes == MAX_FILE_BYTES else f" with {limit_bytes() // 1024**2:,} MB of memory"
    return InputError(f"{path} holds more than {max_bytes // 1024**2:,} MB, which is the limit{why}; split it")


def read_documents(path: Path, unzip: Callable[[bytes, str, int], bytes]) -> list[Any]:
    max_bytes = min(MAX_FILE_BYTES, limit_bytes() // _COPIES)
    try:
        if path.stat().st_size > max_bytes:
            raise _too_large(path, max_bytes)
        with path.open("rb") as file:
            data = b"".join(islice(iter(lambda: file.read(_BLOCK_BYTES), b""), max_bytes // _BLOCK_BYTES + 1))
        data = inflate(data, "gzip" if data.startswith(b"\x1f\x8b") else "identity", max_bytes)
        data = unzip(data, str(path), max_bytes) if data.startswith(b"PK\x03\x04") else data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except OverflowError:
        raise _too_large(path, max_bytes) from None
    except ValueError:
        raise InputError(f"{path} is a gzip file that is damaged or cut short") from None
    if data.startswith(b"BTBUNDLE"):
        raise InputError(f"{path} is an exported run; `backtrail verify` and `backtrail replay` take it as it is")
    if most_values_in(data) > (max_values := limit_bytes() // _BYTES_A_VALUE):
        raise InputError(
            f"{path} holds more than {max_values:,} values, which is the limit with {limit_bytes() // 1024**2:,} MB of memory; split it"
        )
    return parse_documents(data, str(path))


def most_values_in(data: bytes) -> int:
    """Without parsing it. Each takes some hundred bytes of memory, however few it takes in the file."""
    return sum(map(data.count, (b"{", b"[", b",")))


def parse_documents(data: bytes, where: str) -> list[Any]:
    """Every JSON value in `data`, one after another."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not {encoding} text at byte {error.start}; save it as UTF-8 JSON") from None
    # NaN and Infinity, which Python writes but JSON lacks, are kept as text.
    decoder, documents, position = json.JSONDecoder(parse_constant=str), [], 0
    while (position := _skip_space(text, position)) < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(f"{where} is not JSON: {error.msg}, line {error.lineno} column {error.colno}") from None
        except (RecursionError, ValueError):
            raise InputError(f"{where} is nested too deeply, or holds a number that is too long") from None
        documents.append(document)
    return documents


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def storable(value: Any, depth: int = 0) -> Any:
    """Parsed JSON that any JSON library can write again: no lone surrogate, no integer past 64 bits, no abyss."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    if not isinstance(value, list | dict):
        return value
    if depth > 100:
        raise InputError("a value is nested more than 100 deep")
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    return {storable(name): storable(item, depth + 1) for name, item in value.items()}
