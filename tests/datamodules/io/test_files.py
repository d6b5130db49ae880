import pytest

from datamodules import DataError
from datamodules.io.files import find_files


def test_folders_and_globs_list_content_in_a_fixed_order(write, tmp_path):
    for name in ("b.txt", "a/c.txt", "a/d.md", ".DS_Store", ".git/HEAD", "a/__pycache__/c.pyc"):
        write(f"books [1]/{name}", "text")
    (tmp_path / "books [1]/a/loop").symlink_to(tmp_path / "books [1]")
    assert [path.name for path in find_files(f"{tmp_path}/books [1]", "")] == ["c.txt", "d.md", "b.txt"]
    assert [path.name for path in find_files(f"{tmp_path}/books*/*.txt", "")] == ["b.txt"]
    assert find_files("owner/set", "") == []
    with pytest.raises(DataError, match="no file matches"):
        find_files(f"{tmp_path}/nothing*", "")


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize(
    ("data", "strays"),
    [
        ("a.parquet notes.txt", "README.md state.json LICENSE.txt download.sh prepare.py SHA256SUMS a.md5"),
        ("a.jsonl.1 a.jsonl.2", "COPYING checksums.txt dataset_info.json"),
        ("1.txt 2.txt README.md", "LICENSE fetch.sh MD5SUMS"),
        ("a.py b.py c.sh LICENSE notes.txt", ""),
        ("a.jsonl licenses.jsonl license_plates.csv", ""),
        ("a.c b.c Dockerfile Makefile LICENSE", ""),
        ("LICENSE", ""),
    ],
)
def test_what_lies_beside_the_data_is_skipped_and_named(write, tmp_path, capsys, pattern, data, strays):
    for name in f"{data} {strays}".split():
        write(name, "")
    assert {path.name for path in find_files(f"{tmp_path}{pattern}", "")} == set(data.split())
    assert capsys.readouterr().err.partition("not data: ")[2].strip() == ", ".join(sorted(strays.split()))


def test_code_is_the_data_where_it_outweighs_the_table_beside_it(write, tmp_path):
    for name, size in (("a.py", 9000), ("b.py", 9000), ("examples.jsonl", 900)):
        write(name, "#" * size)
    assert [path.name for path in find_files(str(tmp_path), "")] == ["a.py", "b.py", "examples.jsonl"]
