"""A run is replayed on the source and the packages that it had, with no repository."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from backtrail.errors import FormatError, InputError
from backtrail.replay.host.packages import pins_of
from backtrail.replay.host.released import write_source
from backtrail.schemas.sources import SourceFile, SourceFiles
from tests.replaying import spooled
from tests.support import cli, python, rewrite_bundles, shell, verified

SECRET = "sk-" + "a1B2" * 10
AGENT = f"""
from pathlib import Path
import backtrail, greeting
from shop.prices import total
KEYS = ["{SECRET}"]
DB_PASSWORD = "tiger"
PROMPT = (Path(__file__).parent / "prompts" / "system.txt").read_text()
@backtrail.tool(effect=True)
def send(text): print("sent")
@backtrail.agent
def main(): send(f"{{PROMPT}} {{greeting.WORD}} {{total()}} {{open('orders.json').read()}}")
if __name__ == "__main__": main()
"""


def publish(version, word):
    """A wheel in a local index, and the same package where the agent imports it from."""
    info = f"greeting-{version}.dist-info"
    files = {
        "greeting/__init__.py": f"WORD = {word!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    shutil.rmtree("site-packages", ignore_errors=True)
    with zipfile.ZipFile(f"wheels/greeting-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.extractall("site-packages")


@pytest.fixture
def project(monkeypatch):
    for folder in ("wheels", "shop", "prompts"):
        os.mkdir(folder)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site-packages"))
    monkeypatch.setenv("UV_FIND_LINKS", os.path.abspath("wheels"))
    publish("1.0", "hello")
    files = {"app.py": AGENT, "shop/__init__.py": "", "shop/prices.py": "def total(): return 5"}
    for name, text in (files | {"prompts/system.txt": "Be fair.", "orders.json": '["personal"]'}).items():
        Path(name).write_text(text)


def test_a_run_replays_in_full_after_its_source_is_rewritten_and_a_package_upgraded(project, home):
    python("app.py")
    function = verified().graph.key.run_id
    assert shell("record", "--", "python", "app.py").status == 0
    publish("2.0", "howdy")
    Path("shop/prices.py").write_text("def total(): return 6")
    Path("prompts/system.txt").write_text("Be quick.")
    today = cli("replay", function, "--agent", "app:main", "--json").json
    assert (today["diverged"], "packages/greeting" in today["release_changes"]) == (True, True)
    os.remove("app.py")
    for words in ([function, "--agent", "app:main"], ["latest", "--", "python", "app.py"]):
        done = shell("replay", "--as-released", "--json", *words)
        assert (done.json["status"], done.json["divergence"], done.json["release_changes"]) == (
            "FULL_REPLAY",
            None,
            [],
        ), done.err
        assert "sent" not in done.err
    assert len(list(home.glob("environments/*/built"))) == 1
    assert cli("release", "checkout", function, "restored", "--packages").status == 0
    restored = subprocess.run(
        ["restored/.venv/bin/python", "-I", "-c", "import greeting; print(greeting.WORD)"], capture_output=True
    )
    assert (restored.stdout, Path("restored/prompts/system.txt").read_text()) == (b"hello\n", "Be fair.")
    assert not Path("restored/orders.json").exists()


def test_the_stored_source_has_no_secret_is_kept_once_and_goes_with_its_tenant(project, home):
    python("app.py"), python("app.py")
    assert b"def total()" in spooled()
    assert (SECRET.encode() in spooled(), b"tiger" in spooled()) == (False, False)
    cli("runs")
    assert len(list(home.glob("blobs/default/source/*/*.bundle"))) == 1
    cli("erase", "--tenant", "default")
    assert list(home.glob("blobs/default/source/*/*.bundle")) == []


@pytest.mark.parametrize("setting", [{"BACKTRAIL_TIER": "2"}, {"BACKTRAIL_STORE_SOURCE": "false"}])
def test_source_can_be_kept_out_of_the_store(project, setting):
    python("app.py", env=setting)
    assert b"def total()" not in spooled()
    done = cli("replay", "latest", "--as-released", "--agent", "app:main")
    assert (done.status, "source was not stored" in done.err) == (3, True)


def test_code_from_the_store_needs_a_trusted_signature_and_the_sandbox(project):
    python("app.py")
    words = ["replay", "latest", "--as-released", "--agent", "app:main"]
    assert "needs the sandbox" in cli(*words, "--no-sandbox").err
    rewrite_bundles(verified().graph.key.run_id, lambda bundle: {"manifests": []})
    assert "signed by a key that you trust" in cli(*words).err


def test_a_recording_cannot_name_an_option_an_address_or_a_path_outside(tmp_path):
    for packages in ({"--index-url": "1"}, {"a": "1 --hash=x"}, {"a @ https://example.com/a.whl#": "1"}):
        with pytest.raises(InputError, match="no package and version"):
            pins_of(packages)
    source = SourceFiles(import_path=[], files={"../x": SourceFile(text="", sha256="")}, packages={}, python="3.11")
    with pytest.raises(FormatError, match="outside its folder"):
        write_source(source, None, tmp_path)
