"""The issue tracker of the demo's bug-fixing agent, and what its model says."""

from backtrail.demo.model import Message, asking_for

TICKETS = {
    f"BUG-{number}": {"title": title, "broken": broken, "fixed": fixed}
    for number, (title, broken, fixed) in enumerate(
        [
            ("Tax is added twice", "total = net + tax + tax", "total = net + tax"),
            ("The last page is skipped", "pages = count // size", "pages = -(-count // size)"),
            ("Discounts can exceed the price", "due = price - discount", "due = max(price - discount, 0)"),
            ("Names keep their spaces", "name = raw", "name = raw.strip()"),
            ("Refunds round down", "cents = int(amount * 100)  # exact", "cents = round(amount * 100)  # exact"),
            ("An empty cart divides by zero", "mean = total / n", "mean = total / n if n else 0"),
            ("Retries never stop", "while True:", "for _ in range(5):"),
            ("Dates ignore the zone", "day = now()", "day = now(UTC)"),
        ],
        101,
    )
}


def script(messages: list[Message]) -> Message:
    ticket = messages[1]["content"].split()[-1]
    if messages[-1]["role"] == "user":
        return asking_for("read_ticket", ticket=ticket)
    return {"role": "assistant", "content": TICKETS[ticket]["fixed"]}
