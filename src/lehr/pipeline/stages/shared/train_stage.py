"""The training loop, as a stage runs it."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.disk import write_text
from lehr.pipeline.context import Context
from lehr.pipeline.store.contents import StoreContents
from lehr.pipeline.training_path import TrainingPath
from lehr.train.checkpoint.checkpointer import RunFolders
from lehr.train.checkpoint.on_disk import LOG
from lehr.train.job import Job
from lehr.train.log import read_rows
from lehr.train.loop import train

SAVE_REQUEST = "save-request"
"""The file beside a running stage's `partial` by which `lehr generate` asks it for a checkpoint."""


def training_path(context: Context) -> TrainingPath:
    """Return what names the stage's checkpoints."""
    return TrainingPath(context.spec, context.spec.inputs(context.artefacts))


def note_training(context: Context, job: Job, origin: Path, **notes: Any) -> None:
    """Record what another process needs to follow the training, and to load its checkpoints.

    `origin` has the tokenizer, and the weights that the job starts from, if it does not start afresh.
    """
    training = {
        "steps": job.curve.steps,
        "tokens_before": job.feed.tokens(job.branch.step) if job.branch else 0,
        "sizes": job.model.sizes(),
        "origin": os.path.relpath(origin, context.project.work),
    }
    context.ranks.lead(lambda: context.record(training=training | notes))


def train_stage(context: Context, job: Job) -> dict[str, Any]:
    """Train in the stage's folder, with the store's other checkpoints at hand. Returns the manifest's facts."""
    code = context.code
    path = training_path(context)
    other_runs = []
    earlier = []
    if context.ranks.leader:
        other_runs = context.shelves()
        earlier = [each for each in StoreContents(context.project).attempts(context.spec.id) if code.accepts(each.code)]
    job = replace(job, aliases=path.aliases(earlier), path_key=path.key)
    logs = context.project.root / "logs"
    any_code = code.policy == "keep"
    own_earlier = [each.checkpoints for each in earlier]
    save_request = context.out.parent / SAVE_REQUEST
    folders = RunFolders(context.out, other_runs, logs, code.hash, any_code, own_earlier, save_request)
    facts = train(job, context.runtime, context.ranks, folders)
    if job.branch and context.ranks.leader:  # A cooldown's log starts where it leaves its trunk.
        rows = [json.dumps(row) + "\n" for row in read_rows(context.out / LOG) if row["step"] > job.branch.step]
        write_text(context.out / LOG, "".join(rows))
    return facts
