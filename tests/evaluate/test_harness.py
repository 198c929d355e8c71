"""`task: lm_eval` and `chat: true`, against the harness's own transformers back end."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import Sandbox, shared_data, stories, write_jsonl
from safetensors.numpy import load_file
from tuning_helpers import with_base

from lehr.analysis.checks import CUT_PROMPTS, check
from lehr.commands.cleanup import discard
from lehr.commands.smoke import write_trial
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project

lm_eval = pytest.importorskip("lm_eval")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("harness")]  # Importing the harness alone takes seconds.

_CHOICE = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
_QUIZ = _CHOICE | {"doc_to_text": "{{query}}", "doc_to_choice": "{{choices}}", "doc_to_target": "gold"}
TASKS = {
    "quiz": _QUIZ | {"num_fewshot": 1},
    "pairs": _CHOICE | {"doc_to_text": "", "doc_to_choice": "{{[text, query]}}", "doc_to_target": 0},
    "last": {"output_type": "loglikelihood", "doc_to_text": "{{query}}", "doc_to_target": " {{choices[gold]}}"}
    | {"metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "ends": {"output_type": "generate_until", "doc_to_text": "{{query}}", "doc_to_target": " {{choices[gold]}}"}
    | {"generation_kwargs": {"until": ["."], "max_gen_toks": 8}, "metric_list": [{"metric": "exact_match"}]},
    "prose": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{[text] | join * 9}}"}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
}
OWN_QUIZ = {"task": "choice", "path": "data/quiz.jsonl", "prompt": "{query}", "choices": "choices", "answer": "{gold}"}


def write_task(root, name, config, data="data/quiz.jsonl"):
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}}, "test_split": "test"}
    (root / "tasks").mkdir(exist_ok=True)
    (root / f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | source | config))


def with_tasks(sandbox):
    places = ["river", "oak", "barn", "hill", "mill"]
    rows = []
    for text in stories(30, seed=7, sentences=1):
        query, _, place = text.removesuffix(".").rpartition(" ")
        rows.append({"text": text, "query": query, "choices": places, "gold": places.index(place)})
    write_jsonl(sandbox.root / "data/quiz.jsonl", rows)
    write_jsonl(sandbox.root / "data/few.jsonl", rows[:7])
    for name, config in TASKS.items():
        write_task(sandbox.root, name, config)
    write_task(sandbox.root, "template", _QUIZ, "data/few.jsonl")
    (sandbox.root / "tasks/template.yaml").rename(sandbox.root / "tasks/_template_yaml")
    (sandbox.root / "tasks/few.yaml").write_text("include: _template_yaml\ntask: few\n")
    write_task(sandbox.root, "unused", _QUIZ, "data/absent.jsonl")
    group = {"group": "both", "task": ["quiz", "few"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "aggregation": "mean", "weight_by_size": False}]
    (sandbox.root / "tasks/both.yaml").write_text(json.dumps(group))
    return sandbox


def harness(*tasks, **settings):
    return {"task": "lm_eval", "tasks": list(tasks), "include_path": "tasks"} | settings


def theirs(sandbox, folder, tasks, enable_thinking=None, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with contextlib.chdir(sandbox.root):
        manager = TaskManager(include_path="tasks", include_defaults=False)
        model = HFLM(str(folder), device="cpu", dtype="float32", batch_size=8, enable_thinking=enable_thinking)
        return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def items(sandbox, model, score):
    return load_file(sandbox.results / f"evals/{model}/items.safetensors")[score][0].tolist()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    sandbox = with_tasks(Sandbox(tmp_path_factory.mktemp("harness") / "project"))
    chat = {"chat": True, "system": "Go on."}
    sandbox.set(
        runs={"small": {"model": {"context": 96}, "tokens": 15360, "batch_tokens": 384}},
        sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "chat": True, "method": "full"}},
        evals={
            "raw": harness(*TASKS, "both", models=["small"]),
            "asked": harness("quiz", "ends", shots=0, **chat),
            "own": OWN_QUIZ | chat,
        },
        exports={"small": {"from": "small"}, "tuned": {"from": "tuned"}},
    ).build()
    return sandbox


def test_each_kind_of_task_scores_as_the_harness_scores_an_export(study):
    expected = theirs(study, study.results / "exports/small/hf", list(TASKS))
    scores = study.read("summary.json")["models"]["small"]["evals"]
    for name in TASKS:
        for metric, value in scores[f"raw.{name}"]["harness"]["results"][name].items():
            assert value == pytest.approx(expected["results"][name][metric], rel=1e-4)
    for name, metric in (("quiz", "acc"), ("pairs", "acc"), ("last", "acc"), ("ends", "exact_match")):
        assert items(study, "small", f"raw.{name}") == [sample[metric] for sample in expected["samples"][name]]
    assert scores["raw.ends"]["accuracy"] > 0 and scores["raw.quiz"]["chance"] == pytest.approx(0.2)
    assert scores["raw.prose"]["bpb"] == pytest.approx(expected["results"]["prose"]["bits_per_byte,none"], rel=1e-4)
    group = scores["raw.both"]
    assert (group["items"], group["accuracy"]) == (37, pytest.approx(group["harness"]["results"]["both"]["acc,none"]))


def test_the_chat_template_is_applied_as_the_harness_applies_it(study):
    options = {"apply_chat_template": True, "system_instruction": "Go on.", "num_fewshot": 0}
    expected = theirs(study, study.results / "exports/tuned/hf", ["quiz", "ends"], **options)["samples"]
    right = [sample["acc"] for sample in expected["quiz"]]
    assert items(study, "tuned", "asked.quiz") == items(study, "tuned", "own") == right
    assert items(study, "tuned", "asked.ends") == [sample["exact_match"] for sample in expected["ends"]]
    models = study.read("summary.json")["models"]
    for score in ("asked.quiz", "own"):
        assert [models[name]["evals"][score]["chat_template"] for name in ("small", "tuned")] == [False, True]


def test_reasoning_is_switched_off_as_the_harness_does_or_else_passed_over(sandbox, monkeypatch):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    switch = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    with_base(with_tasks(sandbox), "llama").set(evals={"one": harness("last", "ends", chat=True, limit=4)})
    (sandbox.root / "base/chat_template.jinja").write_text(f"{turns}assistant:{switch}")
    tokenizer = Tokenizer(sandbox.root / "base")

    def reason_anyway(model, completions, *arguments, **options):
        for each in completions:
            each.ids += tokenizer.encode("<think>Hm. Where?</think>\n\nriver.")

    monkeypatch.setattr("lehr.evaluate.scorer.complete", reason_anyway)
    write_task(sandbox.root, "ends", TASKS["ends"] | {"doc_to_target": "{{choices[0]}}"})
    sandbox.set(exports={"base": {"from": "base"}}).build("exports/base")
    scores = sandbox.read("evals/base/scores.json")["evals"]
    assert scores["one.ends"]["accuracy"] == 1
    options = {"enable_thinking": False, "apply_chat_template": True, "limit": 4}
    expected = theirs(sandbox, sandbox.results / "exports/base/hf", ["last"], **options)["results"]["last"]
    ours = scores["one.last"]["harness"]["results"]["last"]
    assert ours["perplexity,none"] == pytest.approx(expected["perplexity,none"], rel=1e-4)


def test_two_models_get_a_paired_interval(study):
    change = study.read("summary.json")["models"]["tuned"]["against_parent"]["scores"]["asked.quiz"]
    assert change["value"] == pytest.approx(np.mean(items(study, "tuned", "asked.quiz")) - change["first"])
    assert change["low"] < change["value"] < change["high"] and change["over"] == ["documents"]
    assert change["note"] == "small has no chat template, and was asked in raw text."


def test_it_scores_a_model_that_cannot_be_exported_and_again_only_when_it_must(sandbox, monkeypatch):
    with_tasks(sandbox).set(runs={"small": {"model": {"pattern": "S"}}}, evals={"one": harness("few")})
    assert "evals/small" in sandbox.build("evals/small")
    assert sandbox.read("evals/small/scores.json")["evals"]["one.few"]["items"] == 7
    assert sandbox.build("evals/small") == set()
    lines = (sandbox.root / "data/few.jsonl").read_text().splitlines(keepends=True)
    (sandbox.root / "data/few.jsonl").write_text("".join(lines[:5]))
    assert sandbox.build("evals/small") == {"evals/small"}
    assert sandbox.read("evals/small/scores.json")["evals"]["one.few"]["items"] == 5
    trial = write_trial(sandbox.project)
    assert "evals/small" in make_plan(Project(trial, trial / ".work")).specs
    monkeypatch.setattr("lehr.pipeline.plan.result_specs.harness_version", lambda: "99")
    assert not sandbox.statuses()["evals/small"].published


@pytest.mark.parametrize("engine", ["snakemake", "dvc"])
def test_two_ranks_score_as_one_does(sandbox, engine):
    with_tasks(sandbox).set(evals={"one": harness("few", "ends", limit=5)}).build("evals/small")
    alone = items(sandbox, "small", "one.few"), items(sandbox, "small", "one.ends")
    discard(sandbox.project, "evals/small")
    sandbox.set(runtime={"devices": 2})
    if engine == "dvc":
        output = sandbox.dvc("repro")
    else:
        output = sandbox.snakemake("results/evals/small/manifest.json")
    assert "evals/small: torchrun" in output
    assert (items(sandbox, "small", "one.few"), items(sandbox, "small", "one.ends")) == alone


@pytest.mark.parametrize(
    "source",
    [
        {"dataset_kwargs": {"data_dir": "quiz"}},
        {"dataset_kwargs": {"data_dir": "quiz", "data_files": {"test": "test.jsonl"}}},
        {"dataset_path": "quiz", "dataset_kwargs": {}},
        {"dataset_path": "./quiz", "dataset_kwargs": {"data_files": {"test": "test.jsonl"}}},
    ],
    ids=str,
)
def test_questions_in_a_folder_are_pinned(sandbox, source):
    write_task(sandbox.root, "quiz", _QUIZ | source)
    sandbox.set(evals={"one": harness("quiz")})
    for count in (3, 4):
        rows = [{"query": f"Where is w{number}?", "choices": ["river", "oak"], "gold": 0} for number in range(count)]
        write_jsonl(sandbox.root / "quiz/test.jsonl", rows)
        sandbox.build("evals/small")
        assert sandbox.read("evals/small/scores.json")["evals"]["one.quiz"]["items"] == count


def test_shots_hold_for_a_task_that_declares_none(sandbox):
    write_task(with_tasks(sandbox).root, "few", _QUIZ | {"num_fewshot": 0}, "data/few.jsonl")
    sandbox.set(evals={"two": harness("few", shots=2), "own": harness("few")}).build("evals/small")
    scores = sandbox.read("evals/small/scores.json")["evals"]
    assert [scores[f"{name}.few"]["harness"]["shots"]["few"] for name in ("two", "own")] == [2, 0]
    assert scores["two.few"]["truncated"] > scores["own.few"]["truncated"]  # The shots make the prompts too long.


def test_a_download_reads_a_long_prompt_whole_or_says_that_it_does_not(sandbox, monkeypatch):
    monkeypatch.setattr("lehr.pipeline.plan.result_specs._DOWNLOADED_CONTEXT", 4)
    with_base(with_tasks(sandbox), "llama").set(evals={"one": harness("few", "prose", limit=3), "own": OWN_QUIZ})
    sandbox.build("evals/base")
    scores = sandbox.read("evals/base/scores.json")["evals"]
    assert [(scores[name]["context"], scores[name]["truncated"]) for name in ("one.few", "own")] == [(128, 0)] * 2
    assert scores["one.prose"]["context"] == 4
    sandbox.set(report={"context": 4}).build("evals/base")
    scores = sandbox.read("evals/base/scores.json")["evals"]
    assert scores["own"]["truncated"] == 30
    assert [flag.scores for flag in check(scores, cooled=None) if flag.label == CUT_PROMPTS] == [["one.few", "own"]]


def test_items_that_were_trained_on_are_left_out(sandbox):
    rows = [{"query": f"Where is w{number}?", "choices": ["river", "oak"], "gold": 0} for number in range(30)]
    write_jsonl(sandbox.root / "data/quiz.jsonl", rows)
    write_task(sandbox.root, "quiz", TASKS["quiz"])
    write_jsonl(
        sandbox.root / "data/pairs.jsonl", [{"prompt": row["query"], "completion": " river"} for row in rows[:20]]
    )
    tuned = {"from": "small", "pairs": "data/pairs.jsonl", "validation": 0, "epochs": 1}
    sandbox.set(sft={"tuned": tuned}, evals={"one": harness("quiz")}).build("evals/tuned")
    score = sandbox.read("evals/tuned/scores.json")["evals"]["one.quiz"]
    assert (score["seen"], score["items"]) == (20, 10)
    assert score["accuracy"] == sum(items(sandbox, "tuned", "one.quiz")[20:]) / 10


def test_a_wrong_name_stops_the_plan_and_a_broken_task_is_named(sandbox, monkeypatch):
    monkeypatch.setattr("lehr.pipeline.plan.result_specs.built_in_names", lambda: ["arc_easy", "piqa"])
    with_tasks(sandbox).set(evals={"one": harness("arc-easy")})
    with pytest.raises(LehrError, match=r"evals.one.tasks: .* no task 'arc-easy'. Did you mean 'arc_easy'"):
        sandbox.statuses()
    write_task(sandbox.root, "wrong", _QUIZ | {"doc_to_text": "{{question}}"})
    with pytest.raises(LehrError, match=r"evals.one: the harness could not run wrong.*question"):
        sandbox.set(evals={"one": harness("wrong")}).build("evals/small")


def test_the_harness_knows_the_names_in_the_docs(sandbox, tmp_path, monkeypatch):
    from lm_eval.tasks import manager

    for folder in ("arc", "hellaswag", "blimp"):  # Reading all of its thousands of task files takes seconds.
        shutil.copytree(Path(manager.__file__).parent / folder, tmp_path / "built-in" / folder)
    monkeypatch.setattr(manager, "__file__", str(tmp_path / "built-in/manager.py"))
    assert sandbox.set(evals={"one": {"task": "lm_eval", "tasks": ["arc_easy", "hellaswag", "blimp"]}}).statuses()


@pytest.mark.hub
def test_smollm_answers_real_questions_as_under_the_harness(sandbox):
    minimal_pairs = _CHOICE | {"doc_to_text": "", "doc_to_choice": "{{[sentence_good, sentence_bad]}}"}
    schemas = _CHOICE | {"doc_to_text": "gold", "doc_to_choice": "{{context_options}}"}
    tasks = {
        "arc_easy": _QUIZ,
        "copa": _QUIZ,
        "blimp_anaphor_gender_agreement": minimal_pairs | {"doc_to_target": 0},
        "winograd_wsc": schemas | {"doc_to_target": "{{continuation}}"},
    }
    for name, config in tasks.items():
        write_task(sandbox.root, name, config, str(shared_data(f"tasks/{name}.jsonl")))
    nothing = dict.fromkeys(("sources", "tokenizers", "defaults", "runs"))
    sandbox.set(**nothing, pretrained={"smol": {"from": "HuggingFaceTB/SmolLM2-135M-Instruct"}})
    sandbox.set(evals={"real": harness(*tasks, limit=5)}, report={"sample_tokens": 1}).build("evals/smol")
    expected = theirs(sandbox, sandbox.results / "models/smol", list(tasks), limit=5)["samples"]
    for name in tasks:
        assert items(sandbox, "smol", f"real.{name}") == [sample["acc"] for sample in expected[name]]
