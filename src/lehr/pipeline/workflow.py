"""The plan, in the terms that the Snakemake rules use. Projects may hold copies of those, so these names are fixed."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lehr.console import say
from lehr.errors import LehrError, explaining_disk_errors
from lehr.pipeline.dvc_file import UPDATE_ADVICE
from lehr.pipeline.engines import check, tell, tell_how_to_share, tell_memory, write_plan
from lehr.pipeline.kinds import RULES
from lehr.pipeline.project import MANIFEST, REPORT, TEMPLATE, Project
from lehr.pipeline.runner import lasting, run_stage
from lehr.pipeline.store.contents import artefact_if_any
from lehr.pipeline.store.locks import try_lock

PACKAGED_RULES = TEMPLATE / "workflow" / "rules" / "lehr.smk"
"""What a project's Snakefile includes."""

# The scheduler says these for every job, and no setting silences them alone.
_CHATTER = (
    "Select jobs to",
    "Execute ",
    "Finished jobid",
    "Using shell",
    "Rules claiming",
    "Conda environments",
    "Assuming unrestricted",
    "Warning: the following output files of rule report_file",
    "Warning: the following output files of rule stage_file",
)
_INTERRUPTED = "Terminating processes on user request"


class Workflow:
    """What the Snakefile knows of the plan. Every rule has the wildcard `stage`: the id of a stage in the plan."""

    def __init__(self, config: dict[str, Any], main_process: bool) -> None:
        self.project = Project.here()
        # Jobs must find the python and torchrun of the environment that runs Snakemake, activated or not.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        self._interrupted = False
        self._old_report_time = self._report_time()
        logging.getLogger("snakemake.logging").addFilter(self._is_worth_showing)
        with _stopping_on_errors():
            with lasting():
                self.plan, self.standings = check(self.project, config)
            # A stage of each rule that the plan needs. An entry goes as the Snakefile defines that rule.
            self._without_rule = {spec.rule or spec.kind: stage for stage, spec in self.plan.specs.items()}
            del self._without_rule[REPORT]
            # Snakemake's own lock outlives a kill, and this one does not.
            self.lock = try_lock(self.project.work / "snakemake.lock") if main_process else None
            if self.lock is not None:
                tell(self.plan, self.standings)
                write_plan(self.project, self.plan, self.standings)

    def claim(self) -> None:
        """Stop if another Snakemake is at work here, and say what will not fit. A dry run does not call this."""
        with _stopping_on_errors():
            if self.lock is None:
                raise LehrError("another snakemake is running in this project. Wait for it, or stop it.")
            tell_memory(self.standings, self.plan.on_cluster())
            for stage, status in self.standings.items():
                if self._is_idle(stage) and not status.published:
                    run_stage(self.project, stage)

    def conclude(self) -> None:
        """End with the report's table, and where the dashboard is."""
        report = artefact_if_any(self.project.folder(REPORT))
        # After a single target, the report in results/ may be that of an earlier params.yaml.
        if report is not None and (self.standings[REPORT].published or self._report_time() != self._old_report_time):
            say(report.facts["message"])
            tell_how_to_share(self.project)

    def describe(self, rules: Iterable[Any]) -> None:
        """Give each rule its line in `--list-rules`, which a rule that is made in a loop cannot have as a docstring."""
        for rule in rules:
            self._without_rule.pop(rule.name, None)
            if rule.name in RULES:
                rule.docstring = RULES[rule.name].description
                rule.ruleinfo.name = None  # Or in Snakemake 9.10, a `use rule` of it would take its name as well.

    def stages(self, rule: str) -> str:
        """Return the wildcard's constraint for a rule."""
        self._without_rule.pop(rule, None)
        ids = [stage for stage, spec in self.plan.specs.items() if (spec.rule or spec.kind) == rule]
        return "|".join(map(re.escape, ids)) or "(?!)"

    def any_stage(self) -> str:
        """Return the constraint that every stage with a folder of its own meets."""
        return "|".join(re.escape(stage) for stage in self.plan.specs if stage != REPORT)

    def manifests(self) -> list[str]:
        """List the last file that each stage writes."""
        return self._manifests(self.plan.specs)

    def inputs(self, ancient: Callable[[str], Any]) -> Callable[[Any], list[Any]]:
        """Return the input function of every stage's rule.

        Times mislead once DVC or git has touched results/, so the fingerprints decide: a fresh stage's inputs are
        `ancient`, and a stale stage's launch file has just been renewed.
        """

        def inputs_of(wildcards: Any) -> list[Any]:
            self._require_rules()
            status = self.standings[wildcards.get("stage", REPORT)]
            launch = self.project.launch_file(status.spec.id).relative_to(self.project.root)
            spec = status.spec.without_models() if wildcards.get("job") else status.spec
            paths = [str(launch), *self._manifests(need.stage for need in spec.needs.values())]
            return list(map(ancient, paths)) if status.published else paths

        return inputs_of

    def own_manifest(self, ancient: Callable[[str], Any]) -> Callable[[Any], list[Any]]:
        """Return the input function of the rules that make one of a stage's files a target."""

        def inputs_of(wildcards: Any) -> list[Any]:
            stage = wildcards.get("stage", REPORT)
            paths = self._manifests([stage])
            return list(map(ancient, paths)) if self.standings[stage].published else paths

        return inputs_of

    def _require_rules(self) -> None:
        """Stop if a project's copy of the rules lacks one. Snakemake would take that rule's stale results for fresh."""
        if self._without_rule:
            rule, stage = self._without_rule.popitem()
            with _stopping_on_errors():
                raise LehrError(
                    f"params.yaml needs the stage {stage}, and the Snakefile has no rule `{rule}`. {UPDATE_ADVICE} "
                    f"lehr's own rules are in {PACKAGED_RULES}."
                )

    def _manifests(self, stages: Iterable[str]) -> list[str]:
        folders = [self.project.folder(stage) for stage in dict.fromkeys(stages) if not self._is_idle(stage)]
        return [str(folder.relative_to(self.project.root) / MANIFEST) for folder in folders]

    def _report_time(self) -> int | None:
        manifest = self.project.folder(REPORT) / MANIFEST
        return manifest.stat().st_mtime_ns if manifest.exists() else None

    def _is_idle(self, stage: str) -> bool:
        """Whether a stage is there only because dvc.yaml has it. It does no work, so it gets no job of its own."""
        return bool(self.plan.specs[stage].settings.get("unused"))

    def _is_worth_showing(self, record: logging.LogRecord) -> bool:
        message = str(record.msg)
        if message.startswith(_INTERRUPTED):
            self._interrupted = True
        # After Ctrl-C each job has said where it stopped, and Snakemake would report every one as an exception.
        is_about_stopped_job = self._interrupted and record.levelno >= logging.ERROR
        return not (is_about_stopped_job or message.startswith(_CHATTER))


@contextmanager
def _stopping_on_errors() -> Iterator[None]:
    try:
        with explaining_disk_errors():
            yield
    except LehrError as error:
        say(f"error: {error}")
        os._exit(1)  # Snakemake would print a traceback for any exception, SystemExit included.
