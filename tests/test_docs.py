"""Each page's examples run, top to bottom, in a fresh folder.

`python` blocks share one interpreter and `sh` blocks run in bash. A block fenced with title="PATH" is written to
that file, and any other `toml` block must parse. A block after the line <!-- not run --> is left alone.
"""

import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r'(?P<skip><!-- not run -->\s*\n)?^ *```(?P<language>\w*)(?: title="(?P<file>[^"]+)")?\n(?P<code>.*?)^ *```$',
    re.MULTILINE | re.DOTALL,
)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")


def run_page(page):
    """In the page's own process, since its examples may change any global state."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        code, line = textwrap.dedent(block["code"]), text.count("\n", 0, block.start("code"))
        print(f"{page.name}, line {line}", file=sys.stderr, flush=True)
        if block["skip"]:
            continue
        if block["file"]:
            Path(block["file"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block["file"]).write_text(code, encoding="utf-8")
        elif block["language"] == "python":
            exec(compile("\n" * line + code, page, "exec"), namespace)
        elif block["language"] in ("sh", "bash"):
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", code], check=True)
        elif block["language"] == "toml":
            tomllib.loads(code)


def examples_of(page, folder):
    return subprocess.run([sys.executable, __file__, page], cwd=folder, capture_output=True, text=True)


LONG_PAGES = "tutorial.md", "clusters.md", "simulators.md", "serving.md", "uncertainty.md", "results.md"


@pytest.mark.timeout(900)  # a page is many commands
@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in LONG_PAGES)) for page in PAGES]
)
def test_examples_run(page, tmp_path):
    ended = examples_of(page, tmp_path)
    assert ended.returncode == 0, ended.stderr[-4000:]


@pytest.mark.parametrize("block", ["```python\n1 / 0", "```sh\nfalse\ntrue", "```toml\nkey"])
def test_a_broken_example_is_noticed(block, tmp_path):
    (tmp_path / "page.md").write_text(f"```text\nskipped\n```\n\n{block}\n```\n")
    assert examples_of(tmp_path / "page.md", tmp_path).returncode != 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = LINK.findall(BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
