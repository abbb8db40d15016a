import errno
import gzip
import json
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoground.errors import UserError
from nanoground.reading import read_records
from nanoground.writing import fresh_output, write_json

RECORDS = [{"id": "café \u2028 猫", "n": 1.5}, {"id": "b", "list": [1, {"x": None}]}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
LAYOUTS = {
    "lines": LINES,
    "crlf and blank lines": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "no last newline": LINES.rstrip(),
    "joined files": LINES.replace("\n", "\n\ufeff", 1),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array": "\n " + json.dumps(RECORDS, indent=1, ensure_ascii=False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_records(tmp_path, layout, encoding):
    data = LAYOUTS[layout].encode(encoding)
    for content in (data, gzip.compress(data)):
        (tmp_path / "f").write_bytes(content)
        assert [record for _, record in read_records(tmp_path / "f")] == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": \n', "row 3: not valid JSON"),
        (b'[{"a": 1}, {"a": 2}, {"a": ', "not valid JSON .* column 28"),
        (b'[{"a": 1}, 5]', "row 2: expected a JSON object"),
        (b'{"a": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
        (gzip.compress(LINES.encode())[:-10], "gzip file is damaged"),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.jsonl.*{message}"):
        list(read_records(tmp_path / "bad.jsonl"))


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(LAYOUTS.values())), st.integers(0, 80), st.integers(0, 5), st.binary(max_size=5))
def test_damage_gives_records_or_a_user_error(tmp_path_factory, text, at, cut, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(text.encode()[:at] + junk + text.encode()[at + cut :])
    try:
        assert all(isinstance(record, dict) for _, record in read_records(path))
    except UserError as error:
        assert "damaged.json" in str(error)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_json(tmp_path / "a.json", {"a": 1})
    with pytest.raises(TypeError):
        write_json(tmp_path / "a.json", {"a": object()})
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [{"a": 1}]


def test_a_used_folder_is_refused_and_kept(tmp_path):
    with fresh_output(tmp_path / "a" / "b") as folder:
        (folder / "mine.txt").write_text("x")
    with pytest.raises(UserError, match="already holds mine.txt"), fresh_output(tmp_path / "a" / "b"):
        pass
    assert (tmp_path / "a" / "b" / "mine.txt").read_text() == "x"


def test_a_claimed_folder_is_refused_to_others_even_while_empty(tmp_path):
    with fresh_output(tmp_path / "out") as folder:
        with pytest.raises(UserError, match="another run is writing"), fresh_output(folder):
            raise RuntimeError("this failure would empty the folder")
        assert folder.is_dir()
    with fresh_output(folder):
        write_json(folder / "a.json", 1)
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "a.json"]


def test_an_array_holds_what_json_lines_can(tmp_path):
    records = [{"hash": 2**64 + 1, "text": "cut \ud83d"}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert [record for _, record in read_records(tmp_path / "a.json")] == records


def test_a_large_array_is_read_by_the_fast_parser(tmp_path, monkeypatch):
    monkeypatch.setattr("nanoground.reading._LARGE_FILE", 0)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS)[:-1] + ', {"a": nope}]')
    with pytest.raises(UserError, match="not valid JSON .*lexical error"):
        list(read_records(tmp_path / "a.json"))


def test_interrupted_work_leaves_no_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), fresh_output(tmp_path / "out") as folder:
        write_json(folder / "deep" / "a.json", 1)
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_written_to_all_the_same(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    with fresh_output(tmp_path / "out") as folder:
        write_json(folder / "a.json", 1)
    assert list(folder.iterdir()) == [folder / "a.json"]


def test_a_killed_runs_lock_does_not_hold_the_folder(tmp_path):
    (tmp_path / ".lock").touch()
    with fresh_output(tmp_path):
        pass
    assert not list(tmp_path.iterdir())
