"""What users of each engine are used to typing, and the mishaps that should end in a plain message."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import HANG_SECONDS, Sandbox
from tuning_helpers import save_tokenizer, tiny_pretrained

import lehr
from lehr.commands.init import init_project
from lehr.errors import LehrError
from lehr.pipeline.kinds import RULES


def test_the_version_is_printed(sandbox):
    assert sandbox.lehr("--version") == f"lehr {lehr.__version__}\n"


@pytest.mark.slow
def test_snakemake_describes_the_pipeline_without_cores(sandbox):
    graph = sandbox.run("snakemake", "--dag")
    assert "pretrain" in graph
    assert "codec" not in graph
    assert "results/models/small/manifest.json" in sandbox.run("snakemake", "--summary")
    lines = [line.partition(" ") for line in sandbox.run("snakemake", "--list-rules").splitlines()]
    descriptions = {name: description for name, _, description in lines}
    of_stages = [descriptions[rule] for rule in RULES]
    assert all(of_stages)
    assert len(set(of_stages)) == len(of_stages)


@pytest.mark.slow
def test_the_files_that_users_want_are_targets(sandbox):
    sandbox.set(exports={"out": {"from": "small", "formats": ["gguf"]}}).build()
    targets = ["results/dashboard.html", "results/exports/out/model.gguf", "results/models/small/model.safetensors"]
    assert "Nothing to be done" in sandbox.snakemake(*targets)
    before = (sandbox.root / targets[1]).read_bytes()
    (sandbox.root / targets[0]).unlink()
    assert "Dashboard:" not in sandbox.set(exports={"out": {"dtype": "fp16"}}).snakemake(targets[1])
    assert "Dashboard:" in sandbox.snakemake(*targets)
    assert len((sandbox.root / targets[1]).read_bytes()) < len(before)
    assert all(status.published for status in sandbox.statuses().values())


@pytest.mark.slow
def test_ctrl_c_ends_in_one_line(sandbox):
    sandbox.set(runs={"small": {"tokens": "100M"}}).build("gates/models/small")
    job = subprocess.Popen(
        ["snakemake", "--cores", "1", "results/models/small/manifest.json"],
        cwd=sandbox.root,
        env=sandbox.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while job.poll() is None and not any(log.stat().st_size for log in sandbox.root.glob(".work/*/*/train.jsonl")):
        time.sleep(0.1)
    os.killpg(job.pid, signal.SIGINT)
    printed = job.communicate(timeout=HANG_SECONDS)[0]
    assert "Run the same command to go on." in printed
    assert "Exception" not in printed
    assert "WorkflowError" not in printed
    assert job.returncode != 0


def test_braces_in_the_path_are_named(sandbox, tmp_path):
    with pytest.raises(LehrError, match="neither Snakemake nor DVC"):
        init_project(tmp_path / "new {a}")
    moved = Sandbox(sandbox.root.rename(tmp_path / "moved {a}"), fill=False)
    assert "has { or } in it" in moved.snakemake(ok=False)
    assert "has { or } in it" in moved.dvc("repro", ok=False)


def test_an_empty_section_is_explained(sandbox):
    with (sandbox.root / "params.yaml").open("a") as file:
        file.write("sft:\n")
    assert "sft: is empty, which DVC refuses" in sandbox.lehr("plan")
    assert "'sft' from 'workflow/delete-the-empty-section-from-params.yaml'" in sandbox.dvc("repro", ok=False)


def test_from_has_one_spelling(sandbox):
    with pytest.raises(LehrError, match=r"cooldowns\.cool\.origin: unknown setting\. Did you mean 'from'"):
        sandbox.set(cooldowns={"cool": {"origin": "small", "tokens": 512}}).statuses()


def test_a_phase_on_short_sequences_leaves_a_download_its_context(sandbox):
    save_tokenizer(sandbox.root / "base")
    tiny_pretrained("llama", max_position_embeddings=32_768).save_pretrained(sandbox.root / "base")
    sandbox.set(
        pretrained={"base": {"from": "./base"}},
        phases={"more": {"from": "base", "batch_tokens": 2048}},
        sft={"tuned": {"from": "more", "pairs": "data/pairs.jsonl", "max_length": 8192}},
    )
    assert sandbox.statuses()["models/more"].spec.settings["context"] == 2048
    with pytest.raises(LehrError, match="above the context of more, 32,768 tokens"):
        sandbox.set(sft={"tuned": {"max_length": 40_000}}).statuses()


# With its limit on a file's size, a process gets an error from every write that passes it, as on a full disk.
FULL_DISK = """
import resource, sys
from lehr.stage import main
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
for stage in sys.argv[1:]:
    try:
        main(stage)
    except SystemExit as end:
        print(f"exit status {end.code}")
"""


@pytest.mark.slow
def test_a_full_disk_is_a_plain_message_in_every_stage(sandbox):
    sandbox.set(
        sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}}, exports={"out": {"from": "small"}}
    ).build()
    stages = [
        "sources/notes",
        "tokenizers/bpe",
        "shards/bpe/notes",
        "models/tuned",
        "evals/tuned",
        "exports/out",
        "report",
    ]
    subprocess.run(["rm", "-r", sandbox.root / ".work"], check=True)
    for stage in stages:  # With this setting, what other code built is built again.
        launch = sandbox.project.launch_file(stage)
        launch.write_text(launch.read_text().replace('"keep"', '"rerun"').replace('"hash": "', '"hash": "new'))
    sandbox.statuses()
    printed = sandbox.run(sys.executable, "-c", FULL_DISK, *stages, PYTHONDONTWRITEBYTECODE="1")
    assert "Traceback" not in printed
    assert printed.count("exit status 2") == len(stages)
    assert printed.count("Make room") == len(stages)
