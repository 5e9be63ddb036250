"""ClickHouse's HTTP interface over chDB, so that several workers can share the one engine that a folder allows.

It only forwards SQL and data blocks. It checks no password, so it listens on loopback alone. The user `reader`
has `readonly = 1`. CONFIG is a ClickHouse configuration file, and PEM holds a key and a certificate for TLS.

    python infra/clickhouse_front.py FOLDER PORT [CONFIG [PEM]]
"""

import base64
import email
import re
import ssl
import sys
import tempfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import chdb

_INSERT = re.compile(rb"\s*(INSERT\s+INTO\s.+?)\s+FORMAT\s+(\w+)\s?", re.IGNORECASE | re.DOTALL)
_FORMAT = re.compile(r"\s+FORMAT\s+(\w+)\s*;?\s*$", re.IGNORECASE)
_TRANSPORT = re.compile(
    r"query|database|query_id|session_.*|.*http.*|wait_end_of_query|client_protocol_version|(de)?compress"
)


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def execute(folder: str, options: dict[str, str], body: bytes, *, is_read_only: bool) -> bytes:
    statement = b"\n".join(filter(None, (options.get("query", "").encode(), body)))
    with closing(chdb.connect(folder)) as connection:
        if database := options.get("database"):
            connection.query(f"USE `{database}`")
        if is_read_only:
            connection.query("SET readonly = 1")
        parameters = {
            name.removeprefix("param_"): value for name, value in options.items() if name.startswith("param_")
        }
        for name, value in options.items():
            if not name.startswith("param_") and not _TRANSPORT.fullmatch(name):
                connection.query(f"SET {name} = {_quoted(value)}")
        if insert := _INSERT.match(statement):
            with tempfile.NamedTemporaryFile() as block:
                block.write(statement[insert.end() :])
                block.flush()
                connection.query(f"{insert[1].decode()} FROM INFILE {_quoted(block.name)} FORMAT {insert[2].decode()}")
            return b""
        sql = statement.decode()
        named = _FORMAT.search(sql)
        result = connection.query(_FORMAT.sub("", sql), named[1] if named else "TabSeparated", params=parameters)
        return bytes(result.bytes())


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    folder = ""

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError("the client went away")
            return body
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def do_POST(self) -> None:
        options, body, code = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True)), self._body(), ""
        if self.headers.get_content_type() == "multipart/form-data":  # as a client sends long parameters
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            parts: Any = form.get_payload()
            options |= {
                part.get_param("name", header="content-disposition"): part.get_payload(decode=True).decode()
                for part in parts
            }
            body = b""
        user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).partition(b":")[0]
        try:
            answer = (
                execute(self.folder, options, body, is_read_only=user == b"reader")
                if body or "query" in options
                else b"Ok.\n"
            )
        except Exception as error:
            answer, code = str(error).encode(), (re.findall(r"Code: (\d+)", str(error)) or ["1"])[0]
        self.send_response(500 if code else 200)
        if code:
            self.send_header("X-ClickHouse-Exception-Code", code)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    folder, port, config, pem = [*sys.argv[1:], "", ""][:4]
    Front.folder = folder + (f"?config-file={config}" if config else "")
    with closing(chdb.connect(Front.folder)):  # keeps the engine up between requests
        server = ThreadingHTTPServer(("127.0.0.1", int(port)), Front)
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.serve_forever()
