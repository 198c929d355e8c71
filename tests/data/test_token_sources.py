import io
import multiprocessing
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import write
from helpers import HANG_SECONDS, stories

from lehr.data.corpus.parts import documents
from lehr.data.io import network, remote
from lehr.data.tokens.remote_shards import ShardCache
from lehr.data.tokens.shards import open_shards
from lehr.data.tokens.stream import Windows
from lehr.errors import LehrError

TEXTS = [f"{text} é" for text in stories(60, sentences=2)]
SHARDS = "shards/raw/ready"


def ids_of(texts):
    return [token for text in texts for token in (256, *text.encode())]


def raw(ids, dtype="uint16"):
    return np.array(ids, dtype).tobytes()


def headed(ids, magic=20240520, dtype="uint16"):
    return raw([magic, 1, len(ids), *[0] * 253], "int32") + raw(ids, dtype)


def parquet(texts):
    pq.write_table(pa.table({"tokens": [ids_of([text]) for text in texts]}), sink := io.BytesIO(), row_group_size=7)
    return sink.getvalue()


def configured(sandbox, path="bins", **settings):
    source = {"path": path, "kind": "tokens", "tokenizer": "raw", **settings}
    run = {"tokenizer": "raw", "mixture": {"ready": 1}, "tokens": 2560, "shuffle_shards": 3, "eval_every": 1280}
    sandbox.set(sources=None, tokenizers=None, runs=None, defaults={"mixture": None})
    return sandbox.set(
        sources={"ready": source}, tokenizers={"raw": {"kind": "bytes"}}, defaults=run, runs={"small": {}}
    )


def read_back(sandbox):
    shards = open_shards(sandbox.results / SHARDS)
    held = list(documents(sandbox.results / SHARDS, "validation"))
    return [int(token) for shard in shards for token in shard.read(0, len(shard))], held


@pytest.mark.parametrize(
    ("names", "save", "settings"),
    [
        (("train.bin", "val.bin"), lambda texts: raw(ids_of(texts)), {"dtype": "uint16"}),
        (("a.bin", "a_val.bin"), lambda texts: raw(ids_of(texts), "uint32"), {"dtype": "uint32"}),
        (("interval.bin", "a_val.bin"), lambda texts: raw(ids_of(texts), "int32"), {"dtype": "int32"}),
        (("web_train_01.bin", "web_val_00.bin"), lambda texts: headed(ids_of(texts)), {}),
        (("web_train_01.bin", "web_val_00.bin"), lambda texts: headed(ids_of(texts), 20240801, "uint32"), {}),
        (("train.parquet", "validation.parquet"), parquet, {}),
    ],
)
def test_every_layout_gives_every_token(sandbox, names, save, settings):
    for name, texts in zip(names, (TEXTS[:50], TEXTS[50:]), strict=True):
        write(sandbox.root / "bins" / name, save(texts))
    write(sandbox.root / "bins/meta.pkl", b"never opened")
    configured(sandbox, **settings).build(SHARDS)
    assert read_back(sandbox) == (ids_of(TEXTS[:50]), TEXTS[50:])
    assert sandbox.facts("sources/ready")["dropped"] == {"not a token file": 1}


