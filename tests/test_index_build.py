"""Replacing an index, and builds that fail."""

import json
import resource
import subprocess
import sys

import pytest

import sarl
from sarl.data.logs import write_jsonl
from sarl.retrieval.follower import IndexFollower
from sarl.utils.errors import SarlError


@pytest.fixture
def corpus(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [{"text": "Pumps are blue."}])
    return tmp_path / "corpus.jsonl"


@pytest.mark.parametrize(
    "manifest",
    [
        {"pages": ["home"]},
        [],
        {"format": 2, "data": "data-20240131"},
        {"format": 2, "kind": "bm25", "fingerprint": "0" * 64, "data": ".."},
    ],
)
def test_replace_refuses_foreign_manifest(tmp_path, corpus, manifest):
    (out := tmp_path / "site").mkdir()
    (out / "index.json").write_text(json.dumps(manifest))
    with pytest.raises(SarlError, match=r"not written by sarl|unsupported format"):
        sarl.build_index(corpus, out, replace=True)
    assert [json.loads(path.read_text()) for path in out.iterdir()] == [manifest]


def test_replace_deletes_only_previous_data_directory(tmp_path, corpus):
    previous = sarl.build_index(corpus, out := tmp_path / "index")
    user_directories = {out / "bm25", out / "data-20240131"}
    for directory in user_directories:
        directory.mkdir()
    index = sarl.build_index(corpus, out, replace=True)
    assert set(out.glob("*/")) == {*user_directories, index.directory.data_directory}
    assert previous.search("pumps") == index.search("pumps") != []


def test_format_1_index_asks_for_rebuild(tmp_path):
    manifest = {"format": 1, "kind": "bm25", "fingerprint": "0" * 64}
    (tmp_path / "index.json").write_text(json.dumps(manifest))
    with pytest.raises(SarlError, match="build it again"):
        sarl.open_index(tmp_path)


@pytest.mark.parametrize(("row_count", "id_length"), [(3000, 1), (20_000, 900)])
def test_full_disk_gives_one_line_and_no_output(tmp_path, corpus, row_count, id_length):
    """Short ids overflow the store first, and long ones the temporary id database."""
    write_jsonl(corpus, ({"id": f"{n:0{id_length}}", "text": f"w{n}"} for n in range(row_count)))
    result = subprocess.run(
        [sys.executable, "-B", "-m", "sarl", "index", corpus, "--out", tmp_path / "index"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
        text=True,
    )
    [message] = result.stderr.splitlines()
    assert (result.returncode, "cannot write the index" in message) == (1, True)
    assert list(tmp_path.iterdir()) == [corpus]


def test_follower_switches_to_rebuilt_index_and_survives_damaged_manifest(tmp_path, corpus, capsys):
    follower = IndexFollower(first := sarl.build_index(corpus, out := tmp_path / "index"))
    assert follower.get_current() is first
    write_jsonl(corpus, [{"text": "Pumps are red."}])
    sarl.build_index(corpus, out, replace=True)
    assert (second := follower.get_current()).search("pumps")[0].text == "Pumps are red."
    assert first.search("pumps")[0].text == "Pumps are blue."
    (out / "index.json").write_text("{")
    assert follower.get_current() is follower.get_current() is second
    assert capsys.readouterr().err.count("still using the previous version") == 1
