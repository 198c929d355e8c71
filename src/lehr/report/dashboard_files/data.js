// Tokenizers, sources and samples.

const counts = (dropped) => Object.entries(dropped ?? {}).map(([reason, count]) => `${whole(count)} ${reason}`).join(", ");

function tokenizersSection(summary, models) {
  const tokenizers = Object.entries(summary.tokenizers).map(([name, each]) => ({ ...each, name }));
  if (!tokenizers.length) return null;
  const rows = tokenizers.flatMap((each) => {
    const sources = unique([...Object.keys(each.sources ?? {}), ...Object.keys(each.shards ?? {})]);
    const model = models.find((one) => one.tokenizer === each.name && one.status === "done");
    return (sources.length ? sources : [null]).map((source) => {
      const shards = own(each.shards, source);
      const rate = shards?.bytes ? shards.bytes / shards.tokens : null;
      return { each, source, tokens: shards?.tokens, unigram: own(model?.evals, source)?.unigram_bpb, bytes_per_token: rate, ...own(each.sources, source) };
    });
  });
  const parallel = tokenizers.filter((each) => Object.keys(each.parity ?? {}).length);
  const languages = unique(parallel.flatMap((each) => Object.keys(each.parity)));
  return [
    h("p.lede", "The unigram score is the best that a model can do on the held-out text without looking at any context."),
    card(null, table("tokenizers", used([
      column("tokenizer", (row) => row.each.name),
      { label: "source", value: (row) => row.source, left: true },
      column("vocabulary", (row) => row.each.vocab_size, whole),
      column("used", (row) => row.vocabulary_used, percent),
      column("bytes a token", (row) => row.bytes_per_token, (value) => fixed(value, 2)),
      column("tokens a word", (row) => row.tokens_per_word, (value) => fixed(value, 2)),
      column("training tokens", (row) => row.tokens, short),
      column("unigram bits per byte", (row) => row.unigram, fixed),
    ], rows), rows)),
    parallel.length > 0 && card("Parity: tokens for the same sentences, relative to one language", table("parity", [
      column("tokenizer", (each) => each.name),
      ...languages.map((name) => column(name, (each) => own(each.parity, name), (value) => fixed(value, 2))),
    ], parallel)),
  ];
}

function dataSection(summary, models) {
  const sources = Object.entries(summary.sources).map(([name, each]) => ({ ...each, name }));
  // Many models share a mixture or an evaluation set, and so a finding.
  const findings = [...groupBy(models.flatMap((model) => [
    ...Object.entries(model.data?.dropped ?? {}).map(([name, dropped]) => counts(dropped) && `Left out of ${name} for training: ${counts(dropped)}`),
    ...Object.entries(model.data?.overlap ?? {}).map(([name, share]) => share > 0 && `${percent(share)} of ${name} was trained on`),
    ...Object.entries(model.evals ?? {}).map(([name, score]) => counts(score.dropped) && `Left out of ${name}: ${counts(score.dropped)}`),
    counts(model.facts?.examples?.dropped) && `Examples left out: ${counts(model.facts.examples.dropped)}`,
  ].filter(Boolean).map((text) => [text, model.name])), ([text]) => text)];
  if (!sources.length && !findings.length) return null;
  const who = (group) => (group.length > 3 ? plural(group.length, "model") : group.map(([, name]) => name).join(", "));
  return [
    h("p.lede", "What was read, what was held out, and what was dropped."),
    list(sources.map((source) => source.message).filter(Boolean)),
    sources.length > 0 && card(null, table("sources", used([
      column("source", (row) => row.name),
      column("documents", (row) => row.documents, whole),
      column("size", (row) => row.bytes, bytes),
      column("for training", (row) => row.train?.bytes, bytes),
      column("held out", (row) => row.validation?.bytes, bytes),
      column("documents held out", (row) => row.validation?.documents, whole),
      { label: "dropped", value: (row) => counts(row.dropped) || "nothing", left: true },
    ], sources), sources)),
    findings.length > 0 && card(null, firstFew(h("ul.small"), findings, 10, ([text, group]) => h("li", text, h("span.muted", ` (${who(group)})`)))),
  ];
}

/** A sample has a prompt and text. Any of its values may be an image, a sound or a video, as a data: URI. */
function sample(each) {
  const kindOf = (value) => typeof value === "string" && /^data:(image|audio|video)\/[\w.+-]+;base64,[\w+/=]+$/.exec(value)?.[1];
  const text = (value) => value != null && !kindOf(value) && String(value);
  return [
    Object.values(each).filter(kindOf).map((src) => (kindOf(src) === "image" ? h("img", { src, alt: "A sample" }) : h(kindOf(src), { src, controls: true }))),
    h("p.sample", h("b", text(each.prompt)), text(each.text)),
    text(each.answer) && h("p.small.muted", `Right answer: ${each.answer}`),
  ];
}

// A fine-tune is not made to go on with free text. Its replies stand beside its parent's, further up.
const hasFreeText = (model) => model.samples?.length > 0 && !model.against_parent?.replies.length;

function samplesSection(summary, models) {
  const asked = unique(models.flatMap((model) => Object.keys(model.evals ?? {}).filter((name) => model.evals[name].examples)));
  const freeText = (model) => (hasFreeText(model) ? model.samples : []);
  const kinds = [["free text", freeText], ...asked.map((name) => [`answers to ${name}`, (model) => own(model.evals, name)?.examples])]
    .filter(([, of]) => models.some((model) => of(model)?.length));
  if (!kinds.length) return null;
  return [
    h("p.lede", "The prompt is in bold. Models come in the order of their scores."),
    chooser("Show", "samples", kinds, (of) => firstFew(h("div.grid.fill"), ranked(summary, models).filter((model) => of(model)?.length), 3, (model) =>
      h("div.card", { "data-model": model.name }, h("div.head", h("h3", labelOf(summary, model.name)), statusBadge(model), h("span.small.muted", isNumber(model.bpb) && fixed(model.bpb))), of(model).map(sample)))),
  ];
}
