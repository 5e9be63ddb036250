import pytest

from tests.agents.concurrent_agents import repeated
from tests.support import cli, sql


def replayed(*words):
    return cli("replay", "latest", "--agent", "concurrent_agents:repeated", "--json", *words)


@pytest.mark.parametrize("name", ["identical_tasks", "identical_threads", "completed_tasks", "completed_threads"])
def test_a_hundred_races_under_jitter_all_replay_as_they_ran(name):
    outcome = repeated(name, 100)
    orders = {
        str(sorted(range(4), key=race.__getitem__) if isinstance(race, list) else [word[0] for word in race.split()])
        for race in outcome
    }
    done = replayed()
    assert (done.status, done.json["outcome"], done.json["divergence"]) == (0, outcome, None)
    assert len(orders) > 5


@pytest.mark.parametrize(
    ("name", "sensitive"), [("completed_tasks", True), ("completed_threads", True), ("identical_tasks", False)]
)
def test_schedule_sensitivity_is_reported_only_where_order_matters(name, sensitive):
    repeated(name, 1)
    done = replayed("--check-schedule")
    assert (done.status, done.json["schedule_sensitive"], "SCHEDULE_SENSITIVITY" in done.codes) == (
        sensitive,
        sensitive,
        sensitive,
    )
    assert sql("SELECT schedule_sensitivity_rate AS rate FROM replay_quality") == [{"rate": int(sensitive)}]


@pytest.mark.parametrize("name", ["looked_at_late", "overtaken_after_its_call"])
def test_the_order_in_which_threads_finish_is_kept_however_the_machine_delays_them(name):
    outcome = repeated(name, 2)
    done = replayed()
    assert (done.status, done.json["outcome"], done.json["divergence"]) == (0, outcome, None)
