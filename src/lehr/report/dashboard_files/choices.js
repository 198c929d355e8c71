// What the reader has chosen. It lives in the URL's fragment, so that a link or a reload shows the same view.

const readChoices = () => new URLSearchParams(location.hash.slice(1).replace(/^(\w+)$/, "section=$1"));
let choices = readChoices();

/** The URL of the present view, with some choices changed. The latest choice comes last. */
function urlWith(changes) {
  const changed = new URLSearchParams(choices);
  for (const [key, value] of Object.entries({ section: null, model: null, ...changes })) {
    changed.delete(key);
    if (value !== null) changed.append(key, value);
  }
  return `#${changed}`;
}

/** Keep a choice. Null stands for the default. Unlike `location.replace`, this never scrolls. */
function remember(key, value) {
  history.replaceState(null, "", urlWith({ [key]: value }));
  choices = readChoices();
  for (const each of document.querySelectorAll("a[data-place]")) each.href = urlWith(JSON.parse(each.dataset.place));
}

/** A link to a `section` of this view, and perhaps to a `model` in it. */
const link = (place, ...children) => h("a", { href: urlWith(place), "data-place": JSON.stringify(place), click: () => goTo(place) }, children);

/** Show a section or a model. Without either, show the control of the latest choice, and so what it changed. */
function goTo({ section, model }) {
  const find = (root, name, value) => root?.querySelector(`[data-${name}="${CSS.escape(value)}"]`);
  const part = document.getElementById(section);
  if (model && !find(part, "model", model)) part?.querySelector("button.more")?.click();
  const controls = section ? [] : [...choices.keys()].map((key) => find(document.getElementById("main"), "key", key));
  const target = (model && find(part, "model", model)) || part || controls.findLast(Boolean);
  if (target?.matches("details")) target.open = true;
  target?.scrollIntoView();
  (target?.matches("details") ? target.firstChild : part)?.focus({ preventScroll: true });
}

/** The value of the option that is chosen under a key. Each option is [text, value]. */
function chosen(key, options, usual = 0) {
  const [, value] = options.find(([text]) => text === choices.get(key)) ?? options[usual];
  return value;
}

/** A menu, which calls `changed` after each choice. There is none for a single option. */
function menu(label, key, options, changed, usual = 0) {
  const current = chosen(key, options, usual);
  const entries = options.map(([text, value]) => h("option", { selected: value === current }, text));
  const change = ({ target }) => {
    remember(key, options[target.selectedIndex][0]);
    changed();
  };
  return options.length > 1 && h("label", { "data-key": key }, `${label} `, h("select", { change, "aria-label": label }, entries));
}

/** A menu, and below it what `draw` makes of the choice. The menu itself is never redrawn, so it keeps the focus. */
function chooser(label, key, options, draw) {
  const body = h("div");
  const show = () => refill(body, draw(chosen(key, options)));
  show();
  return [h("div.controls", menu(label, key, options, show)), body];
}
