"""A large source is read in slices and by several jobs, and comes out the same however many there are."""

import contextlib
import gzip
import json
import random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import Corpus, edited, prose, write
from helpers import write_jsonl
from pyarrow import feather

from lehr.data.corpus import ingest, split
from lehr.data.io import slices
from lehr.data.pieces import Pieces, Share
from lehr.errors import LehrError
from lehr.params.data import DISTINCT_WORD_BYTES
from lehr.pipeline import shard_jobs
from lehr.pipeline.engines import check, plan_for_dvc
from lehr.pipeline.launch import Launches
from lehr.pipeline.runner import run_share
from lehr.pipeline.stages import tokenizer

TEXTS = [f"{text} é" for text in prose(400, 0)]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def as_bytes(save, **options):
    sink = pa.BufferOutputStream()
    save(pa.table({"id": range(len(TEXTS)), "text": TEXTS}), sink, **options)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES.encode(),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "groups.parquet": as_bytes(pq.write_table, row_group_size=10),
    "one-group.parquet": as_bytes(pq.write_table),
    "a.arrow": as_bytes(feather.write_feather),
}


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(slices, "LARGE_BYTES", 1000)
    monkeypatch.setattr(slices, "SLICE_BYTES", (10_000, 10_000))


def files_under(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def part_count(corpus):
    return len(list(corpus.folder.glob("*.parquet")))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("max_bytes", [None, 55_555])
def test_slices_give_each_row_once_and_in_order(tmp_path, name, max_bytes):
    write(tmp_path / "in" / name, FILES[name])
    corpus = Corpus(tmp_path, validation=0, max_bytes=max_bytes)
    sizes = [len(text.encode()) for text in TEXTS]
    fitting = [text for number, text in enumerate(TEXTS) if sum(sizes[: number + 1]) <= (max_bytes or 1e9)]
    assert corpus.train == fitting
    assert part_count(corpus) > 4 and sum(corpus.facts["formats"].values()) == 1


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.encode("utf-16"), lambda text: text.replace("\n", "\r")]
)
def test_plain_text_is_whole_and_its_end_is_held_out(tmp_path, monkeypatch, encode):
    monkeypatch.setattr("lehr.data.corpus.documents.PASSAGE", 1000)
    text = "\n".join(TEXTS)
    write(tmp_path / "in/a.txt", encode(text))
    corpus = Corpus(tmp_path, validation=0.25, adjust_split=False)
    assert "".join(corpus.train + corpus.validation) == text
    assert len("".join(corpus.validation)) == pytest.approx(len(text) / 4, abs=1000)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("row", [b"{\n", b'{"text": "\xff"}\n'])
def test_an_error_in_a_slice_names_the_line_of_the_file(tmp_path, pack, row):
    write(tmp_path / "in/a.jsonl", pack(LINES.encode() + row + LINES.encode()))
    with pytest.raises(LehrError, match=r"a\.jsonl, line 401"):
        Corpus(tmp_path)


def test_the_bad_rows_of_all_slices_are_counted_as_the_files(tmp_path):
    write(tmp_path / "in/a.jsonl", LINES + "{\n" + LINES + "{\n")
    write(tmp_path / "in/b.bin", bytes(range(256)) * 20)
    listing = (Corpus(tmp_path, bad_rows="skip").folder / "dropped.jsonl").read_text().splitlines()
    expected = [{"reason": "invalid JSON", "file": "a.jsonl", "rows": 2}, {"reason": "binary file", "file": "b.bin"}]
    assert list(map(json.loads, listing)) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_any_number_of_cores_gives_the_same_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr(ingest, "POOL_BYTES", 0)
    write(tmp_path / "in" / name, FILES[name])
    built = []
    for cores in "12":
        monkeypatch.setenv("LEHR_CORES", cores)
        built.append(files_under(Corpus(tmp_path, pieces=cores, max_bytes=77_777).folder))
    assert built[0] == built[1]


def marks_of(sandbox, stage, job=None):
    wildcards = SimpleNamespace(stage=stage, get={"job": job}.get)
    return shard_jobs.marks(check(sandbox.project)[1])(wildcards)


