// A scaling law: its prediction beside the real scores, what to train next, and then the law itself.

function scalingAnswer({ summary, laws }) {
  const label = (law, index) => [`Law ${index + 1}`, ...Object.entries(law.differs).map((each) => each.join(" "))].join(" · ");
  return chooser("Recipe", "law", summary.laws.map((law, index) => [label(law, index), index]), (index) => {
    const [law, shownLaw] = [summary.laws[index], laws[index]];
    const { fit } = law;
    if (fit.verdict === "undetermined") return card(index > 0 && shownLaw.headline, sentences(shownLaw.lines));
    const [first, second] = shownLaw.charts.map((each) => card(null, chart(each)));
    const check = shownLaw.table && [h("h3", "Predicted and measured"), writtenTable("prediction", shownLaw.table)];
    return [
      index > 0 && h("p.medium", shownLaw.headline),
      shownLaw.budgets && shownLaw.predicted.length > 0 && card("Runs that the law advised", sentences(shownLaw.predicted)),
      h("div.grid.halves", first, card(null, check, shownLaw.budgets ? nextRun(law, shownLaw) : sentences(shownLaw.lines))),
      second && h("div.grid.halves", second, lawCard(law, shownLaw)),
    ];
  });
}

/** The advice for a budget that the reader slides to. */
function nextRun({ fit, notes, frontier }, { budgets, command: addCommand }) {
  const body = h("div", { "aria-live": "polite" });
  const indexOf = (times) => budgets.findIndex((budget) => budget.times > 0.99 * times);
  const start = Math.max(0, indexOf(Number(choices.get("compute")) || 10));
  const canBeAdded = frontier.some((optimum) => optimum.run);

  const readout = h("b");
  const slider = h("input", { type: "range", min: 0, max: budgets.length - 1, value: start, input });

  function show(index) {
    const { times, lines: [advice, ...rest] } = budgets[index];
    const command = `${addCommand}${index === indexOf(10) ? "" : ` --compute ${digits(times)}x`}`;
    const amount = `${digits(times)} × the largest run's`;
    refill(readout, amount);
    slider.setAttribute("aria-valuetext", amount);
    refill(body, h("p", h("b", advice)), sentences(rest), canBeAdded && h("p.small.muted", h("code", command), " adds that run to params.yaml."));
  }

  function input({ target }) {
    remember("compute", digits(budgets[target.value].times));
    show(Number(target.value));
  }

  show(start);
  return [
    h("h3.more", "What to train next"),
    h("label.small", { "data-key": "compute" }, "Compute budget: ", readout, slider),
    body,
    [...fit.cautions, ...notes].map((caution) => h("p.small.caution", caution)),
  ];
}

function term(text) {
  const [base, exponent] = text.split("^");
  return [h("span", base, exponent && h("sup", exponent)), " "];
}

function lawCard({ fit, parameters }, { formula, checks }) {
  const letters = { alpha: "α, exponent of size", beta: "β, exponent of tokens", E: "E, floor", A: "A", B: "B" };
  const number = (value) => (value >= 1e5 || value < 1e-3 ? power(value) : digits(value));
  const interval = {
    label: "95% interval", value: (key) => fit.interval[key][0], cell: (key) => fit.interval[key].map(number).join(" to "),
    numbers: (key) => ({ low: fit.interval[key][0], high: fit.interval[key][1] }),
  };
  const columns = [column("number", (key) => letters[key]), formula && column("fit", (key) => fit[key], number), interval];
  return card("The law",
    h("p.formula", (formula ?? "L = E + A / N^α + B / D^β").split(/ (?=\+)/).map(term)),
    h("p.small.muted", `L is bits per byte, N ${parameters === "all" ? "" : "non-embedding "}parameters and D tokens. `,
      `It misses its own ${fit.points} runs by ${percent(fit.error, 2)} on average. Intervals assume that its form holds beyond them.`),
    list(checks),
    table("law", columns.filter(Boolean), Object.keys(letters)));
}
