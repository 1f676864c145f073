// Cards with lines over training steps.
import { colour, plot } from "./charts.js";
import { SERIES, h, number, set, swatch } from "./dom.js";

// A run has many metrics, so each is drawn when it comes into sight.
const sight = new IntersectionObserver((changes) => changes.forEach(({ target, isIntersecting }) => isIntersecting && target.draw()));
// By id. A live run's chart keeps its element, and so its zoom.
const charts = new Map();
const colourOf = (line) => colour(`series-${line.series % SERIES}`);

function trace(line) {
  const color = colourOf(line);
  const starred = line.x.map((step) => step === line.best);
  const size = line.held ? 7 : line.x.length < 40 ? 4 : 0;
  return {
    x: line.x, y: line.y, mode: size || starred.includes(true) ? "lines+markers" : "lines",
    marker: { size: starred.map((is) => (is ? 15 : size)), symbol: starred.map((is) => (is ? "star" : "circle")), opacity: 1, line: { width: 0 } },
    line: { color, width: 2, dash: line.held ? "dot" : "solid" },
    error_y: line.errors && { array: line.errors, color, thickness: 1, width: 2 },
    hovertemplate: "step %{x}: %{y:.4~g}<extra></extra>",
  };
}

const branchLine = (line) => ({
  type: "line", x0: line.branch, x1: line.branch, yref: "paper", y0: 0, y1: 1, line: { color: colourOf(line), width: 1, dash: "dash" },
});

async function draw(chart, lines, yaxis) {
  sight.unobserve(chart);
  const steps = new Set(lines.flatMap((line) => line.x));
  const span = [...steps].reduce((most, step) => Math.max(most, Math.abs(step - lines[0].x[0])), 0);
  const shapes = lines.filter((line) => line.branch !== undefined).map(branchLine);
  if (!(await plot(chart, lines.map(trace), { xaxis: span < 8 ? { dtick: 1 } : {}, yaxis, shapes }))) return;
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ x, curveNumber }] }) => lines[curveNumber].open(x));
}

/**
 * Each line has `x`, `y`, its colour's `series`, a `label`, and `open(step)` for a click on a point.
 * It may be `held` out, and have `errors`, its `best` step, and the step of its `branch`.
 */
export function curveCard(selector, id, title, lines, yaxis) {
  if (!charts.get(id)?.isConnected) charts.set(id, h("div.chart"));
  const chart = charts.get(id);
  sight.unobserve(chart);
  sight.observe(set(chart, { draw: () => draw(chart, lines, yaxis) }));
  const key = (line) => h(line.held ? "span.held" : "span", swatch(line.series), line.label, h("b", number(line.y.at(-1))));
  return h(selector, h("h2", title, h("span.legend", lines.map(key))), chart);
}

/** The standard errors of a metric at its own steps. A curve is [steps, values]. */
export function errorsAt(steps, curve) {
  if (!curve) return undefined;
  const byStep = new Map(curve[0].map((step, n) => [step, curve[1][n]]));
  return steps.map((step) => byStep.get(step) ?? null);
}
