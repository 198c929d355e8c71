// The answers with which the page opens. Their words come from report/answers.py.

/** A sentence, with what stands between backticks as code. */
const sentence = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
const sentences = (lines) => lines.map((line) => h("p", sentence(line)));

const seedNote = ({ summary }) => summary.ranking.length > 0 && !summary.replicates.length &&
  h("p.lede", "This study has one seed for each recipe. Another seed would give somewhat different scores.");

/** What did not go as planned. It stands above the study's first answer, which may rest on it. */
function alerts({ error }, models) {
  const unfinished = models.filter(isUnfinished);
  const failed = models.filter((model) => model.status !== "done" && !isUnfinished(model));
  const voided = models.flatMap((model) => flagsOn(model).filter((flag) => flag.ranked === "never").map((flag) => [model.name, flag]));
  const unsound = models.flatMap((model) => flagsOn(model).filter((flag) => flag.ranked === "last").slice(0, 1).map((flag) => [model.name, flag]));
  const overfitted = models.flatMap((model) => flagsOn(model).filter((flag) => flag.label === "OVERFITTED").map((flag) => [model.name, flag]));
  const alert = (title, items, draw) => items.length > 0 && h("div.card.alert", { role: "alert" }, h("h3", `✕ ${title}`), firstFew(h("ul.small"), items, 4, draw));
  const flagged = ([name, flag]) => h("li", h("b", name), `: ${flag.reason}. ${flag.remedy}`);
  return [
    error && broken(error),
    unfinished.length > 0 && card(`${plural(unfinished.length, "model")} not finished`,
      firstFew(h("ul.small"), unfinished, 8, (model) => h("li", h("b", model.name), ` ${model.status}, ${model.reason}`))),
    alert(`${plural(failed.length, "model")} failed`, failed, (model) => h("li", h("b", model.name), ` ${model.status}: ${model.reason ?? ""}`)),
    alert(`${plural(voided.length, "score")} cannot be ranked`, voided, flagged),
    alert(`${plural(unsound.length, "model")} with a score that cannot win`, unsound, flagged),
    alert(`${plural(overfitted.length, "model")} overfitted`, overfitted, flagged),
  ];
}

/** The sections of a study's answers, in their order. */
function answerSections(study, models) {
  return study.answers.map((answer) => {
    const [id, title, draw] = {
      mixture: ["mixture", "Mixture", () => mixtureAnswer(answer)],
      sweep: [`sweep-${answer.factor}`, `By ${labelOf(study.summary, answer.factor)}`, () => sweepAnswer(answer)],
      scaling: ["scaling", "Scaling", () => scalingAnswer(study)],
      tuning: ["tuning", "Before and after", () => tuningAnswer(answer, models)],
      best: ["best", "Best model", () => bestAnswer(answer, study.summary, models)],
    }[answer.kind];
    return { id, title, heading: answer.headline, draw };
  });
}

function mixtureAnswer({ charts, table: mixtures, lines }) {
  return [card(null, sentences(lines)), h("div.grid.halves", charts.map((each) => card(null, chart(each)))), card(null, writtenTable("mixtures", mixtures))];
}

function sweepAnswer({ factor, charts, table: levels, lines }) {
  return [
    charts.length > 0 && card(null, chooser("Score", `score-${factor}`, charts, chart)),
    card(null, writtenTable(`sweep-${factor}`, levels), list(lines)),
  ];
}

function experimentsAnswer({ charts, table: ranking, lines }) {
  return [card(null, ranking && writtenTable("experiments", ranking, { linked: false }), list(lines)), charts.map((each) => card(null, chart(each)))];
}

function bestAnswer({ lines, table: ranking }, summary, models) {
  const model = models.find((each) => each.name === summary.best?.model);
  const seeds = summary.best?.replicates.length;
  const counts = summary.metric.scores.map((name) => own(model?.evals, name)?.counts_bpb);
  return card(null,
    model && h("div.big", fixed(summary.ranking[0].mean), " ",
      h("small", `bits per byte on ${summary.metric.name}${seeds > 1 ? `, as the mean of ${seeds} seeds` : ""}`)),
    model && pairs([
      ["Model", [h("b", summary.best.replicates.join(", ")), " ", statusBadge(model)]],
      ["Size", `${short(model.parameters)} parameters`],
      model.tokens && ["Trained on", `${short(model.tokens)} tokens${model.bytes_seen ? `, ${bytes(model.bytes_seen)}` : ""}`],
      counts.every(isNumber) && counts.length > 0 && ["Guessing by token counts", `${fixed(mean(counts, summary.metric.weights))} bits per byte`],
    ]),
    ranking && writtenTable("ranking", ranking),
    sentences(lines));
}