def test_without_validation_files_the_end_is_held_out(sandbox):
    write(sandbox.root / "bins/a.bin", raw(ids_of(["abcdefghi"] * 100)))
    configured(sandbox, dtype="uint16", validation=0.1, max_bytes=1000).build(SHARDS)
    assert read_back(sandbox) == (ids_of(["abcdefghi"] * 45), ["abcdefghi"] * 5)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (raw([9] * 5000 + [259, 9]), {"dtype": "uint16"}, "a.bin: token 5,000 has id 259, .* only 259 entries"),
        (raw([9] * 5000 + [-1], "int32"), {"dtype": "int32"}, "token 5,000 has id -1"),
        (raw([9] * 100), {}, "no header, so set `dtype`"),
        (raw([9] * 100, "uint32"), {"dtype": "uint16"}, "wider than uint16"),
        (raw([9] * 100)[:-1], {"dtype": "uint16"}, "no whole number of uint16"),
        (headed([9] * 100)[:-2], {}, "its header calls for 1,224"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_wrong_tokens_are_refused(sandbox, content, settings, message):
    write(sandbox.root / "bins/a.bin", content)
    with pytest.raises(LehrError, match=f"sources.ready: .*{message}"):
        configured(sandbox, **settings).build(SHARDS)


def test_tokens_cannot_train_a_model_with_another_tokenizer(sandbox):
    write(sandbox.root / "bins/a.bin", raw([9] * 100))
    configured(sandbox).set(tokenizers={"other": {"kind": "bytes"}}, defaults={"tokenizer": "other"})
    with pytest.raises(LehrError, match=r"sources.ready.tokenizer: these tokens are raw's"):
        sandbox.statuses()


def test_training_from_the_hub_gives_the_weights_of_training_from_disk(sandbox, server):
    files = {f"shards/{number}.bin": raw(ids_of(TEXTS[9 * number : 9 * number + 9])) for number in range(6)}
    files["shards/x_val.bin"] = raw(ids_of(TEXTS[54:]))
    for name, content in files.items():
        write(sandbox.root / name, content)
    configured(sandbox, "shards/*.bin", dtype="uint16").build()
    local, scores = sandbox.weights(), sandbox.read("summary.json")["models"]["small"]["evals"]
    assert scores["ready"]["bytes"] == len("".join(TEXTS[54:]).encode())

    server.commit(files)
    built = configured(sandbox, "hf://datasets/me/tokens/shards/*.bin", dtype="uint16").build("models/small")
    assert "models/small" in built
    assert sandbox.weights() == local
    assert len(list(sandbox.results.glob("s*/**/ready/*.npy"))) == 1


TOKENS = [np.random.default_rng(number).integers(256, size=2000 + number, dtype=np.uint16) for number in range(8)]


def remote_windows(entries, folder, limit=3):
    cache = ShardCache(entries, 256, folder, limit)
    return cache, Windows("a", cache.shards(), 16, 0, limit, cache.expect)


def expected_windows(limit=3):
    class Held(np.ndarray):
        def read(self, start, stop):
            return self[start:stop]

    return Windows("a", [tokens.view(Held) for tokens in TOKENS], 16, 0, limit)


def entries_at(urls):
    head = {"name": "a", "offset": 0, "dtype": "uint16"}
    pairs = zip(urls, TOKENS, strict=True)
    return [head | {"url": url, "version": remote.current_version(url), "tokens": len(ids)} for url, ids in pairs]


@pytest.fixture
def entries(server):
    server.commit({f"{number}.bin": tokens.tobytes() for number, tokens in enumerate(TOKENS)})
    return entries_at([f"{server.url}/files/{number}.bin" for number in range(8)])


def on_disk(folder):
    return len([name for name in os.listdir(folder) if name != "lock"])


def test_shards_rotate_and_are_there_before_they_are_needed(tmp_path, server, entries):
    (cache, windows), expected = remote_windows(entries, tmp_path / "cache"), expected_windows()
    for index in range(len(windows) * 2 // 3):
        assert index == 0 or (tmp_path / f"cache/{windows.order.locate(index)[0]:05d}.ids").exists()
        assert (windows[index] == expected[index]).all()
        cache.fetcher.join()
        assert on_disk(tmp_path / "cache") <= 3
    assert len(server.fetched) == len(set(server.fetched)) > 3


def test_a_resume_fetches_only_what_it_needs_and_outlasts_an_outage(tmp_path, server, entries, monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0)
    (cache, windows), expected = remote_windows(entries, tmp_path / "cache"), expected_windows()
    server.failures = 5
    assert (windows[10**9] == expected[10**9]).all()
    cache.fetcher.join()
    assert len(set(server.fetched)) <= 3
    server.failures = 1000
    with pytest.raises(LehrError, match=r"not available now .* same command again"):
        ShardCache(entries, 256, tmp_path / "other", 3).shards()[0].read(0, 5)


def test_a_remote_shard_is_checked_to_its_last_id_and_against_its_pin(tmp_path, server, entries):
    files = server.commits[server.head] | {"0.bin": TOKENS[0][:-1].tobytes() + raw([256])}
    server.commit(files)
    with pytest.raises(LehrError, match="has changed since it was pinned"):
        ShardCache(entries, 256, tmp_path / "a", 3).shards()[0].read(0, 5)
    with pytest.raises(LehrError, match="token 1,999 has id 256"):
        ShardCache(entries_at([e["url"] for e in entries]), 256, tmp_path / "b", 3).shards()[0].read(0, 5)


def as_rank(rank, entries, folder, barrier):
    (_, windows), expected = remote_windows(entries, folder, 2), expected_windows(2)
    for step in range(70):
        for index in range(step * 18 + rank * 6, step * 18 + rank * 6 + 6):
            assert (windows[index] == expected[index]).all()
            with windows.shards[0].cache._locked():
                assert on_disk(folder) <= 2
        barrier.wait(HANG_SECONDS)
    os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ranks_share_the_few_shards(tmp_path):
    urls = [f"local://{write(tmp_path / f'{n}.bin', tokens.tobytes())}" for n, tokens in enumerate(TOKENS)]
    context = multiprocessing.get_context("fork")
    arguments = (entries_at(urls), tmp_path / "cache", context.Barrier(3))
    ranks = [context.Process(target=as_rank, args=(rank, *arguments)) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
