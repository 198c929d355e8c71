// Small parts of the page. Text enters the document through `append` alone, so it can never become markup.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") node.addEventListener(key, value);
    else if (value != null && value !== false) node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** An element. `tag` may carry classes, as in "p.muted.small". */
function h(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  if (classes.length) node.className = classes.join(" ");
  return fill(node, children[0]?.constructor === Object ? children.shift() : null, children);
}

const refill = (node, ...children) => (node.replaceChildren(), fill(node, null, children));

const isNumber = (value) => typeof value === "number";
const orDash = (write) => (value, ...rest) => (isNumber(value) ? write(value, ...rest) : "–");
const digits = orDash((value, count = 3) => String(Number(value.toPrecision(count))));
const fixed = orDash((value, count = 3) => value.toFixed(count));
const whole = orDash((value) => Math.round(value).toLocaleString("en"));
const percent = orDash((value, count = 1) => `${(100 * value).toFixed(count)}%`);
const signed = orDash((value, write) => (!/[1-9]/.test(write(value)) ? "" : value < 0 ? "−" : "+") + write(Math.abs(value)));
const power = orDash((value) => value.toExponential(1).replace(".0e", "e").replace("e+", "e"));
const short = orDash((value) => {
  const unit = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([size]) => value >= size * 0.9995);
  return value >= 1e15 ? power(value) : unit ? digits(value / unit[0]) + unit[1] : digits(value);
});
const bytes = orDash((value) => short(value).replace("B", "G").replace(/([kMGT]?)$/, " $1B"));
const clock = orDash((s) => (s < 90 ? `${digits(s, 2)} s` : s < 5400 ? `${digits(s / 60, 2)} min` : `${digits(s / 3600)} h`));
const plural = (count, word) => `${whole(count)} ${word}${count === 1 ? "" : "s"}`;
const shown = (value) => (value == null ? "default" : typeof value === "string" ? value : JSON.stringify(value));
const unique = (values) => [...new Set(values)];
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
/** A key of the user's choosing, such as a model named `constructor`, must not find what objects inherit. */
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);

const labelOf = (summary, name) => own(summary.labels, name) ?? name;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values, weights) => sum(values.map((value, index) => value * (weights[index] ?? 1))) / (sum(weights) || values.length);

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return groups;
}

const MEASURES = {
  bpb: { label: "bits per byte", write: (value) => fixed(value, 4), sign: -1 },
  accuracy: { label: "accuracy", write: percent, sign: 1 },
  mse: { label: "squared error", write: (value) => digits(value, 4), sign: -1 },
  nats_per_token: { label: "nats a token", write: (value) => fixed(value, 4), sign: -1 },
  reward: { label: "reward", write: (value) => fixed(value, 4), sign: 1 },
};
const whichWay = (measure) => `${MEASURES[measure].label}, ${MEASURES[measure].sign > 0 ? "higher" : "lower"} is better`;
const measureOf = (score) => Object.keys(MEASURES).find((key) => isNumber(score?.[key]));
const changeRange = (change, write) => (isNumber(change?.low) ? `${signed(change.low, write)} to ${signed(change.high, write)}` : "–");
const withError = (value, error, write) => [write(value), isNumber(value) && isNumber(error) && h("small", ` ± ${write(error)}`)];

const badge = (text, tone) => h(tone ? `span.badge.${tone}` : "span.badge", text);
const card = (title, ...children) => h("div.card", title && h("h3", title), children);
const broken = (cause) => h("div.card.alert.broken", `This part of the summary cannot be shown: ${cause}`);
const list = (items) => items?.length > 0 && h("ul.small", items.map((item) => h("li", item)));
const pairs = (rows) => h("dl", rows.filter(Boolean).map(([key, value]) => [h("dt", key), h("dd", value)]));

/** A model's flags on any of some scores. An outside reference has none. */
function flagsOn(model, names = Object.keys(model.evals ?? {})) {
  return (model.flags ?? []).filter((flag) => flag.scores.some((name) => names.includes(name)));
}

/** Whether a flag keeps one of some scores out of every ranking. */
const isVoid = (model, names) => flagsOn(model, names ?? []).some((flag) => flag.ranked === "never");
const isGrave = (flag) => flag.ranked === "never" || flag.ranked === "last";
const flagBadge = (flag) => badge(flag.label, isGrave(flag) ? "bad" : "warn");

/** In the order of the summary's ranking, and within one recipe by score. Then come the rows that it does not have. */
function ranked({ ranking }, rows) {
  const places = new Map(ranking.flatMap((place, index) => place.models.map((name) => [name, index])));
  const tier = (row) => (row.kind === "reference" ? ranking.length + 1 : places.get(row.name) ?? ranking.length);
  return [...rows].sort((a, b) => tier(a) - tier(b) || a.bpb - b.bpb || 0);
}

const isUnfinished = (model) => model.status === "training" || model.status === "stopped";

function statusBadge(model) {
  if (model.status === "diverged") return badge("✕ failed: diverged", "bad");
  if (model.status === "skipped") return badge("skipped", "bad");
  if (isUnfinished(model)) return badge(`${model.status}, ${model.reason}`);
  const grave = flagsOn(model).filter((flag) => flag.ranked !== "yes" || ["OVERFITTED", "forgot", "cut prompts"].includes(flag.label));
  return [...groupBy(grave, (flag) => flag.label).values()].map(([flag]) => flagBadge(flag));
}

/** The first items in a container, and a button for the rest, which are built only then. */
function firstFew(container, items, count, draw) {
  fill(container, null, items.slice(0, count).map(draw));
  const click = (event) => (fill(container, null, items.slice(count).map(draw)), event.target.remove());
  return [container, items.length > count && h("button.more", { click }, `Show all ${items.length}`)];
}

function download(name, contents) {
  const url = URL.createObjectURL(contents);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
