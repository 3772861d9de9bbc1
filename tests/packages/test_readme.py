"""Runs the README's commands and snippets verbatim on the packages."""

import os
import re
import sys

import pytest
from packages.installs import ROOT, run

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_block(language, text):
    """Returns the one code block in `language` that contains `text`."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
    (found,) = (code for code in blocks if text in code)
    return found


@pytest.fixture(scope="module")
def shell(package, tmp_path_factory):
    """Runs commands as a user who has installed the .deb and the wheel."""
    root = tmp_path_factory.mktemp("installed")
    run("dpkg-deb", "--extract", package("*.deb"), root)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", root, package("*.whl"))
    env = {
        "PATH": f"{root}/usr/bin:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": f"{root}/usr/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{root}/usr/lib",
        "PYTHONPATH": str(root),
    }
    return lambda commands, cwd: run("bash", "-ec", commands, env=env, cwd=cwd)


def test_the_demo():
    demo, _ = find_code_block("sh", "scripts/demo").splitlines()
    assert "the models agree" in run("bash", "-c", demo, cwd=ROOT)


def test_c(shell, tmp_path):
    (tmp_path / "train.c").write_text(find_code_block("c", "main"))
    assert shell(find_code_block("sh", "train.c"), tmp_path).count("weight 42") == 4


def test_pytorch(shell, tmp_path):
    (tmp_path / "train.py").write_text(find_code_block("python", "torch"))
    assert shell(find_code_block("sh", "train.py"), tmp_path).count("total 42") == 2


def test_tensorflow(shell):
    output = shell(find_code_block("sh", "keras"), ROOT)
    assert "2 shards" in output
    assert float(re.findall(r"accuracy: ([\d.]+)", output)[-1]) > 0.9


def test_java(package, tmp_path):
    source = tmp_path / "Snippet.java"
    snippet = find_code_block("java", "Server")
    source.write_text(
        "import dev.shoal.*; import dev.shoal.proto.*;"
        f"class Snippet {{ public static void main(String[] a) {{ {snippet} }} }}"
    )
    assert "serving at grpc://" in run("java", "-cp", package("shoal-[0-9]*.jar"), source)


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in README
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
