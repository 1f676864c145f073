// Plotly reads labels as markup, so it is given numbers only. Titles and legends are elements of the page.
import { fill, h } from "./dom.js";

let loading;

/** It takes a second to parse, so it loads after the page has been painted. */
const plotly = () =>
  (loading ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "static/plotly.min.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = reject;
    requestAnimationFrame(() => setTimeout(() => document.head.append(script)));
  }));

/** Plotly does not understand CSS variables. */
export function colour(name) {
  const probe = document.body.appendChild(h("i"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export async function plot(element, traces, { xaxis, yaxis, ...more } = {}) {
  const Plotly = await plotly().catch(() => void fill(element, h("p.empty", "Charts need the plotly package.")));
  if (!Plotly || !element.isConnected) return;
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 36, r: 8, t: 6, b: 24 },
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: colour("faint") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    uirevision: 1,
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("text") } },
    xaxis: { ...axis, showgrid: false, ...xaxis },
    yaxis: { ...axis, nticks: 5, fixedrange: true, ...yaxis },
    ...more,
  };
  await Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
  return element;
}

export function forget(parent) {
  for (const element of parent.querySelectorAll(".js-plotly-plot")) window.Plotly.purge(element);
}

export async function histogram(element, bars, toneOf, choose) {
  const x = bars.map((bar) => bar.x), span = x.at(-1) - x[0] || 1;
  const gap = Math.min(span / 9, ...x.slice(1).map((value, n) => value - x[n]));
  const width = bars[0]?.width || Math.max(gap, span / 80);
  const trace = {
    type: "bar", x, y: bars.map((bar) => bar.count), width: width * 0.88,
    marker: { color: bars.map((bar) => colour(toneOf(bar))), cornerradius: 2 },
    hovertemplate: "%{y:,} at %{x:.3~g}<extra></extra>",
  };
  const range = [x[0] - Math.max(width, x.length > 1 ? 0 : 1), x.at(-1) + Math.max(width, x.length > 1 ? 0 : 1)];
  const layout = { xaxis: { fixedrange: true, range, visible: x.length > 0 }, yaxis: { nticks: 4, visible: x.length > 0 }, hovermode: "x" };
  if (!(await plot(element, [trace], layout))) return;
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", ({ points }) => choose?.(bars[points[0].pointIndex]));
}
