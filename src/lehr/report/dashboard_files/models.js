// The table of models, their comparisons, their scores and their lineage.

/** A model's label, which leads to its settings. */
const modelLink = (summary, { name, kind }) => (kind === "reference" ? name : link({ section: "lineage", model: name }, labelOf(summary, name)));
const samplesLink = (model) => hasFreeText(model) && link({ section: "samples", model: model.name }, "samples");

function modelsSection(summary, models) {
  const references = Object.entries(summary.references).map(([name, each]) => ({
    ...each, name, kind: "reference", flops: 6 * each.parameters * each.tokens,
    percent_optimal: (100 * each.tokens) / (summary.tokens_per_parameter * each.parameters),
  }));
  const rows = ranked(summary, [...models, ...references]);
  if (!rows.length) return null;
  // The best recipe is that with the lowest mean over seeds, so another recipe's luckiest seed may stand above it.
  const winners = summary.best?.replicates ?? [];
  const isBest = (row) => winners.includes(row.name);
  const bestLabel = winners.length > 1 ? "★ lowest mean" : "★ lowest";
  const remark = (row) => (row.kind === "reference" ? badge("outside reference") : [isBest(row) && badge(bestLabel, "good"), statusBadge(row)]);
  const columns = used([
    { label: "model", value: (row) => row.name, cell: (row) => [modelLink(summary, row), " ", remark(row)] },
    { label: "bits per byte", value: (row) => (isVoid(row, summary.metric.scores) ? null : row.bpb), cell: (row) => MEASURES.bpb.write(row.bpb) },
    { label: "± std. error", value: (row) => row.bpb_stderr, write: MEASURES.bpb.write },
    column("parameters", (row) => row.parameters, short),
    column("tokens", (row) => row.tokens, short),
    column("text seen", (row) => row.bytes_seen, bytes),
    column("FLOPs", (row) => row.flops, power),
    column("of optimal", (row) => row.percent_optimal, orDash((value) => `${digits(value, value < 100 ? 2 : 3)}%`)),
    column("own time", (row) => row.train_seconds, clock),
    { label: "kind", value: (row) => row.kind, left: true },
    { label: "", value: (row) => (hasFreeText(row) ? "" : null), cell: samplesLink, numbers: () => ({}) },
    { label: "note", value: (row) => row.note || null, write: (note) => note, left: true },
  ], rows);
  const body = h("div");
  const filter = () => choices.get("filter") ?? "";
  const show = () => refill(body, table("models", columns, rows.filter((row) => `${row.name} ${labelOf(summary, row.name)}`.toLowerCase().includes(filter().toLowerCase())), { count: 20 }));
  const input = ({ target }) => {
    remember("filter", target.value || null);
    show();
  };
  const search = h("input", { type: "search", "data-key": "filter", placeholder: "Filter by name", "aria-label": "Filter by name", value: filter(), input });
  const { flops, saved_by_branching: saved, train_seconds: seconds } = summary.compute;
  show();
  return [
    h("p.lede", summary.metric.name && `Bits per byte measure how well a model predicts held-out text (${summary.metric.name}), and lower is better. `,
      "Tokens and FLOPs include a model's ancestors'. ",
      rows.some((row) => row.percent_optimal) && `100% of optimal is ${summary.tokens_per_parameter} tokens a parameter. `,
      flops > 0 && `Training took ${power(flops)} FLOPs and ${clock(seconds)}. `,
      saved > 0 && `Branching the cooldowns off their runs saved ${percent(saved / (saved + flops), 0)} of the compute.`),
    card(null, (rows.length > 12 || filter()) && h("div.controls", search), body),
  ];
}

function comparisonsSection(summary) {
  const all = summary.comparisons;
  if (!all.length) return null;
  const names = unique([summary.metric.name, ...all.flatMap((each) => Object.keys({ ...each.differences, ...each.withheld }))].filter(Boolean));
  const everywhere = all[0].notes.filter((note) => all.every((each) => each.refused || each.notes.includes(note)));
  const side = ({ models }) => models[0] + (models.length > 1 ? ` (${models.length} seeds)` : "");
  const verdict = (row) => row.verdict ?? "not compared";
  const columns = [
    textColumn("factor", (row) => row.factor),
    { ...textColumn("from → to", (row) => row.step), cell: (row) => [row.step, h("div.small.muted", row.models)], numbers: ({ step, models }) => ({ step, models }) },
    { label: "change", value: (row) => row.value, cell: (row) => signed(row.value, MEASURES[row.measure]?.write) },
    intervalColumn("95% interval"),
    { ...textColumn("verdict", verdict), cell: (row) => [verdict(row), row.notes.map((note) => h("div.small.muted.note", note))] },
    textColumn("over", (row) => row.over?.join(" and ") || null),
  ];

  function rowOf({ factor, first, second, refused, withheld, differences, notes }, score) {
    const found = own(differences, score);
    const remarks = found ? notes.filter((note) => !everywhere.includes(note)) : [own(withheld, score) ?? refused];
    return { ...found, factor, step: `${first.label} → ${second.label}`, models: `${side(first)} → ${side(second)}`, notes: remarks };
  }

  return [
    h("p.lede", "Every two models that differ in one factor. Both are scored on the same documents, and paired by them. ",
      "A change whose 95% interval holds zero is no clear difference, and one with no interval is untested. ", everywhere.map((note) => h("b", note, " "))),
    chooser("Score", "compared", (names.length ? names : [""]).map((name) => [name, name]), (name) =>
      card(null, table("comparisons", columns, all.map((each) => rowOf(each, name)).filter((row) => row.measure || row.notes[0]), { count: 6 }))),
  ];
}

