import pytest

from tests.support import ROOT, cli, program, python

RESULTS = {
    "coding": "max(len(xs), 1)",
    "research": "five working days",
    "browser": "Order 17 placed",
    "data": "12",
    "devops": "api:42",
}


@pytest.mark.parametrize("name", RESULTS)
def test_an_example_runs_raises_nothing_and_replays(name, monkeypatch):
    browser = {"CHROMIUM": program("chromium", "chromium-browser", "google-chrome")} if name == "browser" else {}
    assert RESULTS[name] in python(ROOT / "examples" / f"{name}.py", env=browser).out
    assert cli("verify", "latest", "--json").json["findings"] == []
    assert cli("audit").status == 0
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"))
    done = cli("replay", "latest", "--agent", f"{name}:agent", "--json")
    assert (done.status, done.json["status"]) == (0, "FULL_REPLAY")
    assert RESULTS[name] in str(done.json["outcome"])
