"""Where a script's opening ends, and which of its imports may be made ahead."""

import pytest

from phalanx.agent.preload.import_analysis import Source


@pytest.fixture
def source(tmp_path):
    def reading(text):
        (tmp_path / "t.py").write_text(text)
        return Source(str(tmp_path / "t.py"))

    return reading


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("x = 1", 0),
        ("import a\nx = 1\nfrom b import (\n    c,\n)\ny = 2", 5),
        ("try:\n    import a\nexcept ImportError:\n    a = None\nx = 1", 4),
        ("import a\ndef f():\n    import b", 1),
        ("import a\nif a.new:\n    import b\n    b.go()", 3),
        ("import a\ndef f(): ...\nif a.logs:\n    import b", 1),
        ("def f(): ...\nif __name__ == '__main__':\n    import b\n    f()", 3),
        ("import a\nx = (", 0),
    ],
)
def test_the_opening_ends_with_the_last_import_at_the_top(source, text, line):
    assert source(text).last_line_of_opening == line


@pytest.mark.parametrize(
    ("between", "is_plain"),
    [
        ("start = time.time()", True),
        ("rank = int(os.environ['RANK'])", True),
        ("os.environ['MASTER_PORT'] = '29500'", True),
        ("log = open('log', 'a')", True),
        ("open('settings', 'w')", False),
        ("os.environ['HF_HOME'] = 'hub'", False),
        ("sys.path.insert(0, 'vendor')", False),
        ("sys.stdout = None", False),
        ("configure()", False),
    ],
)
def test_only_plain_lines_are_passed_over(source, between, is_plain):
    rest = list(source(f"{between}\nimport a").rest_of_opening(1, is_main=True))
    assert [each and each.module for each in rest] == (["a"] if is_plain else [None, "a"])


def test_an_imported_module_is_read_to_its_end_and_without_its_main_block(source):
    module = source("import a\nconfigure()\nif __name__ == '__main__':\n    import b")
    assert [each and each.module for each in module.rest_of_opening(1, is_main=False)] == ["a", None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import logging\nlogging.basicConfig(filename='log')\nimport torch\nimport other", True),
        ("def main():\n    import torch", True),
        ("def main():\n    import torch\nimport os\nos.environ['OMP_NUM_THREADS'] = '2'", False),
        ("import other\nimport torch", False),
        ("import json", False),
    ],
)
def test_torch_is_imported_ahead_only_where_nothing_can_change_it(source, text, expected):
    assert source(text).imports_torch_next(1) is expected
