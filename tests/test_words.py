"""What counts as a word, and which of a run's texts a search looks at."""

import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from backtrail.evidence.escapes import readings_of
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.phrases import Phrase, find, words_of
from backtrail.evidence.words import folded, words_in
from backtrail.forensics.causes.matching import Needle
from backtrail.producers.log.writer import Content, json_content
from backtrail.providers.event_stream import Frame
from backtrail.schemas.bodies import ModelOutput, Task
from tests.support import KEY, Chain


def run_with(body, content):
    chain = Chain()
    chain.emit(body, [content])
    return Lineage(KEY, chain.events)


def run_saying(text):
    return run_with(Task(name="ask"), json_content("task", text))


def found_in(graph, terms):
    """The terms that a search finds. Each must be in the run's index entry too, or the run would never be read."""
    found = [term for term in terms if find(graph, [Phrase(term)])]
    assert all(Phrase(term).words <= words_of(graph) for term in found)
    return found


@pytest.mark.parametrize(
    ("text", "whole", "parts"),
    [
        ("İZMİR deposu", ["izmir", "İzmir deposu", "IZMIR"], ["zmi", "r"]),
        ("KIRMIZI ışık", ["kırmızı", "IŞIK"], ["k"]),
        ("किताबें मेज़ पर", ["किताबें", "मेज़ पर"], ["किताब", "ताबें", "मेज पर", "क"]),
        ("தமிழ்நாடு", ["தமிழ்நாடு"], ["தமிழ்", "நாடு"]),
        ("שָׁלוֹם", ["שָׁלוֹם"], ["לוֹם"]),
        ("Zoe\u0308 paid", ["ZOË"], ["zo"]),
        ("Rück\u00aderstattung", ["rückerstattung"], ["erstattung"]),
        ("❤\ufe0fORD-5 ´ORD-6", ["ord-5", "ord-6"], []),
        ("订单ORD-7已发货", ["ord-7", "发货"], ["rd-7"]),
        ("mia.li@example.com.", ["mia.li@example.com"], ["li@example.com", "mia.li@example.co"]),
    ],
)
def test_search_and_diagnosis_match_whole_words_in_any_script(text, whole, parts):
    assert found_in(run_saying(text), whole + parts) == whole
    assert [term for term in whole + parts if Needle(term).span_in(text)] == whole


def test_only_a_search_takes_a_plain_letter_for_one_with_an_accent():
    assert found_in(run_saying("Zoe\u0308 at the café"), ["zoe", "CAFE", "caf"]) == ["zoe", "CAFE"]
    assert not Needle("zoe").span_in("Zoë")


def test_a_match_is_placed_in_the_text_as_it_was_written():
    text = "Die Straße in İzmir: ORD-9."
    for span in (Phrase("ord-9").span_in(text), Needle("ORD-9").span_in(text)):
        assert text[slice(*span)] == "ORD-9"


def test_a_value_is_also_found_in_its_other_spellings():
    texts = ("leaves 2024-05-09T10:00:00Z", "on May 9th", "by Gift Card", "2024-05-091", "gift. Card")
    assert [text for text in texts if Needle("2024-05-09").is_in(text) or Needle("gift_card").is_in(text)] == [
        *texts[:3]
    ]


NOTE = "Björn 𠮷田\nINV-42"


@pytest.mark.parametrize(
    "text",
    [
        f"Got {json.dumps({'note': NOTE})} back",
        f"log: {json.dumps(json.dumps([NOTE]))}",
        json.dumps({"note": NOTE})[:-1],
        f"{NOTE!a}",
        f"{NOTE.encode()!r}",
        f"see /find?q={quote(json.dumps(NOTE))}",
        "<p>Bj&ouml;rn &#134071;&#x7530;&nbsp;INV-42</p>",
        "\x1b[1mBjörn\x1b[0m 𠮷田 \x1b[31mINV-42",
    ],
)
def test_escaped_text_is_found_as_a_person_would_type_it(text):
    assert found_in(run_saying(text), ["björn", "𠮷田", "INV-42", "INV-4", "jörn"]) == ["björn", "𠮷田", "INV-42"]


def test_what_only_looks_escaped_is_found_as_it_stands():
    terms = ["notes", r"C:\notes\today.txt", "100%aa", r"Zo\u00eb"]
    assert found_in(run_saying(r"C:\notes\today.txt is 100%aa, says Zo\u00eb"), [*terms, "zo"]) == terms


@given(st.text(st.sampled_from("\\uUxd8c30f%&#;[m\x1b")) | st.text(), st.text(min_size=1, max_size=4))
@example("\\ud83d \\U000fffff &#9999999; " + "\\" * 100_000, "x")
def test_whatever_a_phrase_matches_is_in_the_index(text, term):
    for reading in readings_of(text + term):
        if words_in(folded(term)) and Phrase(term).span_in(reading):
            assert Phrase(term).words <= words_in(folded(reading))


def events(*frames):
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames)


def binary(kind, frames):
    header = b"\x0b:event-type\x07\x00%c%s" % (len(kind), kind)
    return b"".join(Frame(header, json.dumps(frame).encode()).packed() for frame in frames)


PIECES = ("about vou", "cher V-", "77")
THINKING = [
    {"type": "content_block_delta", "index": index, "delta": {"type": "thinking_delta", "thinking": piece}}
    for index, piece in (*((0, piece) for piece in PIECES), (2, "next"))
]
RESPONSES = {
    "a streamed refusal": ("chat", events(*({"choices": [{"delta": {"refusal": p}}]} for p in PIECES))),
    "streamed speech": ("chat", events(*({"choices": [{"delta": {"audio": {"transcript": p}}}]} for p in PIECES))),
    "a second choice": (
        "chat",
        events(*({"choices": [{"index": n, "delta": {"content": p if n else "x"}}]} for p in PIECES for n in (0, 1))),
    ),
    "a field that no reader knows": ("chat", events({"choices": [{"message": {"musings": "".join(PIECES)}}]})),
    "a summary of reasoning": (
        "responses",
        events({"output": [{"type": "reasoning", "summary": [{"text": "".join(PIECES)}]}], "status": "completed"}),
    ),
    "streamed thinking": ("messages", events(*THINKING)),
    "thinking in binary frames": (
        "converse",
        binary(b"contentBlockDelta", ({"delta": {"reasoningContent": {"text": p}}} for p in PIECES)),
    ),
    "thinking in base64 chunks": (
        "invoke",
        binary(b"chunk", ({"bytes": base64.b64encode(json.dumps(frame).encode()).decode()} for frame in THINKING)),
    ),
}


@pytest.mark.parametrize("case", RESPONSES)
def test_all_that_a_model_said_is_searched_and_not_its_bookkeeping(case):
    api, response = RESPONSES[case]
    graph = run_with(ModelOutput("m", api=api, status=200), Content("response", response))
    assert found_in(graph, ["voucher V-77", "vou", "completed", "delta"]) == ["voucher V-77"]
