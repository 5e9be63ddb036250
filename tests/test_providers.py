"""Each provider's own SDK against a mock: the call is known for a model's, its tokens are as billed, and it replays."""

import base64
import json
import struct
import zlib

import pytest

from backtrail.providers import anthropic
from backtrail.providers.reading import read_answer, recognise
from backtrail.providers.usage import CUT_SHORT
from backtrail.schemas.bodies import ModelOutput, SideEffect
from tests.replaying import assert_replays_in_full, record_app, replay_app
from tests.support import http_server, verified

SECRET = "sk-ant-api03-" + "plum7" * 18
CLAUDE = "anthropic.claude-sonnet-4-20250514-v1:0"
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 5, "output_tokens": 7}
CONVERSE_USAGE = {"inputTokens": 10, "cacheReadInputTokens": 100, "cacheWriteInputTokens": 5, "outputTokens": 7}


def aws_events(events):
    def framed(kind, payload):
        named = {b":event-type": kind.encode(), b":message-type": b"event"}
        headers = b"".join(struct.pack(f">B{len(n)}sBH", len(n), n, 7, len(v)) + v for n, v in named.items())
        frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        return frame + struct.pack(">I", zlib.crc32(frame))

    return [framed(kind, json.dumps(event).encode()) for kind, event in events]


def claude_message(words):
    content = [{"type": "text", "text": "".join(words)}] if words else []
    return {"type": "message", "id": "m", "role": "assistant", "model": "claude", "content": content, "usage": USAGE}


def claude_events(words):
    return [
        {"type": "message_start", "message": claude_message([])},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": w}} for w in words),
        {"type": "message_stop"},
    ]


