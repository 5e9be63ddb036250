"""Agents of the golden home whose values are Backtrail's own classes. They must go on replaying, so they never change."""

import datetime

import backtrail

RELEASE = backtrail.Release("library-1", prompts={"system": "Cite your sources."}, derive=False)
LOADED = (backtrail.BrowserState, backtrail.DataState, backtrail.DevOpsState)


@backtrail.retriever(index="shelf-7", version="1")
def search(query):
    return [backtrail.Document(f"All about {query}.", "shelf", 0.9), backtrail.Document("Noise.", selected=False)]


@backtrail.memory(version="1")
def recall(name):
    written = datetime.datetime(2026, 1, 5, tzinfo=datetime.UTC)
    return backtrail.MemoryItem(name, "likes kites", written, "an-earlier-run")


@backtrail.tool(version="1")
def describe():
    return [
        backtrail.Alias("latest"),
        backtrail.Ref("w:1", "abc"),
        backtrail.DataState("orders", "snapshot-3"),
        backtrail.BrowserState("http://shop.invalid/"),
        backtrail.DevOpsState("staging"),
        backtrail.Release("inner"),
    ]


@backtrail.tool(effect=True, version="1", operation=lambda text: "post-1")
def post(text):
    return "posted"


@backtrail.policy(alternatives=["short", "long"], version="1")
def length(words):
    return "short" if words < 9 else "long"


@backtrail.agent(release=RELEASE, subjects=lambda reader, topic: [reader])
def librarian(reader, topic):
    documents, taste = search(topic), recall("taste")
    backtrail.claim(documents[0].content, sources=documents[:1])
    classes = [type(value) is getattr(backtrail, type(value).__name__) for value in (*describe(), documents[0], taste)]
    backtrail.verdict(documents[0], True, verifier="reader", version="1")
    backtrail.conclude(documents[0], passed=True)  # its hash covers the name of its class
    return {"best": documents[0], "taste": taste.content, "style": length(3), "classes": classes, "post": post(topic)}


@backtrail.agent(release=RELEASE)
def careless(topic):
    backtrail.verdict("one draft", True, verifier="reader", version="1")
    backtrail.conclude("another draft", passed=True)
    post(topic)
    raise KeyError(topic)
