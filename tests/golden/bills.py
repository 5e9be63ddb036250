"""Runs that providers bill in different ways, each beside its bill, worked out from the listed rates.

As a program it records them all, through a proxy of its own on loopback that gives the answers and forwards nothing.
`bills_2.0.0.tar.gz` is the data folder that release 2.0.0 made of them, with its tables filled and no private key.
"""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import backtrail

OPENAI, ANTHROPIC = "api.openai.com/v1", "api.anthropic.com/v1"
GOOGLE = "generativelanguage.googleapis.com/v1beta"
TURNS = [{"role": "user", "content": "Where is my parcel?"}]


def call(address, asked, answer, status=200, headers=None):
    """One exchange. With nothing `asked`, it is a GET."""
    return address, asked, answer, status, headers or {}


def chat(model, usage=None, at=OPENAI, headers=None, **more):
    usage = {"prompt_tokens": 2000, "completion_tokens": 500} | (usage or {})
    choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": "On its way"}}
    answer = {"model": model, "choices": [choice], "usage": usage, **more}
    return call(f"{at}/chat/completions", {"model": model, "messages": TURNS}, answer, headers=headers)


def claude_answer(**usage):
    usage = {"input_tokens": 2000, "output_tokens": 500} | usage
    return {"type": "message", "model": "claude-haiku-4-5-20251001", "stop_reason": "end_turn", "usage": usage}


def claude(**usage):
    return call(f"{ANTHROPIC}/messages", {"model": "claude-haiku-4-5", "messages": TURNS}, claude_answer(**usage))


def response(**more):
    usage = {"input_tokens": 2000, "output_tokens": 500}
    return {"id": "resp_7", "model": "gpt-5", "status": "completed", "usage": usage} | more


def responses(answer, path="responses"):
    return call(f"{OPENAI}/{path}", {"model": "gpt-5", "input": "Where?"}, answer)


_QUEUED = responses(response(status="queued", usage=None))
_BATCH = call(f"{ANTHROPIC}/messages/batches", {"requests": []}, {"id": "batch_1"})
_BATCH_LINE = json.dumps({"custom_id": "a", "result": {"message": claude_answer()}}) + "\n"
_AUDIO = {"prompt_tokens_details": {"audio_tokens": 1500}, "completion_tokens_details": {"audio_tokens": 400}}
_IMAGE = {"input_tokens": 50, "output_tokens": 4000, "input_tokens_details": {"text_tokens": 50, "image_tokens": 0}}
_INTERACTION = {"total_input_tokens": 2000, "total_output_tokens": 100, "total_thought_tokens": 400}
_COHERE = {"billed_units": {"input_tokens": 2000, "output_tokens": 500}, "tokens": {"input_tokens": 2600}}

# By session: the bill in millionths of a dollar, or why it is not known; and then the run's exchanges.
BILLS = {
    "text": (2000 * 2.5 + 500 * 10, chat("gpt-4o")),
    "audio": (500 * 2.5 + 1500 * 32 + 100 * 10 + 400 * 64, chat("gpt-audio", _AUDIO)),
    "priority": (2000 * 4.25 + 500 * 17, chat("gpt-4o", service_tier="priority")),
    "host": (2000 * 0.35 + 500 * 0.75, chat("gpt-oss-120b", at="api.cerebras.ai/v1")),
    "stated": (31_000, chat("gpt-4o", {"cost": 0.031}, at="openrouter.ai/api/v1")),
    "stated_in_header": (7000, chat("ours", at="gateway.internal", headers={"x-litellm-response-cost": "0.007"})),
    "cache_for_an_hour": (
        2000 + 500 * 5 + 3000 * 2 + 1000 * 1.25,
        claude(
            cache_creation_input_tokens=4000,
            cache_creation={"ephemeral_1h_input_tokens": 3000, "ephemeral_5m_input_tokens": 1000},
        ),
    ),
    "searches": (2000 + 500 * 5 + 3 * 10_000, claude(server_tool_use={"web_search_requests": 3})),
    "compaction": (
        92_000 + 3500 * 5,
        claude(
            iterations=[
                {"type": "compaction", "input_tokens": 90_000, "output_tokens": 3000},
                {"type": "message", "input_tokens": 2000, "output_tokens": 500},
            ]
        ),
    ),
    "compact": (2000 * 1.25 + 500 * 10, responses(response(object="response.compaction"), "responses/compact")),
    "background": (2000 * 1.25 + 500 * 10, _QUEUED, *[call(f"{OPENAI}/responses/resp_7", None, response())] * 2),
    "image": (
        50 * 5 + 4000 * 40,
        call(
            f"{OPENAI}/images/generations",
            {"model": "gpt-image-1", "prompt": "A parcel"},
            {"data": [{"b64_json": "AAAA"}], "usage": _IMAGE},
        ),
    ),
    "interaction": (
        2000 * 0.5 + 500 * 3,
        call(
            f"{GOOGLE}/interactions",
            {"model": "gemini-3-flash-preview", "input": "Where?"},
            {"id": "i", "status": "completed", "usage": _INTERACTION},
        ),
    ),
    "cohere": (
        2000 * 2.5 + 500 * 10,
        call(
            "api.cohere.com/v2/chat",
            {"model": "command-a-03-2025", "messages": TURNS},
            {"finish_reason": "COMPLETE", "usage": _COHERE},
        ),
    ),
    "batch": (2 * (2000 * 0.5 + 500 * 2.5), _BATCH, call(f"{ANTHROPIC}/messages/batches/batch_1/results", None, _BATCH_LINE * 2)),
    "refused_first": (2000 * 2.5 + 500 * 10, call(*chat("gpt-4o")[:2], {"error": {}}, 429), chat("gpt-4o")),
    "no_model": (0, call("shop.example/orders", {"item": 7}, {"usage": {"pallets": 2}})),
    "reseller": ("unknown_host", chat("gpt-4o"), chat("gpt-4o", at="models.example/v1")),
    "new_unit": ("unknown_usage", chat("gpt-4o", {"hologram_seconds": 4})),
    "left_in_background": ("unfinished", _QUEUED),
    "batch_not_fetched": ("unfinished", _BATCH),
    "speech": ("unpriced_request", call(f"{OPENAI}/audio/speech", {"model": "tts-1", "input": "Hello"}, "RIFF")),
    "unknown_api": ("unpriced_request", call("models.example/rank", {"query": "a"}, {"usage": {"total_tokens": 90}})),
}  # fmt: skip


class _Proxy(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer, status, headers = self.server.next_reply
        body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def record_all():
    proxy = HTTPServer(("127.0.0.1", 0), _Proxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    for name, (_, *exchanges) in BILLS.items():
        with backtrail.run("a question", session=name):
            for address, asked, *proxy.next_reply in exchanges:
                connection = http.client.HTTPConnection("127.0.0.1", proxy.server_port, timeout=60)
                connection.request("POST" if asked else "GET", f"http://{address}", asked and json.dumps(asked))
                connection.getresponse().read()
                connection.close()


if __name__ == "__main__":
    record_all()
