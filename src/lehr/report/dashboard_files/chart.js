// Line and point charts, drawn as SVG at the width that they are given.

const MARKS = [
  "M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0", "M-3.6,-3.6h7.2v7.2h-7.2z", "M0,-5L4.8,3.6h-9.6z", "M0,-5.2L5.2,0L0,5.2L-5.2,0z",
  "M0,5L4.8,-3.6h-9.6z", "M-1.6,-5h3.2v3.4h3.4v3.2h-3.4v3.4h-3.2v-3.4h-3.4v-3.2h3.4z",
];
/** Seven colours and six marks, so that 42 series in a row differ in one or the other. */
const look = (index) => ({ colour: `var(--c${index % 7})`, mark: MARKS[index % MARKS.length] });
const FAILED = { colour: "var(--bad)", mark: "M-5,-3l2,-2l3,3l3,-3l2,2l-3,3l3,3l-2,2l-3,-3l-3,3l-2,-2l3,-3z" };
let chartCount = 0;

function ticks(low, high, log, room) {
  if (log && high / low > 8) {
    const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
    const within = (steps, every) => Array.from({ length: last - first + 1 }, (_, index) => first + index)
      .filter((exponent) => exponent % every === 0)
      .flatMap((exponent) => steps.map((step) => step * 10 ** exponent))
      .filter((value) => value >= low && value <= high);
    const choices = [within([1, 2, 5], 1), within([1, 3], 1), within([1], 1), within([1], 2), within([1], 4)];
    return choices.find((choice) => choice.length <= room) ?? choices.at(-1);
  }
  const unit = 10 ** Math.floor(Math.log10((high - low) / room));
  const step = unit * [1, 2, 5, 10].find((each) => (high - low) / (unit * each) <= room);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function scale(axis, values, from, to) {
  const [into, back] = axis.log ? [Math.log, Math.exp] : [(v) => v, (v) => v];
  const [low, high] = [into(axis.min ?? least(values)), into(axis.max ?? most(values))];
  const pad = (high - low) * 0.04 || Math.abs(high) * 0.05 || 1;
  const [start, end] = [axis.min === 0 ? 0 : low - pad, high + pad];
  const place = (value) => Math.max(-1e4, Math.min(1e4, from + ((into(value) - start) / (end - start)) * (to - from)));
  return Object.assign(place, { low: back(start), high: back(end) });
}

/**
 * A series has `points` of [x, y, perhaps a name], a `colour`, and any of `name`, `line`, `dash`, `mark`, `marks`
 * ("all" or "last") and `faint`. `band` is rows of [x, low, high]. A series marked `extra` does not widen the axes.
 */
function chart({ x, y, series, band = [], height = 340, title }) {
  const drawable = ([px, py]) => isNumber(px) && isNumber(py) && (!x.log || px > 0);
  series = series.map((each) => ({ ...each, points: each.points.filter(drawable) })).filter((each) => each.points.length);
  const all = series.filter((each) => !each.extra).flatMap((each) => each.points);
  if (!all.length) return h("p.muted", "There is nothing to draw.");
  const holder = h("div.chart", { style: `height:${height}px` });
  let drawnAt = 0;

  function draw(width) {
    const [left, right, top, bottom] = [46, width - 8, 22, height - 40];
    const across = scale(x, all.map((point) => point[0]), left, right);
    const up = scale(y, all.map((point) => point[1]), bottom, top);
    const at = (px, py) => `${across(px).toFixed(1)},${up(py).toFixed(1)}`;
    const inside = ([px, py]) => across(px) >= left && across(px) <= right && up(py) >= top && up(py) <= bottom;
    const clip = `clip${chartCount++}`;
    const outline = [...band.map((row) => at(row[0], row[1])), ...band.map((row) => at(row[0], row[2])).reverse()];
    const shapes = series.map((each) => svg("g", { opacity: each.faint ? 0.12 : null },
      each.line && svg("path", {
        d: `M${each.points.map((point) => at(...point)).join("L")}`, fill: "none", "stroke-linejoin": "round",
        style: `stroke:${each.colour}`, "stroke-width": each.line, "stroke-dasharray": each.dash,
      }),
      (each.marks === "all" ? each.points : each.marks === "last" ? each.points.slice(-1) : []).map((point) => svg("path", {
        d: each.mark, transform: `translate(${across(point[0])},${Math.max(top + 5, up(point[1]))})`,
        style: `fill:${each.colour};stroke:var(--card)`,
      }))));
    const ring = svg("circle", { r: 7, fill: "none", "stroke-width": 1.5, style: "stroke:var(--text)", visibility: "hidden" });
    const tip = document.getElementById("tip");
    const hide = () => (ring.setAttribute("visibility", "hidden"), (tip.hidden = true));

    function point(event) {
      const box = holder.getBoundingClientRect();
      let near = { distance: 40 };
      for (const each of series.filter((one) => one.name && !one.faint)) {
        for (const spot of each.points) {
          const distance = Math.hypot(box.left + across(spot[0]) - event.clientX, box.top + up(spot[1]) - event.clientY);
          if (distance < near.distance && inside(spot)) near = { distance, each, spot };
        }
      }
      if (!near.spot) return hide();
      const [px, py, name] = near.spot;
      fill(ring, { cx: across(px), cy: up(py), visibility: "visible" }, []);
      refill(tip, h("b", name ?? near.each.name), `\n${y.label}: ${digits(py, 5)}\n${x.label}: ${x.write(px)}`).hidden = false;
      tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
      tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 12)}px`;
    }

    const events = { pointermove: point, pointerdown: point, pointerleave: (event) => event.pointerType !== "touch" && hide() };
    refill(holder, svg("svg", { width, height, role: "img", "aria-label": title, ...events },
      svg("clipPath", { id: clip }, svg("rect", { x: left, y: top, width: right - left, height: bottom - top })),
      ticks(up.low, up.high, y.log, 7).map((value) => [
        svg("line", { class: "rule", x1: left, x2: right, y1: up(value), y2: up(value) }),
        svg("text", { x: left - 7, y: up(value) + 4, "text-anchor": "end" }, (y.write ?? digits)(value, 4)),
      ]),
      ticks(across.low, across.high, x.log, Math.max(3, Math.floor(width / 75))).map((value) => [
        svg("line", { class: "rule", x1: across(value), x2: across(value), y1: bottom, y2: bottom + 5 }),
        svg("text", { x: Math.min(across(value), width - 16), y: bottom + 18, "text-anchor": "middle" }, x.write(value)),
      ]),
      svg("line", { class: "rule", x1: left, x2: right, y1: bottom, y2: bottom }),
      svg("text", { x: 0, y: 11 }, y.label),
      svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, x.label),
      svg("g", { "clip-path": `url(#${clip})` },
        band.length > 0 && svg("path", { class: "band", d: `M${outline.join("L")}z`, style: "fill:var(--muted)", opacity: 0.18 }),
        shapes),
      ring));
  }

  const redraw = () => holder.clientWidth && holder.clientWidth !== drawnAt && draw((drawnAt = holder.clientWidth));
  new ResizeObserver(redraw).observe(holder);
  queueMicrotask(redraw);
  return holder;
}

const swatch = ({ colour, mark, dash }) => svg("svg", { width: 22, height: 12, viewBox: "-11 -6 22 12", "aria-hidden": true },
  svg("path", { d: "M-11,0H11", "stroke-width": 2, "stroke-dasharray": dash, style: `stroke:${colour}` }),
  mark && svg("path", { d: mark, style: `fill:${colour}` }));

/** A legend. With `pick`, pressing an entry singles it out, and pressing it again brings the others back. */
function legend(entries, pick) {
  const nodes = entries.map((entry) => {
    if (!pick) return h("span", swatch(entry), entry.name);
    const click = (event) => {
      const pressed = event.currentTarget.getAttribute("aria-pressed") !== "true";
      nodes.forEach((node) => node.setAttribute("aria-pressed", String(pressed && node === event.currentTarget)));
      pick(pressed ? entry.key : null);
    };
    return h("button", { click, "aria-pressed": "false" }, swatch(entry), entry.name);
  });
  return h("div.legend", nodes);
}
