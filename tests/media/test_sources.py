"""Every layout gives the same examples, and nothing is dropped unnamed."""

import io
import json
import tarfile
import wave

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_jsonl
from PIL import Image

from lehr.data.io.files import list_files
from lehr.data.media.clips import Clips
from lehr.data.media.prepare import Preparation
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.params.modalities import Media

MEDIA = Media.model_validate({"image": {"size": 4, "patch": 4}})
SHADES = range(0, 240, 10)


def png(shade):
    Image.new("L", (4, 4), shade).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def pictures(folder):
    (folder / "some pictures").mkdir(parents=True)
    for shade in SHADES:
        (folder / f"some pictures/é{shade}.PNG").write_bytes(png(shade))
    return [{"file_name": f"some pictures/é{shade}.PNG", "text": f"shade {shade}"} for shade in SHADES]


def as_jsonl(folder):
    write_jsonl(folder / "metadata.jsonl", pictures(folder))


def as_csv(folder):
    rows = [f"{row['file_name']};{row['text']}".replace("/", "\\") for row in pictures(folder)]
    (folder / "Metadata.CSV").write_text("\r\n".join(["File_Name;Caption", *rows]), encoding="utf-8-sig")


def as_sidecars(folder):
    for row in pictures(folder):
        (folder / row["file_name"]).with_suffix(".txt").write_text(row["text"] + "\n")


def as_web_dataset(folder):
    with tarfile.open(folder / "00000.tar", "w") as archive:
        for shade in SHADES:
            parts = {"png": png(shade), "json": b'{"status": "success"}', "txt": f"shade {shade}".encode()}
            for extension, content in parts.items():
                member = tarfile.TarInfo(f"{shade:09d}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    pq.write_table(pa.table({"key": ["0"], "caption": ["shade 0"], "status": ["success"]}), folder / "00000.parquet")


def as_parquet(folder):
    rows = [{"image": {"bytes": png(shade), "path": None}, "text": f"shade {shade}"} for shade in SHADES]
    pq.write_table(pa.Table.from_pylist(rows), folder / "data.parquet")


def prepared(tmp_path, path=None, kind="image", **settings):
    source, out = Source(path=path or str(tmp_path / "in"), kind=kind, **settings), tmp_path / "out"
    out.mkdir(exist_ok=True)
    facts = Preparation(source, getattr(MEDIA, kind), out).run(list_files(source.path, tmp_path))
    return facts, {s: {text: int(rows[0, 0]) for rows, text in Clips(out).examples(s)} for s in ("train", "validation")}


def test_every_layout_gives_the_same_examples_and_the_same_split(tmp_path):
    results = []
    for write in (as_jsonl, as_csv, as_sidecars, as_web_dataset, as_parquet):
        (folder := tmp_path / write.__name__ / "in").mkdir(parents=True)
        write(folder)
        facts, splits = prepared(folder.parent, validation=0.3)
        assert (facts["documents"], facts["dropped"]) == (len(SHADES), {})
        results.append(splits)
    assert all(each == results[0] for each in results)
    assert results[0]["train"] | results[0]["validation"] == {f"shade {shade}": shade for shade in SHADES}
    assert 3 <= len(results[0]["validation"]) <= 12


def test_a_remote_folder_reads_as_a_local_one(tmp_path):
    as_jsonl(tmp_path / "in")
    fsspec.filesystem("memory").put(str(tmp_path / "in"), "/pictures", recursive=True)
    assert prepared(tmp_path, "memory://pictures") == prepared(tmp_path)


def test_librispeech(tmp_path):
    (chapter := tmp_path / "in/19/198").mkdir(parents=True)
    (chapter / "19-198.trans.txt").write_text("19-198-0000 THE FIRST\n19-198-0001 AND THE SECOND\n")
    for number in range(2):
        with wave.open(str(chapter / f"19-198-000{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(number).integers(-999, 999, 800, dtype=np.int16).tobytes())
    splits = prepared(tmp_path, kind="audio", validation=0)[1]
    assert list(splits["train"]) == ["THE FIRST", "AND THE SECOND"]


def test_the_files_own_split_is_used_unless_validation_is_set(tmp_path):
    rows = [row | {"split": "test" if n < 4 else "train"} for n, row in enumerate(pictures(tmp_path / "in"))]
    write_jsonl(tmp_path / "in/metadata.jsonl", rows)
    assert list(prepared(tmp_path)[1]["validation"].values()) == [0, 10, 20, 30]
    assert prepared(tmp_path, validation=0)[1]["validation"] == {}


def test_whatever_is_dropped_is_named_and_counted(tmp_path, capsys):
    rows = pictures(folder := tmp_path / "in")
    (folder / rows[0]["file_name"]).write_bytes(b"torn")
    (folder / rows[1]["file_name"]).unlink()
    (tmp_path / "outside.png").write_bytes(png(255))
    write_jsonl(folder / "metadata.jsonl", [*rows[:-1], rows[5], {"file_name": "../outside.png", "text": "secret"}])
    facts, _ = prepared(tmp_path)
    assert facts["dropped"] == {"corrupt": 1, "missing file": 2, "no caption": 1, "duplicate": 1}
    assert facts["documents"] == len(SHADES) - 3
    named = [json.loads(line)["file"] for line in (tmp_path / "out/dropped.jsonl").read_text().splitlines()]
    assert [any(f"é{shade}.PNG" in name for name in named) for shade in (0, 10, 20, 230)] == [True, True, False, True]
    assert "é0.PNG" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [3072, 3300, 3600])
def test_a_cut_tar_file_is_an_error(tmp_path, kept):
    (tmp_path / "in").mkdir()
    as_web_dataset(tmp_path / "in")
    (archive := tmp_path / "in/00000.tar").write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(LehrError, match=r"00000\.tar is not a whole tar file"):
        prepared(tmp_path)
