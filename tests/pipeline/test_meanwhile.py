"""A stage reads what it was fingerprinted on, whatever else happens in the project while it runs."""

import contextlib
import copy
import json

import pytest
from helpers import Sandbox

from lehr.commands.cleanup import collect_garbage, discard
from lehr.data.io.files import list_files
from lehr.errors import LehrError
from lehr.pipeline.runner import run_stage
from lehr.train.loop import Loop

OTHER_TOKENIZER = {"bpe": {"vocab_size": 300}}


def tokenizer_of(sandbox, stage):
    return (sandbox.results / stage / "tokenizer.json").read_text()


def before_training(monkeypatch, action):
    real = Loop._start
    monkeypatch.setattr(Loop, "_start", lambda loop: (action(), real(loop)))


@pytest.mark.slow
def test_another_engine_and_gc_do_not_reach_a_running_stage(sandbox, tmp_path, monkeypatch):
    undisturbed = Sandbox(tmp_path / "undisturbed")
    undisturbed.build("models/small")
    params = copy.deepcopy(sandbox.params)

    def meddle():
        sandbox.set(tokenizers=OTHER_TOKENIZER).build("gates/models/small")
        collect_garbage(sandbox.project, unfinished=True, confirm=lambda models: True)
        with pytest.raises(LehrError, match="models/small is running, and reads tokenizers/bpe"):
            discard(sandbox.project, "bpe")

    before_training(monkeypatch, meddle)
    sandbox.build("models/small")
    assert tokenizer_of(sandbox, "models/small") == tokenizer_of(undisturbed, "tokenizers/bpe")
    assert tokenizer_of(sandbox, "models/small") != tokenizer_of(sandbox, "tokenizers/bpe")
    assert sandbox.weights() == undisturbed.weights()
    assert sandbox.statuses()["models/small"].state == "to run"
    sandbox.params = params
    assert sandbox.set().build("models/small") == set()
    assert discard(sandbox.project, "bpe") == "tokenizers/bpe"


def test_a_stage_that_starts_late_reads_what_its_gate_recorded(sandbox):
    sandbox.build("gates/models/small")
    planned_on = tokenizer_of(sandbox, "tokenizers/bpe")
    sandbox.set(tokenizers=OTHER_TOKENIZER).build("shards/bpe/notes")
    with contextlib.chdir(sandbox.root):
        run_stage(sandbox.project, "models/small")
    assert tokenizer_of(sandbox, "models/small") == planned_on
    assert sandbox.statuses()["models/small"].state == "to run"


@pytest.mark.parametrize("section", ["cooldowns", "phases"])
def test_a_model_never_goes_on_with_the_shards_of_another_tokenizer(trained, section):
    trained.set(**{section: {"later": {"from": "small", "tokens": 512}}}).build("models/small")
    trained.set(tokenizers=OTHER_TOKENIZER)
    trained.build(*[stage for stage in trained.statuses() if stage.startswith("gates/models")])
    with contextlib.chdir(trained.root), pytest.raises(LehrError, match=r"has been replaced.*Run the pipeline again"):
        run_stage(trained.project, "models/later")


def test_a_pulled_result_is_read_though_the_store_has_other_bits_for_its_fingerprint(trained):
    manifest = trained.results / "models/small/manifest.json"
    pulled = json.loads(manifest.read_text()) | {"seconds": 1234.5}
    manifest.unlink()
    manifest.write_text(json.dumps(pulled))
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    assert trained.statuses()["exports/out"].state == "cached"


def test_a_file_that_is_edited_while_it_is_read_is_an_error(sandbox):
    (file,) = list_files("data/notes.jsonl", sandbox.root)
    with pytest.raises(LehrError, match=r"notes\.jsonl changed while it was being read"), file.open() as stream:
        stream.read(10)
        with open(file.location, "a") as same_file:
            same_file.write('{"text": "more"}\n')
