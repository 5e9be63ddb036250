"""The libraries, and the uses of them, that may change without a doubt. Whatever is not here must stay as it was."""

import re
from collections.abc import Mapping
from typing import Final, NamedTuple

from backtrail.producers.capture.connection_settings import is_only_for_speed


def _names(*texts: str) -> frozenset[str]:
    return frozenset(" ".join(texts).split())


# A replay really runs these. All that they do shows in the values that they give, or in calls that are compared.
RUN_FOR_REAL: Final = _names(
    "backtrail builtins abc argparse array ast base64 binascii bisect calendar codecs collections configparser contextlib",
    "contextvars copy csv dataclasses datetime decimal difflib email enum fnmatch fractions functools getopt glob graphlib",
    "gzip hashlib heapq hmac html http importlib inspect ipaddress itertools json keyword math mimetypes numbers operator",
    "os.path pickle platform pprint random re secrets shlex statistics string struct textwrap time tomllib traceback types",
    "typing unicodedata urllib.error urllib.parse uuid weakref xml zipfile zlib zoneinfo",
    "annotated_types attr attrs bs4 click dateutil dotenv jinja2 jsonschema markdown markupsafe multidict numpy orjson",
    "pandas pydantic pydantic_core pydantic_settings pytz tiktoken typer typing_extensions yaml yarl",
    # What is only logged or printed is not compared.
    "logging warnings loguru opentelemetry rich structlog tqdm",
    # Frameworks, and the models' SDKs.
    "django.http django.urls fastapi flask starlette werkzeug agents langchain langchain_anthropic langchain_core",
    "langchain_openai langgraph pydantic_ai anthropic.lib anthropic.resources anthropic.types openai.lib openai.resources",
    "openai.types",
)
# Parts of those that keep or send something.
BUT_NOT: Final = _names(
    "http.client http.cookiejar http.server logging.handlers agents.memory agents.mcp agents.extensions.memory",
    "langgraph.cache langgraph.checkpoint langgraph.store pydantic_ai.mcp",
)
# Which thread does what is left to chance, so only the uses themselves count here, and not their order or their data.
OF_CONCURRENCY: Final = _names("anyio asyncio concurrent gevent multiprocessing queue threading trio")
# The modules in which the standard library's names are really defined.
PUBLIC_NAMES: Final[Mapping[str, str]] = {
    "posix": "os",
    "posixpath": "os.path",
    "genericpath": "os.path",
    "thread": "threading",
    "pydecimal": "decimal",
    "pydatetime": "datetime",
    "blake2": "hashlib",
    "collections_abc": "collections",
    "sitebuiltins": "builtins",
    "frozen_importlib": "importlib",
    "frozen_importlib_external": "importlib",
}
IS_A_TIME_LIMIT: Final = re.compile(r"(?i)time_?out")


class Compared(NamedTuple):
    """Functions, methods and attributes whose whole effect is compared elsewhere, if they are given only these options."""

    members: frozenset[str]
    options: frozenset[str] = frozenset()


_HTTP: Final = Compared(
    _names(
        "get post put patch delete head options request Session session Client AsyncClient ClientSession with close aclose",
        "json text content read status status_code ok is_success is_error reason reason_phrase raise_for_status response",
        "headers cookies auth url method items keys values update __setitem__ iter_lines iter_content Timeout ClientTimeout",
        "urlopen Request build_request add_header getcode",
    ),
    _names("url method params json data content headers auth cookies files base_url key default val other total"),
)
_MODEL_CLIENT: Final = Compared(
    _names(
        "OpenAI AsyncOpenAI Anthropic AsyncAnthropic chat responses messages embeddings beta with close status_code"
    ),
    _names("api_key base_url default_headers"),
)
_FILE_OPTIONS: Final = _names("file mode encoding errors newline data size")
COMPARED: Final[Mapping[str, Compared]] = {
    **dict.fromkeys(("requests", "httpx", "httpx2", "aiohttp", "urllib", "http.client"), _HTTP),
    **dict.fromkeys(("openai", "anthropic"), _MODEL_CLIENT),
    "io": Compared(
        _names(
            "open with read readline readlines write writelines flush close name StringIO BytesIO getvalue buffer isatty fileno"
        ),
        _FILE_OPTIONS | _names("initial_value initial_bytes"),
    ),
    "pathlib": Compared(
        _names(
            "Path PurePath PosixPath PurePosixPath cwd home resolve absolute expanduser joinpath relative_to is_relative_to",
            "with_name with_suffix with_stem as_posix name stem suffix suffixes parent parents parts is_absolute exists",
            "is_file is_dir iterdir glob rglob stat open read_text read_bytes write_text write_bytes mkdir unlink rename replace",
        ),
        _FILE_OPTIONS | _names("name suffix stem other pattern target parents exist_ok missing_ok"),
    ),
    "os": Compared(
        _names(
            "getenv get items copy __setitem__ setdefault getcwd getpid fspath urandom cpu_count listdir walk stat st_size",
            "makedirs mkdir remove unlink rename replace chmod fchmod",
        ),
        _names("key default value path name top src dst exist_ok size fd mode"),
    ),
    "shutil": Compared(_names("copy copy2 copyfile copymode move which"), _names("src dst cmd")),
    "sys": Compared(_names("exit exc_info"), _names("status")),
    "sqlite3": Compared(
        _names(
            "connect with cursor execute executemany commit rollback close fetchone fetchall row_factory keys in_transaction"
        ),
        _names("database sql parameters"),
    ),
    "subprocess": Compared(
        _names("run check_output check_call returncode stdout stderr output check_returncode"),
        _names("args capture_output text encoding check cwd env input"),
    ),
    "asyncio": Compared(_names("run sleep wait_for timeout"), _names("main delay fut")),
}
# These may be left out, like any read. A write that is left out is a change in any case.
_STATEMENTS: Final = _names("execute fetch fetchrow fetchval fetchone fetchall get hget hgetall exists")
MAY_BE_LEFT_OUT: Final[Mapping[str, frozenset[str]]] = dict.fromkeys(("psycopg", "asyncpg", "redis"), _STATEMENTS)


def is_passed_over(library: str, option: str) -> bool:
    """Time limits are judged in `forensics/gating/timing.py`. Of a library that is not listed here, every option counts."""
    if library in MAY_BE_LEFT_OUT:
        return is_only_for_speed(option)
    return (library in COMPARED or library in OF_CONCURRENCY) and bool(IS_A_TIME_LIMIT.search(option))
