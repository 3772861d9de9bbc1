"""Each `shoal_` type name denotes one type, so any two headers can be included together."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

DEFINITIONS = [
    r"\b(?:struct|union|enum) (shoal_\w+)(?: : [\w ]+)? \{",  # A tag with a body.
    r"^\} (shoal_\w+);",  # The typedef that follows a body.
    r"^typedef (?!struct \w+ \w+;)[^;{(]*?\(?\*?(shoal_\w+)\)?[(;\[]",  # A function type or alias.
]


def find_duplicates(root):
    """Maps each type name with more than one definition to the files that define it."""
    files_by_name = defaultdict(set)
    for top in ("include", "src", "python"):
        for source in (root / top).rglob("*.[ch]"):
            for pattern in DEFINITIONS:
                for name in re.findall(pattern, source.read_text(), re.MULTILINE):
                    files_by_name[name].add(str(source.relative_to(root)))
    return {name: files for name, files in files_by_name.items() if len(files) > 1}


def test_no_type_name_is_defined_twice():
    assert find_duplicates(ROOT) == {}


@pytest.mark.parametrize(
    ("text", "is_definition"),
    [
        ("struct shoal_x {\n};", True),
        ("typedef union {\n} shoal_x;", True),
        ("enum shoal_x : uint8_t {\n};", True),
        ("typedef void shoal_x(shoal_error *error);", True),
        ("typedef bool (*shoal_x)(void);", True),
        ("typedef uint32_t shoal_x;", True),
        ("typedef struct shoal_x shoal_x;", False),
        ("typedef void shoal_y(shoal_x *x);", False),
    ],
)
def test_a_duplicate_is_found(tmp_path, text, is_definition):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.h").write_text("typedef struct shoal_x {\n} shoal_x;")
    (tmp_path / "src/b.h").write_text(text)
    expected = {"shoal_x": {"src/a.h", "src/b.h"}} if is_definition else {}
    assert find_duplicates(tmp_path) == expected
