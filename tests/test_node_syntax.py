"""What is added to a program's functions changes nothing, and a tool's version follows the code that it rests on."""

import subprocess
from pathlib import Path

import pytest

from backtrail.producers.node.sources import Sources
from backtrail.producers.node.syntax import instrumented
from infra import tools

AWKWARD = """
class Base { hello(name) { return `hello ${name}`; } }
class Child extends Base { #own = 1; static made = (n) => ({ n }); hello(name = "x", ...rest) { return super.hello(name) + arguments.length + this.#own; } }
function shadows(a) { var a; return a; }
function depth(n) { return n ? depth(n - 1) + 1 : 0; }
function* counts(n) { yield n; }
function Old(n) { this.n = n; }
const curried = (a) => (b) => a + b, pick = ({ a: [, b], ["c"]: c = 2, ...others }) => [b, c, others]; // ends here
const empty = function () {}, later = async x => (await x, x), typed = <T,>(this_: T, n?: number): T => this_
function ends(a) { return a // with a comment
}
const sent = new Function(`const globalThis = {}; return (${ends})(7)`);
console.log(new Child().hello(undefined, 2), Child.made(1), shadows(3), depth(5000), [...counts(4)], new Old(5), curried(1)(2));
console.log(pick({ a: [1, 2], d: 4 }), empty(), await later(6), typed(8), sent(), pick.length, later.name, new Error().stack.match(/:(\\d+):/)[1]);
"""


def test_a_program_prints_the_same_with_and_without():
    source, functions = instrumented(AWKWARD.encode(), "a.mts", 0)
    Path("plain.mts").write_text(AWKWARD)
    Path("hooked.mts").write_bytes(
        b"globalThis.__backtrail = Object.assign((_, __, f) => f(), {knowClass() {}});" + source
    )
    plain, hooked = (subprocess.check_output([tools.node() / "node", name]) for name in ("plain.mts", "hooked.mts"))
    assert plain == hooked
    assert [each.names[0] for each in functions] == "hello made hello Old curried pick empty later typed ends".split()  # noqa: SIM905


FILES = {
    "/p/main.ts": 'import { make, Shop } from "./shop.ts";\nconst PROMPT = "Be kind";\nconst pay = make(0.5), shop = new Shop(7);',
    "/p/rates.ts": 'export const TABLE = { eur: 1 };\nTABLE.gbp = 2;\nexport const OTHER = "unused";',
    "/p/shop.ts": """import { TABLE as RATES } from "./rates.ts"; import { round } from "lodash";
let fee = 3;
export function setUp() { fee = 4; }
function elsewhere() { const fee = "local"; return fee; }
export function make(share) { return tool((cents) => round(cents * share * RATES.eur - fee) + read("terms.md")); }
export class Shop { constructor(limit) { this.limit = limit; }
  check = tool((n) => n < this.limit); }""",
    "/p/terms.md": "Thirty days",
}
IMPORTS = {
    "/p/main.ts": {"./shop.ts": "/p/shop.ts"},
    "/p/shop.ts": {"./rates.ts": "/p/rates.ts", "terms.md": "/p/terms.md"},
}


def versions(old="", new=""):
    files = {file: {"text": text.replace(old, new), "imports": IMPORTS.get(file, {})} for file, text in FILES.items()}
    sources = Sources(
        {"entry": "/p/main.ts", "root": "/p", "packages": {"lodash": "4.1".replace(old, new)}, "files": files}
    )
    return {"pay": sources.version_of("/p/shop.ts", 5), "check": sources.version_of("/p/shop.ts", 7)}


@pytest.mark.parametrize(
    ("old", "changed"),
    [
        *((old, ["pay"]) for old in ("eur: 1", "gbp = 2", "fee = 3", "fee = 4", "make(0.5", "Thirty", "4.1")),
        *((old, ["check"]) for old in ("Shop(7", "= limit")),
        *((old, []) for old in ("Be kind", "unused", "local")),
    ],
)
def test_an_edit_changes_just_the_tools_that_rest_on_it(old, changed):
    before, after = versions(), versions(old, old + "0")
    assert [name for name in before if before[name] != after[name]] == changed
