"""Other programs that a run starts."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration


def _make_process(subprocess: Any, fields: Fields) -> Any:
    return subprocess.CompletedProcess(*(fields[name] for name in ("args", "returncode", "stdout", "stderr")))


INTEGRATION: Final = Integration(
    name="programs", versions="the standard library", forms={"subprocess:CompletedProcess": Form(vars, _make_process)}
)