function scoresSection(summary, models, { groups }) {
  const scored = ranked(summary, models).filter((model) => Object.keys(model.evals ?? {}).length);
  const names = unique(scored.flatMap((model) => Object.keys(model.evals)));
  const example = (name) => scored.map((model) => own(model.evals, name)).find(measureOf) ?? {};
  const sets = groupBy(names, (name) => (example(name).language ? name.split(".")[0] : ""));
  const first = { label: "model", value: (model) => model.name, cell: (model) => [modelLink(summary, model), " ", statusBadge(model)] };

  function scoreColumn(name, title, key = measureOf(example(name)), write = MEASURES[key]?.write, error = "stderr") {
    const { chance, sampled, limit, bytes: size, items } = example(name);
    const about = [MEASURES[key] && whichWay(key), key === "accuracy" && isNumber(chance) && `chance ${percent(chance)}`].filter(Boolean).join(", ");
    const amount = [(sampled || limit) && "a sample of", isNumber(items) ? plural(items, "item") : isNumber(size) && bytes(size)];
    const cell = (model) => {
      const score = own(model.evals, name);
      const flags = flagsOn(model, [name]).filter((flag) => flag.ranked !== "among_alike");
      return [withError(score?.[key], score?.[error], write ?? digits), flags.map((flag) => h("div", flagBadge(flag))),
        score?.seen > 0 && h("div.small.muted", `${whole(score.unseen)} of ${whole(score.seen + score.unseen)} unseen`),
        score?.truncated > 0 && h("div.small.muted", `${whole(score.truncated)} cut to fit`)];
    };
    const label = [h("b", title), about && h("div", about), h("div", amount.filter(Boolean).join(" "))];
    const value = (model) => (isVoid(model, [name]) ? null : own(model.evals, name)?.[key]);
    const numbers = (model) => ({ [title]: value(model), [`${title}, standard error`]: own(model.evals, name)?.[error] });
    return { label, value, cell, numbers };
  }

  const plain = (name) => [
    scoreColumn(name, labelOf(summary, name)),
    isNumber(example(name).accuracy_normalized) && scoreColumn(name, `${name}, by length`, "accuracy_normalized", percent, "stderr_normalized"),
    example(name).task === "last_word" && scoreColumn(name, `${name}, perplexity`, "perplexity", short, null),
  ].filter(Boolean);
  // The section on models has the one score that all are ranked by.
  const hasMore = (model) => Object.keys(model.evals).some((name) => name !== summary.metric.name);
  const cards = [...sets].map(([set, members]) => {
    if (!set) return names.length > 1 || !summary.metric.name ? card(null, table("scores", [first, ...members.flatMap(plain)], scored.filter(hasMore))) : null;
    const measures = [["bits a sentence, which compare across languages", ["bits_per_document", (v) => fixed(v, 1), null]], ["bits per byte", ["bpb"]]];
    return card(`${set}, by language`, chooser("Show", `unit-${set}`, measures, (how) =>
      table(set, [first, ...members.map((name) => scoreColumn(name, example(name).language, ...how))], scored)));
  });
  cards.push(groups?.records.length > 0 && card("By group", writtenTable("groups", groups)));
  return cards.some(Boolean) ? [h("p.lede", "Each ± is one standard error over documents or questions."), cards] : null;
}

function lineageSection(summary, models) {
  if (!models.length) return null;
  const children = groupBy(models, (model) => model.parent ?? null);
  const forPeople = (value) => {
    if (!isNumber(value)) return shown(value);
    if (Math.abs(value) >= 1e9) return power(value);
    return Number.isInteger(value) ? whole(value) : digits(value, 4);
  };
  const flat = (values, prefix = "") => Object.entries(values ?? {}).flatMap(([key, value]) =>
    (value?.constructor === Object ? flat(value, `${prefix}${key}.`) : value == null || value.length === 0 ? [] : [[prefix + key, forPeople(value)]]));

  function node(model) {
    const about = [model.kind, model.branch_tokens && `from ${model.parent} at ${short(model.branch_tokens)}`, model.tokens && `${short(model.tokens)} tokens`];
    const toggle = ({ target }) => target.children.length === 1 && target.append(h("div.grid",
      h("div", h("h3", "Settings"), pairs([...flat(model.settings), ["seeds", shown(model.seeds)]]), h("p.small", samplesLink(model))),
      h("div", h("h3", "Facts"), pairs(flat({ reason: model.reason, law: model.law ?? (model.not_fitted && `none, since ${model.not_fitted}`), ...model.facts })))));
    return [
      h("details", { toggle, "data-model": model.name }, h("summary", h("b", model.name), " ", h("span.small.muted", about.filter(Boolean).join(" · ")), " ", statusBadge(model))),
      children.has(model.name) && h("div.tree", children.get(model.name).map(node)),
    ];
  }

  return [h("p.lede", "Open a model for its settings."), card(null, firstFew(h("div.tree"), children.get(null) ?? [], 12, node))];
}
