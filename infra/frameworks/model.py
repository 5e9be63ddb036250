"""A scripted librarian behind OpenAI's chat and Responses APIs: it finds the book, lends it, and says so."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

ANSWER = "The atlas is yours for three weeks."
_MODEL = "gpt-4o-2024-08-06"


def next_message(request: dict[str, Any]) -> dict[str, Any]:
    """The step follows from the tools' results that the conversation holds."""
    conversation = json.dumps([request.get(part) for part in ("instructions", "input", "messages")])
    offered = [tool.get("function", tool)["name"] for tool in request.get("tools") or ()]
    if re.search(r"loan L-\d", conversation):
        name, arguments = "submit" if "submit" in offered else "final_answer", {"answer": ANSWER}
    elif shelfmark := re.search(r"shelfmark ([A-Z]-\d+)", conversation):
        name, arguments = "lend", {"shelfmark": shelfmark[1]}
    else:
        name, arguments = "find_book", {"title": "atlas"}
    if not offered:  # the agent runs code that the model writes
        return {"content": f"Thought: go on.\n<code>\nprint({name}(**{arguments}))\n</code>"}
    if not (named := [tool for tool in offered if tool.endswith(name)]):
        return {"content": ANSWER}
    function = {"name": named[0], "arguments": json.dumps(arguments)}
    thought = "<next_thought>Go on.</next_thought>" if "<next_thought>" in conversation else None
    return {
        "content": thought,
        "tool_calls": [{"index": 0, "id": f"call_{name}", "type": "function", "function": function}],
    }


def as_a_response(message: dict[str, Any]) -> dict[str, Any]:
    said = {"type": "output_text", "text": message["content"], "annotations": []}
    output = [{"type": "message", "id": "said", "role": "assistant", "content": [said]}] if said["text"] else []
    for call in message.get("tool_calls", ()):
        output.append({"type": "function_call", "id": call["id"], "call_id": call["id"], **call["function"]})
    usage = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35}
    return {
        "id": "reply",
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "model": _MODEL,
        "output": output,
        "usage": usage,
    }


def as_openai_sends(message: dict[str, Any], request: dict[str, Any]) -> tuple[str, str]:
    """The content type, and the body."""
    if "input" in request:
        return "application/json", json.dumps(as_a_response(message))
    ending = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "total_tokens": 35}
    head = {"id": f"reply-{len(request['messages'])}", "created": 1, "model": _MODEL}
    if not request.get("stream"):
        choices = [{"message": message, **ending}]
        return "application/json", json.dumps({**head, "object": "chat.completion", "choices": choices, "usage": usage})
    pieces = [{"choices": [{"index": 0, "delta": message}]}, {"choices": [{"delta": {}, **ending}], "usage": usage}]
    events = [json.dumps({**head, "object": "chat.completion.chunk", **piece}) for piece in pieces]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))


@contextmanager
def serving() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yields the base URL, and the requests as they come."""
    requests: list[dict[str, Any]] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            content_type, body = as_openai_sends({"role": "assistant", **next_message(requests[-1])}, requests[-1])
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            """The table is all that is printed."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
