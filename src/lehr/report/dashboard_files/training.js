// The curves of training, for one group of models at a time.

function trainingSection(summary, models, { curves }) {
  if (!curves.length) return null;
  return chooser("Show", "curves", curves, trainingCharts);
}

function trainingCharts([loss, rate, ...validation]) {
  const runs = [["all", null], ...loss.spec.usermeta.runs.map((run) => [run, run])];
  const axes = [["linear", "linear"], ["logarithmic", "log"]];
  const sources = validation.map((each) => [each.spec.usermeta.source, each]);
  const [top, bottom] = [h("div.grid.halves"), h("div")];

  function asChosen(definition) {
    const spec = structuredClone(definition.spec);
    spec.params[0].value = chosen("run", runs);
    if (chosen("tokens", axes) === "log") {
      spec.encoding.x.scale = { type: "log", nice: false };
      delete spec.encoding.y.scale.domainMax; // The first steps are what this axis is for.
    }
    return chart({ ...definition, spec });
  }

  const drawValidation = () => sources.length && refill(bottom, asChosen(chosen("source", sources)));
  function draw() {
    refill(top, [loss, rate].map((each) => card(null, asChosen(each))));
    drawValidation();
  }

  draw();
  return [
    h("div.controls", runs.length > 2 && menu("Single out", "run", runs, draw), menu("Tokens", "tokens", axes, draw)),
    top,
    sources.length > 0 && card(null, h("div.controls", menu("Source", "source", sources, drawValidation)), bottom),
  ];
}
