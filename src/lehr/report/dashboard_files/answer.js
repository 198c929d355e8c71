// The answers with which the page opens. Their words come from report/study_answers.py.

/** A sentence, with what stands between backticks as code. */
const sentence = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
const sentences = (lines) => lines.map((line) => h("p", sentence(line)));

/** What did not go as planned. It stands above the study's first answer, which may rest on it. */
function alerts({ error }, models) {
  const unfinished = models.filter(isUnfinished);
  const failed = models.filter((model) => model.status !== "done" && !isUnfinished(model));
  const voided = models.flatMap((model) => flagsOn(model).filter((flag) => flag.ranked === "never").map((flag) => [model.name, flag]));
  const overfitted = models.flatMap((model) => flagsOn(model).filter((flag) => flag.label === "OVERFITTED").map((flag) => [model.name, flag]));
  const alert = (title, items, draw) => items.length > 0 && h("div.card.alert", { role: "alert" }, h("h3", `✕ ${title}`), firstFew(h("ul.small"), items, 4, draw));
  const flagged = ([name, flag]) => h("li", h("b", name), `: ${flag.reason}. ${flag.remedy}`);
  return [
    error && broken(error),
    unfinished.length > 0 && card(`${plural(unfinished.length, "model")} not finished`,
      firstFew(h("ul.small"), unfinished, 8, (model) => h("li", h("b", model.name), ` ${model.status}, ${model.reason}`))),
    alert(`${plural(failed.length, "model")} failed`, failed, (model) => h("li", h("b", model.name), ` ${model.status}: ${model.reason ?? ""}`)),
    alert(`${plural(voided.length, "score")} cannot be ranked`, voided, flagged),
    alert(`${plural(overfitted.length, "model")} overfitted`, overfitted, flagged),
  ];
}

/** The sections of a study's answers, in their order. */
function answerSections(study, models) {
  return study.answers.map((answer) => {
    const [id, title, draw] = {
      sweep: [`sweep-${answer.factor}`, `By ${answer.factor}`, () => sweepAnswer(answer)],
      scaling: ["scaling", "Scaling", () => scalingAnswer(study)],
      tuning: ["tuning", "Fine-tunes", () => tuningAnswer(answer, models)],
      best: ["best", "Best model", () => bestAnswer(answer, study.summary, models)],
    }[answer.kind];
    return { id, title, heading: answer.headline, draw };
  });
}

function sweepAnswer({ factor, charts, table: levels, lines }) {
  return [
    charts.length > 0 && card(null, chooser("Score", `score-${factor}`, charts, chart)),
    card(null, writtenTable(`sweep-${factor}`, levels), list(lines)),
  ];
}

function experimentsAnswer({ charts, table: ranking, lines }) {
  return [card(null, ranking && writtenTable("experiments", ranking), list(lines)), charts.map((each) => card(null, chart(each)))];
}

function bestAnswer({ lines }, summary, models) {
  const model = models.find((each) => each.name === summary.best?.model);
  if (!model) return sentences(lines);
  const { lead, runner_up: second, replicates, unranked } = summary.best;
  const unigram = summary.metric.scores.map((name) => own(model.evals, name)?.unigram_bpb);
  const interval = isNumber(lead?.low) && ` (95% interval: ${fixed(-lead.high)} to ${fixed(-lead.low)}, paired, over ${lead.over.join(" and ")})`;
  return card(null,
    h("div.big", fixed(model.bpb), " ", h("small", `bits per byte on ${summary.metric.name}. Lower is better.`)),
    pairs([
      ["Model", [h("b", model.name), " ", statusBadge(model)]],
      ["Size", `${short(model.parameters)} parameters`],
      model.tokens && ["Trained on", `${short(model.tokens)} tokens${model.bytes_seen ? `, ${bytes(model.bytes_seen)}` : ""}`],
      unigram.every(isNumber) && ["Guessing by token frequency", `${fixed(unigram.reduce((a, b) => a + b) / unigram.length)} bits per byte`],
    ]),
    lead && h("p.small", `${lead.better ? "Ahead of" : "Not clearly ahead of"} ${second}, by ${fixed(-lead.value)}`, interval, ". ",
      replicates.length === 1 && !lead.over.includes("seeds") && "One seed only."),
    replicates.length > 1 && h("p.small.muted", `It is the best of ${replicates.length} seeds, whose mean is what was ranked.`),
    unranked.slice(0, 5).map((name) =>
      h("p.small.muted", `${name} is not ranked: ${own(summary.models, name)?.not_ranked ?? "it has not cooled down"}.`)),
    unranked.length > 5 && h("p.small.muted", `Nor are ${unranked.length - 5} more.`));
}
