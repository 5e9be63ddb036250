"""A release's id changes with its prompts and packages, and not with a run's input or the agent's own state."""

import json
import subprocess
from pathlib import Path

import pytest

import backtrail
from backtrail.producers.release import manifest, packages
from backtrail.producers.release.manifest import Entry, Release, derive_release
from tests.replaying import assert_replays_in_full, record_app, replay_app, run_app
from tests.support import cli, http_server, program, verified

HEAD = "import json, configparser\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


@pytest.fixture(autouse=True)
def fresh_caches():
    packages.installed.cache_clear()
    yield
    packages.installed.cache_clear()
    manifest.data_files_in_use.clear()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def derived(source, **options):
    write({"app.py": HEAD + source})
    return derive_release(Release(), Entry(str(Path("app.py").absolute()), **options))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("rules.md", "RULES = (HERE / 'rules.md').read_text()"),
        ("rules.md", "NAME: str = 'rules.md'\nwith open(NAME) as file: RULES = file.read()"),
        ("rules.md", "def text_of(name): return (HERE / name).read_text()\nRULES = text_of('rules.md')"),
        ("conf/app.ini", "settings = configparser.ConfigParser()\nsettings.read('conf/app.ini')"),
        ("system.md", "def main(): return open('system.md').read()"),
        ("a.txt", "def main():\n instructions = open('a.txt').read()"),
        ("prompts/de/refund.txt", "def main(name): return (HERE / 'prompts' / name).read_text()"),
        ("greeting.j2", "def main(templates): return templates.get_template('greeting.j2')"),
    ],
)
def test_a_prompt_or_a_file_that_is_read_at_import_is_in_the_release(name, source):
    write({name: "Be fair.", "unnamed.md": "Not read."})
    assert set(derived(source).code) == {"app.py", name}


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("ticket.txt", "def main():\n prompt = open('ticket.txt').read()"),
        ("ticket.txt", "if __name__ == '__main__':\n ticket = open('ticket.txt').read()"),
        ("system_status.json", "def main(): return open('system_status.json').read()"),
        ("seen.json", "PATH = HERE / 'seen.json'\nSEEN = PATH.read_text()\ndef main(): PATH.write_text('[]')"),
        ("prompts/1.txt", "LOG = HERE / 'prompts'\ndef main(n): open(LOG / f'{n}.txt', 'w')"),
        ("credentials.json", "KEYS = json.load(open('credentials.json'))"),
    ],
)
def test_input_state_and_keys_are_not_in_the_release(name, source):
    write({name: "[]"})
    assert set(derived(source).code) == {"app.py"}


def test_what_a_recorded_program_reads_at_its_top_level_is_its_input():
    write({"ticket.txt": "Help", "system.md": "Be fair."})
    source = "ticket, rules = open('ticket.txt').read(), open('system.md').read()"
    assert set(derived(source, is_program=True).code) == {"app.py", "system.md"}


def test_the_release_lists_each_distribution_whose_part_of_a_shared_package_is_imported(monkeypatch):
    owners = {"kites": "kites/core.py", "kites_sqlite": "kites/store/sqlite.py", "kites_redis": "kites/store/redis.py"}
    for name, file in (owners | {"wind": "kites/weather/__init__.py", "PyString": "twine.py"}).items():
        write({f"site-packages/{file}": "", f"site-packages/{name}-1.0.dist-info/RECORD": f"{file},,\n"})
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    found = derived("import twine\nfrom kites.store.sqlite import Saver\nfrom kites import weather").packages
    assert set(found) == {"kites", "kites-sqlite", "wind", "pystring"}


def test_a_prompt_that_each_run_reads_makes_a_new_release_without_a_restart():
    source = """
    import pathlib
    @backtrail.agent
    def agent(): return open("system.md").read()
    def main():
        for text in ("Be fair.", "Be fair.", "Be very quick."):
            getattr(pathlib.Path("system.md"), "write_" + "text")(text)
            agent()
    """
    record_app(source)
    last, second, first = (run["release"] for run in cli("runs", "--json").json)
    assert first == second != last
    assert [change["what"] for change in cli("release", "diff", first, last, "--json").json["changes"]] == [
        "files/system.md"
    ]


def test_an_edited_prompt_is_another_release_for_a_replay_and_for_diff():
    write({"rules.md": "Be fair."})
    assert_replays_in_full(record_app("RULES = open('rules.md').read()\n@backtrail.agent\ndef main(): return RULES"))
    first = verified().graph.key.run_id
    write({"rules.md": "Be quick."})
    report = replay_app()
    assert (report["status"], report["release_changes"]) == ("COUNTERFACTUAL_REPLAY", ["files/rules.md"])
    run_app()
    assert cli("diff", first, "latest", "--json").json["same_release"] is False


def diff_of_the_last_two():
    return cli("diff", *(run["run_id"] for run in cli("runs", "--json").json[:2]), "--json").json


def test_diff_names_an_edited_file_that_only_git_puts_in_the_release():
    write({"rules.md": "Be fair."})
    for words in (["init", "-q"], ["add", "rules.md"]):
        subprocess.run([program("git"), *words], check=True)
    record_app("@backtrail.agent\ndef main(): return open('rules.md').read()")
    write({"rules.md": "Be quick."})
    run_app()
    found = diff_of_the_last_two()
    assert (found["first"], found["same_release"], "rules.md" in found["releases"]) == ("release", False, True)


def test_diff_does_not_call_releases_the_same_when_instructions_came_from_outside_them():
    import httpx2

    answer = {"choices": [{"message": {"role": "assistant", "content": "Hi"}}]}
    with http_server(lambda handler, _: handler.reply(answer)) as (url, _):

        def run_with(rules):
            with backtrail.run():
                body = {"model": "m", "messages": [{"role": "system", "content": rules}]}
                httpx2.post(f"{url}/v1/chat/completions", json=body)

        run_with("Be fair."), run_with("Be fair.")
        assert diff_of_the_last_two()["same_release"] is True
        run_with("Be quick.")
    found = diff_of_the_last_two()
    assert (found["first"], found["same_release"]) == ("unknown", None)
    assert "instructions differ" in found["releases"]


def test_diff_does_not_call_releases_the_same_that_have_no_id():
    for _ in range(2):
        with backtrail.run(release=backtrail.Alias("latest")):
            pass
    assert diff_of_the_last_two()["same_release"] is None
    for number in range(2):
        write({f"{number}.json": json.dumps([{"role": "user", "content": f"Hello {number}"}])})
    imported = (run["run_id"] for run in cli("import", "0.json", "1.json", "--json").json)
    assert cli("diff", *imported, "--json").json["same_release"] is None
