"""`evaluate`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import say, say_json, say_table, say_wrapped, styled
from backtrail.forensics.evaluating.history import Evaluated, Evaluation, Question
from backtrail.schemas.unscored import IN_WORDS, Unscored
from backtrail.wording import counted, dollars

_MAX_LISTED = 20
_NO_FAULT = (Unscored.NOT_APPLICABLE, Unscored.UNCLEAR)


def _say_runs(rows: Sequence[Evaluated], indent: str = "") -> None:
    """The newest."""
    cells = (
        [
            row.subject.key.run_id[:12],
            row.subject.session,
            f"{row.result.value:g}",
            " ".join(row.result.comment.split()),
        ]
        for row in rows[-_MAX_LISTED:]
    )
    say_table(["RUN", "SESSION", "VALUE", "COMMENT"], cells, indent, fits_width=True)
    if len(rows) > _MAX_LISTED:
        say(f"{indent}… and {len(rows) - _MAX_LISTED:,} older ones; --json lists them all")


def _say_unscored(evaluation: Evaluation) -> None:
    for why, count in Counter(row.result.unscored for row in evaluation.rows if row.result.unscored).most_common():
        is_a_fault = why not in _NO_FAULT
        say(
            styled(
                f"{counted(count, evaluation.terms.of)} got no value: {IN_WORDS[why]}.",
                "yellow" if is_a_fault else "dim",
            )
        )
        example = next(row for row in reversed(evaluation.rows) if row.result.unscored == why)
        if why != Unscored.NOT_APPLICABLE:
            say_wrapped(f"{example.subject.key.run_id[:12]}: {example.result.comment}")


def _say_agreement(evaluation: Evaluation, against: str) -> None:
    agreement, unit = evaluation.agreement, evaluation.terms.of
    say()
    if not (total := agreement.total):
        say(f"No {unit} has both a value and the score {against}.")
        return
    kappa = "" if agreement.kappa is None else f" Cohen's kappa is {agreement.kappa:.2f}."
    say(
        styled(
            f"It agrees with {against} on {agreement.agreed:,} of {counted(total, unit)} ({agreement.agreed / total:.0%}).",
            "bold",
        )
    )
    say(f"Always giving the commoner answer would agree on {agreement.baseline / total:.0%}.{kappa}")
    counts = [["flagged", agreement.both, agreement.only_flagged], ["passed", agreement.only_people, agreement.neither]]
    say_table(["", "PEOPLE: BAD", "PEOPLE: GOOD"], counts, "  ")
    if not (agreement.both or agreement.only_people):
        say("People found none bad. A score's name alone means above 0; for a scale, give a test such as 'rating>=4'.")
    if missed := [
        r for r in evaluation.rows if r.people is False and r.result.value is not None and not r.result.flagged
    ]:
        say("It passed these, which people found bad:")
        _say_runs(missed, "  ")


def _say_evaluation(evaluation: Evaluation, question: Question) -> None:
    terms, rows = evaluation.terms, evaluation.rows
    values = [row.result.value for row in rows if row.result.value is not None]
    flagged = [row for row in rows if row.result.flagged]
    _say_runs(flagged)
    mean = f" The mean is {sum(value / len(values) for value in values):.3g}." if set(values) - {0, 1} else ""
    verdict = f"flagged {len(flagged):,} of the {counted(len(values), terms.of)} that it scored.{mean}"
    say(styled(f"{terms.name} {verdict if values else 'scored nothing.'}", "bold"))
    _say_unscored(evaluation)
    if evaluation.left_out:
        say(styled(f"The sample or the limit left out {counted(evaluation.left_out, terms.of)}.", "dim"))
    if paid := sum(row.result.cost_usd or 0 for row in rows):
        say(f"The judge cost {dollars(paid)}.")
    if values:
        say(styled("The scores are saved." if question.save else "Nothing was saved; --save keeps the scores.", "dim"))
    if question.against:
        _say_agreement(evaluation, question.against)


def evaluate(arguments: Namespace) -> int:
    question = Question(
        spec=arguments.evaluator,
        where=arguments.where,
        limit=arguments.limit,
        against=arguments.against,
        save=arguments.save,
    )
    with deployed() as deployment:
        evaluation = reading_of(deployment, arguments).evaluate(question)
    if arguments.json:
        say_json([row.describe(with_people=bool(question.against)) for row in evaluation.rows])
    else:
        _say_evaluation(evaluation, question)
    return 3 if any(row.result.unscored not in ("", *_NO_FAULT) for row in evaluation.rows) else 0
