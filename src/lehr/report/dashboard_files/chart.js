// Draws the Vega-Lite charts that report/charts.py defines, and lets the pointer and the keys read their points.

// With `ast`, Vega interprets its expressions. The page's content security policy forbids compiling them.
const EMBEDDING = { ast: true, actions: false, tooltip: false, defaultStyle: false, renderer: "svg", mode: "vega-lite" };
const REACH = 40; // Pixels within which the pointer finds a point.
let drawing = Promise.resolve();

/** A chart with its title, its caption and buttons that save it. */
function chart({ name, title, caption, spec }) {
  const canvas = h("div.canvas", { "aria-hidden": "true" });
  const ring = h("div.ring", { hidden: true });
  const tip = h("div.tip", { role: "status" });
  const label = `${title}. Left and right go through the points, and up and down through the series.`;
  const holder = h("div.chart", { tabindex: 0, role: "application", "aria-label": label, "aria-busy": "true", style: `min-height:${spec.height}px` }, canvas, ring, tip);
  const reader = pointReader(holder, ring, tip, spec.usermeta.readout);
  let drawn = null;
  let drawnWidth = 0;

  async function draw() {
    const width = holder.clientWidth;
    if (!width || width === drawnWidth) return;
    drawnWidth = width;
    drawn?.finalize();
    drawn = await vegaEmbed(canvas, fitted(spec, width), EMBEDDING);
    reader.use(drawn.view);
    holder.removeAttribute("aria-busy");
  }

  // One chart at a time, with a pause after each, so that a large study's page answers while it draws.
  const pause = () => new Promise((resolve) => setTimeout(resolve));
  const fail = (error) => holder.replaceWith(broken(error.message));
  new ResizeObserver(() => (drawing = drawing.then(draw).catch(fail).then(pause))).observe(holder);

  return h("figure", { "data-name": name }, h("h3", title), holder, h("figcaption.small.muted", caption),
    h("div.tools", ["svg", "png"].map((type) => h("button", { click: () => saveChart(name, spec, type) }, `Save ${type.toUpperCase()}`))));
}

/** A copy of a chart that fills a width, with as many columns in its legend as fit. */
function fitted(spec, width) {
  const copied = structuredClone(spec);
  copied.config.legend.columns = Math.max(1, Math.floor((width - 60) / spec.usermeta.entry));
  const hasRows = "yOffset" in (spec.encoding ?? {});
  return { ...copied, width, height: hasRows || width < 440 ? spec.height : 300 };
}

/** Save a chart as results/figures/ has it, whatever the page's width and theme. */
async function saveChart(name, spec, type) {
  const { view, finalize } = await vegaEmbed(h("div"), { ...structuredClone(spec), background: "white" }, EMBEDDING);
  if (type === "svg") download(`${name}.svg`, new Blob([await view.toSVG()], { type: "image/svg+xml" }));
  else (await view.toCanvas(3)).toBlob((image) => download(`${name}.png`, image));
  finalize();
}

/** The points of a drawn chart's readable layers, as a list for each series. */
function seriesOf(view) {
  const found = [];
  function visit(mark, left, top) {
    if (mark.marktype === "group") {
      for (const group of mark.items) group.items.forEach((inner) => visit(inner, left + (group.x ?? 0), top + (group.y ?? 0)));
    } else if (mark.name?.startsWith("readable")) {
      const visible = mark.items.filter((item) => (item.opacity ?? 1) > 0.5 && item.y >= 0);
      const points = visible.map((item) => ({ x: left + item.x, y: top + item.y, datum: item.datum, colour: item.fill }));
      found.push(...groupBy(points, (point) => point.colour).values());
    }
  }
  const [left, top] = view.origin();
  visit(view.scenegraph().root, left + view.padding().left, top + view.padding().top);
  return found;
}

/** Shows the figures of the point that is nearest to the pointer, or that the arrow keys have led to. */
function pointReader(holder, ring, tip, readout) {
  let series = [];
  let place = null; // The index of a series, and of a point in it.

  function show(at) {
    place = at;
    ring.hidden = !at;
    if (!at) return refill(tip);
    const { x, y, datum } = series[at[0]][at[1]];
    const write = (value) => (!isNumber(value) ? value : value >= 1e4 ? short(value) : digits(value, 5));
    const lines = Object.entries(readout).filter(([field]) => datum[field] != null).map(([field, label]) => `\n${label}: ${write(datum[field])}`);
    refill(tip, h("b", datum.name), lines);
    Object.assign(ring.style, { left: `${x}px`, top: `${y}px` });
    const above = y - tip.offsetHeight - 12;
    tip.style.left = `${Math.max(0, Math.min(x + 12, holder.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${above < -30 ? y + 14 : above}px`;
  }

  function pointAt(event) {
    const box = holder.getBoundingClientRect();
    let nearest = { distance: REACH, at: null };
    series.forEach((points, index) => points.forEach(({ x, y }, step) => {
      const distance = Math.hypot(box.left + x - event.clientX, box.top + y - event.clientY);
      if (distance < nearest.distance) nearest = { distance, at: [index, step] };
    }));
    show(nearest.at);
  }

  function move(event) {
    if (event.key === "Escape") return show(null);
    const steps = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] }[event.key];
    if (!steps || !series.length) return;
    event.preventDefault();
    if (!place) return show([0, 0]);
    const index = (place[0] + steps[0] + series.length) % series.length;
    // Series may start at different places, so another one is entered at the point nearest above or below.
    const gaps = series[index].map(({ x }) => Math.abs(x - series[place[0]][place[1]].x));
    const step = steps[0] ? gaps.indexOf(Math.min(...gaps)) : place[1] + steps[1];
    show([index, Math.max(0, Math.min(step, series[index].length - 1))]);
  }

  // A finger leaves as soon as it is lifted. Its point stays until the chart loses the focus, as on a tap elsewhere.
  const pointerleave = (event) => event.pointerType !== "touch" && show(null);
  const pointerdown = (event) => {
    holder.focus({ preventScroll: true });
    pointAt(event);
  };
  fill(holder, { pointermove: pointAt, pointerdown, pointerleave, keydown: move, blur: () => show(null) }, []);
  return {
    use(view) {
      series = seriesOf(view);
      show(null);
    },
  };
}
