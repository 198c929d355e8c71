// The page as a whole.

const { studies: STUDIES, ranking: RANKING } = JSON.parse(document.getElementById("summaries").textContent);
const STUDY_OPTIONS = STUDIES.map((study) => [study.label, study]);
const WINNER = Math.max(0, STUDIES.findIndex((study) => study.label === RANKING?.table?.records[0].experiment));
// What follows the answers. A section that returns nothing is left out.
const DETAILS = [
  ["models", "Models", modelsSection],
  ["scores", "Scores", scoresSection],
  ["training", "Training", trainingSection],
  ["comparisons", "Comparisons", comparisonsSection],
  ["samples", "Samples", samplesSection],
  ["tokenizers", "Tokenizers", tokenizersSection],
  ["data", "Data", dataSection],
  ["exports", "Exports", exportsSection],
  ["lineage", "Lineage", lineageSection],
];

/** A summary that was edited by hand should not take the other sections with it. */
function drawSafely(draw) {
  try {
    return draw();
  } catch (error) {
    return broken(error.message);
  }
}

function render() {
  const study = chosen("experiment", STUDY_OPTIONS, WINNER);
  const models = Object.entries(study.summary.models).map(([name, model]) => ({ ...model, name }));
  const whose = STUDIES.length > 1 && `Experiment: ${study.label}`;
  const details = DETAILS.map(([id, title, draw]) => ({ id, title, heading: title, draw: () => draw(study.summary, models, study) }));
  const sections = [...answerSections(study, models), ...details]
    .map((section) => ({ ...section, whose, content: drawSafely(section.draw) }))
    .filter((section) => section.content);
  if (sections.length) sections[0].content = [seedNote(study), drawSafely(() => alerts(study, models)), sections[0].content];
  if (RANKING) sections.unshift({ id: "experiments", title: "Experiments", heading: RANKING.headline, content: experimentsAnswer(RANKING) });

  const [lead, ...rest] = sections.map(({ id, heading, whose, content }, index) =>
    h("section", { id, tabindex: -1 }, whose && h("p.whose", whose), h(index ? "h2" : "h1", heading), content));
  refill(document.getElementById("main"), h("div", { id: "answer" }, lead ?? alerts(study, [])), rest);
  refill(document.getElementById("nav"), sections.map(({ id, title }) => link({ section: id }, title)));
}

/** Go where the URL points. The charts above that place grow as they are drawn. */
function arrive() {
  const place = Object.fromEntries(choices);
  goTo(place);
  requestAnimationFrame(() => setTimeout(() => drawing.then(() => goTo(place))));
}

/** Follow a link, or the browser's buttons. A choice that the page has made itself is on show already. */
function followUrl() {
  const [before, after] = [choices, readChoices()];
  if (String(before) === String(after)) return;
  const view = (each) => String(new URLSearchParams([...each].filter(([key]) => key !== "section" && key !== "model")));
  choices = after;
  if (view(before) !== view(after)) showAll();
  arrive();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

/** The menu of experiments stands outside of what it redraws, so that it keeps the focus. */
function showAll() {
  refill(document.getElementById("picker"), menu("Experiment", "experiment", STUDY_OPTIONS, render, WINNER));
  render();
}

document.getElementById("theme").addEventListener("click", switchTheme);
addEventListener("hashchange", followUrl);
addEventListener("beforeprint", () => document.querySelectorAll(".table button.more").forEach((button) => button.click()));
showAll();
if (choices.size) arrive();
