// Each phase and fine-tune against the model that it started from, and the exported files.

function tuningAnswer({ charts, table: outcomes, models: caveats }, models) {
  function details([name, notes, ownScore]) {
    const model = models.find((each) => each.name === name);
    return card(`${name} against ${model.parent}`, changesTable(model, ownScore), list(notes), repliesTable(model));
  }

  return [
    h("p.lede", "Both models are scored on the same items, which neither trained on. A change is clear if its 95% interval leaves out zero."),
    firstFew(h("div", outcomes && card(null, writtenTable("parents", outcomes))), caveats, 4, details),
    h("div.grid", charts.map((each) => card(null, chart(each)))),
  ];
}

/** The column of a change's 95% interval, for rows that have a `measure`, a `low` and a `high`. */
const intervalColumn = (label) => ({
  label, value: (row) => row.low, numbers: ({ low, high }) => ({ low, high }),
  cell: (row) => changeRange(row, MEASURES[row.measure]?.write),
});

function changesTable({ name: tuned, against_parent: { held_out: heldOut, scores } }, ownScore) {
  const rows = [
    heldOut && { ...heldOut, name: ownScore, worse: "worse" },
    ...Object.entries(scores).map(([name, change]) => ({ ...change, name, worse: "forgot" })),
  ].filter(Boolean);
  const figure = (label, key) => ({ label, value: (row) => row[key], cell: (row) => MEASURES[row.measure].write(row[key]) });
  const verdict = (row) => (row.better === "second" ? badge("✓ better", "good") : row.better ? badge(`✕ ${row.worse}`, "bad") : badge(row.verdict));
  return rows.length > 0 && table(`changes-${tuned}`, [
    { label: "score", value: (row) => row.name, cell: (row) => [row.name, h("div.small.muted", whichWay(row.measure)), row.note && h("div.small.muted", row.note)] },
    { label: "verdict", value: (row) => row.verdict, cell: verdict, left: true },
    figure("before", "first"),
    figure("after", "second"),
    intervalColumn("95% interval of the change"),
    column("unseen items", (row) => row.unseen, whole),
  ], rows);
}

function repliesTable({ name, parent, against_parent: { replies } }) {
  const side = (title, text) => h("div", h("div.small.muted", title), h("p.sample", text || "(nothing)"));
  return replies.length > 0 && firstFew(h("div", h("h3", "Replies to prompts that it was not trained on")), replies, 3, (reply) => [
    h("p.sample.asked", h("b", reply.prompt)),
    h("div.grid.fill", side(parent, reply.before), side(name, reply.after), side("the data's reply", reply.wanted)),
  ]);
}

function exportsSection(summary) {
  const files = Object.entries(summary.exports).filter(([, each]) => each.gguf).map(([name, each]) => ({ ...each.gguf, name, model: each.model }));
  if (!files.length) return null;
  const { write } = MEASURES.bpb;
  const share = MEASURES.accuracy.write;
  const accuracies = (file) => Object.entries(file.accuracy ?? {})
    .map(([score, each]) => `${score} ${share(each.accuracy)}${each.low == null ? "" : ` (${share(each.low)} to ${share(each.high)})`}`).join("; ") || null;
  return card("GGUF files", table("exports", used([
    column("export", (file) => file.name),
    { label: "of", value: (file) => file.model, left: true },
    { label: "type", value: (file) => file.type, left: true },
    column("size", (file) => file.bytes, bytes),
    column("bits per byte, unquantised", (file) => file.cost?.before, write),
    column("cost of quantising", (file) => file.cost?.value, (value) => signed(value, write)),
    { label: "its 95% interval", value: (file) => file.cost?.low, cell: (file) => changeRange(file.cost, write), numbers: ({ cost }) => ({ low: cost?.low, high: cost?.high }) },
    { label: "the file's accuracy", value: accuracies, left: true },
    { label: "measured on", value: (file) => file.cost && `${bytes(file.cost.bytes)} of ${file.cost.text}`, left: true },
  ], files), files));
}