def answer(path, body, words):
    """A JSON body, or the chunks of a stream."""
    match path.rpartition("/")[2].rpartition(":")[2]:
        case "converse":
            message = {"role": "assistant", "content": [{"text": "".join(words)}]}
            return {"output": {"message": message}, "stopReason": "end_turn", "usage": CONVERSE_USAGE}
        case "converse-stream":
            deltas = [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": word}}) for word in words]
            return aws_events([*deltas, ("metadata", {"usage": CONVERSE_USAGE})])
        case "invoke" | "rawPredict":
            return claude_message(words)
        case "invoke-with-response-stream":
            encoded = (base64.b64encode(json.dumps(event).encode()).decode() for event in claude_events(words))
            return aws_events(("chunk", {"bytes": chunk}) for chunk in encoded)
        case "streamRawPredict":
            return [f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in claude_events(words)]
        case "chat":
            lines = [{"model": "llama", "message": {"role": "assistant", "content": word}} for word in words]
            lines[-1] |= {"done": True, "prompt_eval_count": 115, "eval_count": 7}
            return [json.dumps(line).encode() + b"\n" for line in lines]
        case "embed":
            return {"model": "llama", "embeddings": [[0.5]], "prompt_eval_count": 115}
        case "embeddings":
            return {"data": [{"index": 0, "embedding": [0.5]}], "usage": {"prompt_tokens": 115}}


def model_saying(*words):
    def respond(handler, body):
        given = answer(handler.path, body, words)
        handler.reply(given) if isinstance(given, dict) else handler.stream(given)

    return http_server(respond)


HEAD = f"""
    import json, os
    url, turns, claude = os.environ["URL"], [{{"role": "user", "content": "Hi"}}], "{CLAUDE}"
    def bedrock():
        import boto3
        keys = {{"aws_access_key_id": "mock", "aws_secret_access_key": "only-for-the-mock"}}
        return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    def vertex():
        import anthropic
        return anthropic.AnthropicVertex(region="x", project_id="p", access_token="only-for-the-mock", base_url=url).messages
    invoked = {{"modelId": claude, "body": json.dumps({{"anthropic_version": "1", "messages": turns}})}}
    conversed = {{"modelId": claude, "messages": [{{"role": "user", "content": [{{"text": "Hi"}}]}}]}}
    @backtrail.agent
    def main():
        """
CACHED, PLAIN = (115, 100, 5, 7), (115, None, None, 7)
CALLS = {
    "converse": ('return bedrock().converse(**conversed)["output"]["message"]["content"][0]["text"]', CACHED),
    "converse stream": (
        'return "".join(e["contentBlockDelta"]["delta"]["text"] for e in bedrock().converse_stream(**conversed)["stream"] if "metadata" not in e)',
        CACHED,
    ),
    "invoke": ('return json.load(bedrock().invoke_model(**invoked)["body"])["content"][0]["text"]', CACHED),
    "invoke stream": (
        'return "".join(json.loads(e["chunk"]["bytes"]).get("delta", {}).get("text", "") for e in bedrock().invoke_model_with_response_stream(**invoked)["body"])',
        CACHED,
    ),
    "vertex": ("return vertex().create(model=claude, messages=turns, max_tokens=9).content[0].text", CACHED),
    "vertex stream": (
        'with vertex().stream(model=claude, messages=turns, max_tokens=9) as said: return "".join(said.text_stream)',
        CACHED,
    ),
    "ollama": (
        'import ollama; return "".join(p.message.content for p in ollama.Client(url).chat(claude, turns, stream=True))',
        PLAIN,
    ),
}


def tokens(call):
    return call.input_tokens, call.cached_tokens, call.cache_write_tokens, call.output_tokens


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_a_models_with_its_tokens_and_is_made_anew_when_that_is_asked_for(name):
    source, billed = CALLS[name]
    with model_saying("Good ", "day") as (url, seen):
        assert record_app(HEAD + source, URL=url) == "Good day"
        graph = verified().graph
        (call,) = (event.body for event in graph.of(ModelOutput))
        assert (call.name, call.ending, tokens(call), list(graph.of(SideEffect))) == (CLAUDE, "returned", billed, [])
        assert_replays_in_full("Good day", URL=url)
        assert (replay_app("--live", "model", URL=url)["live_called"], len(seen)) == (["model"], 2)


@pytest.mark.parametrize("name", ["converse stream", "invoke stream", "ollama"])
def test_a_secret_that_spans_a_streams_frames_is_redacted_and_the_frames_still_check(name):
    with model_saying("Use ", SECRET[:30], SECRET[30:]) as (url, _):
        record_app(HEAD + CALLS[name][0], URL=url)
    graph = verified().graph
    (call,) = graph.of(ModelOutput)
    said = read_answer(call.body.api, graph.payloads.get(call, "response")).text
    assert said.startswith("Use [REDACTED:")
    assert "plum7" not in said
    assert_replays_in_full(said, URL=url)


def test_embeddings_are_shown_by_their_number():
    assert read_answer("embeddings", b'{"data": [{"embedding": [0.5]}, {"embedding": [0.1]}]}').text == "[2 embeddings]"


def test_embeddings_are_model_calls():
    source = """import ollama, openai
        first = openai.OpenAI(base_url=url + "/v1", api_key="only-for-the-mock").embeddings.create(model="e", input="Hi")
        return [first.data[0].embedding, ollama.Client(url).embed("e", "Hi").embeddings[0]]"""
    with model_saying() as (url, _):
        record_app(HEAD + source, URL=url)
    calls = [(event.body.api, event.body.input_tokens) for event in verified().graph.of(ModelOutput)]
    assert calls == [("embeddings", 115), ("ollama_embed", 115)]
    assert_replays_in_full([[0.5], [0.5]], URL=url)


@pytest.mark.parametrize(
    ("api", "response", "billed"),
    [
        ("chat", {"usage": {"prompt_tokens": 10_010, "cache_read_input_tokens": 10_000}}, (10_010, 10_000, None, None)),
        (
            "responses",
            {"usage": {"input_tokens": 9, "output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 40}}},
            (9, None, 50, 40),
        ),
        (
            "generate",
            {"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 10, "thoughtsTokenCount": 40}},
            (9, None, 50, 40),
        ),
        (
            "chat",
            {"choices": [{"message": {"content": "cut \ud83e"}}], "usage": {"prompt_tokens": 7}},
            (7, None, None, None),
        ),
    ],
)
def test_tokens_are_counted_once_and_as_billed(api, response, billed):
    read = read_answer(api, json.dumps(response).encode())
    assert (read.input_tokens, read.cached_tokens, read.output_tokens, read.reasoning_tokens) == billed


@pytest.mark.parametrize("path", ["/api/chat", "/model/7/invoke", "/v1/messages", "/embeddings"])
def test_an_applications_own_route_is_no_model_call(path):
    assert recognise("POST", f"https://shop.example{path}", b'{"text": "hello"}') is None


def test_a_stream_that_ends_in_an_error_is_cut_short_whatever_its_start_said():
    start = {"type": "message_start", "message": {"stop_reason": "end_turn", "usage": {"output_tokens": 1}}}
    frames = (start, {"type": "error", "error": {"type": "overloaded_error"}})
    stream = "".join(f"event: {frame['type']}\ndata: {json.dumps(frame)}\n\n" for frame in frames)
    assert CUT_SHORT in anthropic.read_answer(stream.encode()).terms
