"""A research agent: retrieves documents, recalls a preference, and ties its claim to its sources."""

from datetime import UTC, datetime

from model import ask, scripted

import backtrail

LIBRARY = {
    "handbook/refunds": "A refund reaches the card within five working days.",
    "handbook/baggage": "Each passenger may check one bag.",
    "handbook/vouchers": "A refund may be taken as a voucher, which arrives at once.",
}


@backtrail.retriever(index="handbook-2026-03", version="overlap-1")
def search(query: str) -> list[backtrail.Document]:
    scores = {source: len(set(query.lower().split()) & set(text.lower().split())) for source, text in LIBRARY.items()}
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    return [backtrail.Document(LIBRARY[source], source, scores[source], selected=source in best[:2]) for source in best]


@backtrail.memory()
def preferred_style() -> backtrail.MemoryItem:
    return backtrail.MemoryItem("style", "one sentence", datetime(2026, 1, 5, tzinfo=UTC), source_run="onboarding")


@backtrail.agent(release="research-1")
def agent(question: str, model: str) -> str:
    documents = [document for document in search(question) if document.selected]
    answer = ask(model, f"In {preferred_style().content}: {question}\n" + "\n".join(d.content for d in documents))
    cited = backtrail.claim(answer, sources=documents[:1])
    supported = "five working days" in answer and "five working days" in documents[0].content
    backtrail.verdict(backtrail.candidate(answer, sources=[cited]), supported, verifier="quotation", version="1")
    backtrail.conclude(answer, passed=supported)
    return answer


if __name__ == "__main__":
    with scripted("It takes five working days.") as url:
        print(agent("When does a refund reach the card", url))