def test_jobs_do_a_stages_work_and_it_comes_out_the_same(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(split, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(split, "AT_ONCE", 200)
    texts = [*TEXTS, *TEXTS[:30], *(edited(text, 25, 0) for text in TEXTS[30:150])]
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in texts])
    source = {"job_bytes": 50_000, "near_duplicates": 0.8, "overlap": "drop", "validation": 0.1}
    alone = sandbox.set(sources={"notes": source}).copy(tmp_path / "alone")
    alone.build("evals/small")

    built, get = [], Pieces.get
    monkeypatch.setattr(
        Pieces,
        "get",
        lambda self, key, build: get(
            self, key, lambda folder: built.append(key[0] if isinstance(key[0], str) else "") or build(folder)
        ),
    )
    for stage in ("sources/notes", "shards/bpe/notes", "gates/models/small", "evals/small"):
        with contextlib.chdir(sandbox.root):
            plan_for_dvc(sandbox.project)
        spec = check(sandbox.project)[0].specs[stage]
        if needs := [need.stage for need in spec.without_models().needs.values()]:
            sandbox.build(*needs)
        assert shard_jobs.steps(spec)
        for step, jobs in shard_jobs.steps(spec).items():
            for job in range(jobs):
                built.clear()
                run_share(sandbox.project, stage, Share(step, job, jobs))
                assert len(set(built)) == 1, "each job does some of its own step, and nothing of another"
        built.clear()
        sandbox.build(stage)
        assert built == []
        results = [files_under(each.results / stage) for each in (sandbox, alone)]
        assert [name for name in results[0] if results[0][name] != results[1][name]] in ([], ["manifest.json"])
    assert {"duplicate", "near duplicate", "copy of held-out text"} <= sandbox.facts("sources/notes")["dropped"].keys()


def test_each_step_waits_for_the_one_before_and_models_share_a_search(sandbox):
    write(sandbox.root / "data/notes.jsonl", LINES)
    sandbox.set(sources={"notes": {"job_bytes": 60_000}}, runs={"other": {"seed": 1}})
    assert marks_of(sandbox, "sources/notes", "read-1") == []
    assert marks_of(sandbox, "sources/notes", "search-2") == [f".plan/jobs/sources/notes/read-{n}-of-2" for n in (1, 2)]
    assert marks_of(sandbox, "sources/notes")[0].endswith("search-1-of-2")
    assert marks_of(sandbox, "evals/other") == marks_of(sandbox, "evals/small") != []


def test_a_job_asks_slurm_for_what_its_text_needs(sandbox):
    plan = check(sandbox.project)[0]
    launches = Launches(plan, on_cluster=lambda: True)

    def asked(stage, text_bytes, **wildcards):
        plan.specs[stage].estimate["text_bytes"] = text_bytes
        job = SimpleNamespace(stage=stage, **wildcards)
        return launches.data_threads(64)(job), launches.megabytes(job), launches.minutes(job)

    small, large = asked("shards/bpe/notes", 1e6), asked("shards/bpe/notes", 400e9, jobs="200")
    assert small[0] == 1 and all(less < more for less, more in zip(small, large, strict=True))
    assert launches.planned_resources("shards").keys() == {"mem_mb", "runtime"}
    assert launches.planned_resources("tokenizer_gate") == {}
    assert asked("tokenizers/bpe", 400e6)[1] * 2**20 > 100 * DISTINCT_WORD_BYTES


def test_a_tokenizers_sample_shrinks_only_where_its_words_are_many(monkeypatch):
    monkeypatch.setattr(tokenizer, "DISTINCT_WORD_BYTES", 30_000)

    def sample_of(letters, length):
        def sampled(most):
            draw = random.Random(0)
            return ("".join(draw.choices(letters, k=length)) for _ in range(most // length // len(letters[0].encode())))

        return sampled

    assert tokenizer.affordable_bytes(sample_of("abc ", 5), 300_000) == 300_000
    assert 25_000 < tokenizer.affordable_bytes(sample_of("天地玄黄宇宙洪荒", 20), 300_000) <= 30_000
