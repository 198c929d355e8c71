// Tables that sort by any column, and give their numbers to a spreadsheet.

const BYTE_ORDER_MARK = "\ufeff"; // Without it, Excel garbles α and ±.

/**
 * A column has a `label` and a `value(row)`, by which it sorts. It may have `write(value)` or `cell(row)` for what it
 * shows, `left`, and `numbers(row)`, an object of what to copy in place of the value.
 */
const column = (label, value, write) => ({ label, value, write });
const textColumn = (label, value) => ({ label, value, left: true });
/** The columns in which some row has a value. */
const used = (columns, rows) => columns.filter((each) => rows.some((row) => each.value(row) != null));

/** A table. `name` names its file, and its order in the URL. `numbers(row)` gives a whole row to copy. */
function table(name, columns, rows, { count = 12, numbers } = {}) {
  const body = h("tbody");
  const heads = columns.map((each, index) =>
    h(each.left ? "th.left" : "th", { scope: "col" }, each.label && h("button", { click: () => sortBy(index) }, each.label)));
  const order = () => Number(choices.get(`sort-${name}`)); // The column, counted from 1, and negative if descending.
  let shownCount = rows.length <= count * 1.5 ? rows.length : count;

  function sortBy(index) {
    remember(`sort-${name}`, order() === index + 1 ? -(index + 1) : index + 1);
    show();
  }

  function sorted() {
    const by = columns[Math.abs(order()) - 1];
    if (!by) return rows;
    return rows.toSorted((one, other) => {
      const [a, b] = [by.value(one), by.value(other)];
      if (a == null || b == null) return (a == null) - (b == null); // What is missing goes last, both ways.
      return Math.sign(order()) * (isNumber(a) ? a - b : String(a).localeCompare(b, "en", { numeric: true }));
    });
  }

  function line(row) {
    return h("tr", columns.map((each, index) => {
      const content = each.cell ? each.cell(row) : (each.write ?? ((value) => value ?? "–"))(each.value(row));
      return index ? h(each.left ? "td.left" : "td", content) : h(isNumber(each.value(row)) ? "th" : "th.name", { scope: "row" }, content);
    }));
  }

  function show() {
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[Math.abs(order()) - 1]?.setAttribute("aria-sort", order() > 0 ? "ascending" : "descending");
    refill(body, sorted().slice(0, shownCount).map(line));
  }

  function showAll({ target }) {
    shownCount = rows.length;
    show();
    scroller.focus({ preventScroll: true });
    target.remove();
  }

  const numbersOf = numbers ?? ((row) => Object.assign({}, ...columns.map((each) => each.numbers?.(row) ?? { [each.label]: each.value(row) })));
  const text = (separator) => delimited(sorted().map(numbersOf), separator);
  const scroller = h("div.scroll", { tabindex: 0, role: "group", "aria-label": `Table: ${name}` }, h("table", h("thead", h("tr", heads)), body));
  show();
  return h("div.table", { "data-key": `sort-${name}` }, scroller, h("div.tools",
    shownCount < rows.length && h("button.more", { click: showAll }, `Show all ${rows.length}`),
    h("button", { click: ({ target }) => copy(text("\t"), target) }, "Copy"),
    h("button", { click: () => download(`${name}.csv`, new Blob([BYTE_ORDER_MARK, text(",")], { type: "text/csv" })) }, "Save CSV")));
}

/** A table whose text was written with the page, as `Table.for_page` gives it. */
function writtenTable(name, { columns, cells, marks, records, caption }, { linked = true } = {}) {
  function cell(row, place) {
    const [text, { run }] = [cells[row][place], records[row]];
    if (marks[row][place]) return h(marks[row][place] === "best" ? "b" : "u", text);
    return linked && run && columns[place].key === "model" ? link({ section: "lineage", model: run }, text) : text;
  }

  const shownColumns = columns.map(({ heading, key, left }, place) =>
    ({ label: heading, left, value: (row) => records[row][key], cell: (row) => cell(row, place) }));
  return [table(name, shownColumns, [...records.keys()], { numbers: (row) => records[row] }), h("p.small.muted", caption)];
}

/** Records as CSV, or with tabs for the clipboard. Text that a spreadsheet would run as a formula is quoted. */
function delimited(records, separator) {
  const keys = unique(records.flatMap(Object.keys));
  const field = (value) => {
    if (typeof value !== "string") return value ?? "";
    const inert = /^([\t\r]|\s*[=+\-@])/.test(value) ? `'${value}` : value;
    return /["\t\r\n,;]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
  };
  return [keys, ...records.map((record) => keys.map((key) => own(record, key)))].map((row) => `${row.map(field).join(separator)}\n`).join("");
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch { // A page that is served without HTTPS has no clipboard.
    button.textContent = "The browser refuses to copy";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
