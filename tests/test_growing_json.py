"""Parsing only a request's new turns gives what parsing the whole does."""

import json
import random

import pytest

from backtrail.schemas.loose_json import parse
from backtrail.schemas.wire.growing_json import GrowingJson

TEXTS = ["hi", "]", '"]', ",", '","', '],"tools":[', "\ud800", "é"]


def changed(request, chance):
    text, turns = chance.choice(TEXTS), request["messages"]
    way = chance.randrange(12)
    if way == 0:
        turns[-1]["content"].append(text)
    elif way == 1:
        turns[-1]["content"][-1] += text
    elif way == 2:
        request["tools"].append(text)
    elif way == 3:
        request["messages"] = turns[-2:]
    elif way > 4:
        turns += [{"content": [text]} for _ in range(chance.randint(1, 2))]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_any_series_of_requests_is_read_as_a_whole_parse_reads_it(separators):
    chance = random.Random(7)
    for _ in range(200):
        request, reader, seen = {"messages": [{"content": ["a]"]}], "tools": ["t"]}, GrowingJson(), []
        for _ in range(12):
            changed(request, chance)
            data = json.dumps(request, separators=separators).encode()
            if chance.random() < 0.1:
                at = chance.randrange(len(data))
                data = data[:at] + chance.choice([b",", b',","', b",1]", b',1],"x":[2']) + data[at:]
            seen.append((reader.parse(data), parse(data)))
        assert all(got == whole for got, whole in seen)


def test_the_earlier_turns_are_not_parsed_again():
    reader = GrowingJson()
    trees = [reader.parse(json.dumps({"input": [{"n": n} for n in range(count)]}).encode()) for count in (1, 2, 4, 5)]
    assert trees[3]["input"][0] is trees[1]["input"][0]
