// What the reader has chosen. It lives in the URL's fragment, so that a link or a reload shows the same view.

const readChoices = () => new URLSearchParams(location.hash.slice(1).replace(/^(\w+)$/, "section=$1"));
let choices = readChoices();

/** The URL of the present view, with some choices changed. */
function urlWith(changes) {
  const changed = new URLSearchParams(choices);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) changed.delete(key);
    else changed.set(key, value);
  }
  return `#${changed}`;
}

/** Keep a choice. Null stands for the default. */
function remember(key, value) {
  location.replace(urlWith({ [key]: value }));
  choices = readChoices();
  for (const link of document.querySelectorAll("nav a")) link.href = urlWith({ section: link.dataset.section });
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
  return options.length > 1 && h("label", `${label} `, h("select", { change, "aria-label": label }, entries));
}

/** A menu, and below it what `draw` makes of the choice. The menu itself is never redrawn, so it keeps the focus. */
function chooser(label, key, options, draw) {
  const body = h("div");
  const show = () => refill(body, draw(chosen(key, options)));
  show();
  return [h("div.controls", menu(label, key, options, show)), body];
}
