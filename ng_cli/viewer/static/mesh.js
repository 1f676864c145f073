// The live mesh: who refers to whom, and where calls wait.
import { colour, plot } from "./charts.js";
import { $, SERIES, duration, fill, get, h, meter, number, percent, poll, set, swatch, table, themes } from "./dom.js";

const KINDS = { responses_api_models: "model", resources_servers: "resources", responses_api_agents: "agent", trainer_server: "trainer" };
const WIDTH = 270, HEIGHT = 118, ACROSS = 110, DOWN = 16, HISTORY_SECONDS = 120;
let history = [];

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const rate = ({ routes }) => (routes[0]?.rate === null ? null : sum(routes, (route) => route.rate));
const latency = (server) => (rate(server) ? sum(server.routes, (route) => route.rate * route.seconds) / rate(server) : null);
const restarts = (server) => sum(server.replicas, (replica) => replica.restarts);
const cpu = (server) => (server.replicas.some((one) => one.cpu !== null) ? Math.max(...server.replicas.map((one) => one.cpu)) : null);

function health({ replicas }) {
  const down = replicas.filter((replica) => replica.status !== "ready"), status = down[0]?.status ?? "ready";
  const kind = status === "ready" ? "good" : status.endsWith("starting") ? "fair" : "bad";
  return h(`span.pill.${kind}`, replicas.length > 1 && `${down.length || replicas.length}/${replicas.length} `, status);
}

function verdict({ bottleneck, servers }) {
  if (!bottleneck) return ["No call is in flight. ", h("span.faint", "Start a collection or a training run to see where its calls wait.")];
  const server = servers.find(({ name }) => name === bottleneck.name), name = h("b", server.name);
  const holds = ` is the bottleneck: it holds ${percent(server.share)} of the calls in flight`;
  return [name, {
    down: ` is ${bottleneck.status}.`,
    cpu: ` is the bottleneck: it uses ${percent(cpu(server))} of a core. More replicas help if the machine has cores to spare.`,
    queue: `${holds}, and ${number(server.queued)} are queued behind its max_concurrent.`,
    holds: `${holds}${latency(server) ? `, for ${duration(latency(server))} each` : ""}.`,
  }[bottleneck.why], bottleneck.unseen?.length > 0 && ` That includes calls to ${bottleneck.unseen.join(" and ")}, whose load can't be read.`];
}

/** Each server stands one column to the right of its furthest caller. */
function places(servers) {
  const depth = new Map(servers.map(({ name }) => [name, 0]));
  for (const _ of servers) {
    for (const { name, references } of servers) {
      for (const target of references) depth.set(target, Math.min(servers.length, Math.max(depth.get(target), depth.get(name) + 1)));
    }
  }
  const levels = [...new Set(servers.map(({ name }) => depth.get(name)))].sort((a, b) => a - b);
  const columns = levels.map((level) => servers.filter(({ name }) => depth.get(name) === level));
  const tallest = Math.max(...columns.map((column) => column.length));
  return new Map(columns.flatMap((column, x) =>
    column.map(({ name }, y) => [name, [x * (WIDTH + ACROSS), (y + (tallest - column.length) / 2) * (HEIGHT + DOWN)]])));
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function graph({ servers, bottleneck }) {
  const at = places(servers), extent = (axis) => Math.max(0, ...[...at.values()].map((place) => place[axis]));
  const arrows = servers.flatMap((server) => server.references.filter((target) => at.has(target)).map((target) => {
    const [x0, y0, x1, y1] = [at.get(server.name)[0] + WIDTH, at.get(server.name)[1] + HEIGHT / 2, at.get(target)[0], at.get(target)[1] + HEIGHT / 2];
    const d = `M${x0} ${y0}C${x0 + ACROSS / 2} ${y0} ${x1 - ACROSS / 2} ${y1} ${x1 - 8} ${y1}h7m-6 -5l6 5l-6 5`;
    return svg("path", { d, class: target === bottleneck?.name && server.load ? "hot" : "" });
  }));
  const figure = (value, unit) => h("span", h("b", value), h("small", unit));
  const nodes = servers.map((server, n) => set(
    h(server.name === bottleneck?.name ? "div.node.hot" : "div.node",
      h("div.top", swatch(n), set(h("b", server.name), { title: server.name }), health(server)),
      h("small", `${KINDS[server.kind]} · ${server.implementation}`, restarts(server) > 0 && h("span.bad", ` · ${restarts(server)}× restarted`)),
      server.measured ? [h("div.figures", figure(number(server.in_flight + server.queued), "in flight"), figure(number(rate(server), 2), "calls/s"),
        figure(duration(latency(server)), "latency"), figure(percent(cpu(server)), "CPU")), meter(server.share)] : h("div.figures.faint", "no metrics")),
    { "--x": at.get(server.name)[0], "--y": at.get(server.name)[1], "--width": WIDTH, "--height": HEIGHT }));
  set(fill($("graph"), fill(svg("svg", {}), arrows), nodes), { "--width": extent(0) + WIDTH, "--height": extent(1) + HEIGHT });
}

function routes({ servers }) {
  const rows = servers.flatMap((server) => (server.routes.length ? server.routes : [{}]).map((route, n) => ({ ...route, server: n ? null : server })));
  const own = (title, of, kind = "number") => [title, ({ server }) => server && of(server), kind];
  fill($("content"), table([
    own("Server", (server) => h("b", server.name), ""), own("Health", health, ""), own("Restarts", restarts),
    own("Running", (server) => number(server.in_flight)), own("Queued", (server) => number(server.queued)), own("Holds", (server) => percent(server.share)),
    ["Route", (row) => h("span.code", row.route), "wide"], ["Calls/s", (row) => number(row.rate, 2), "number"],
    ["Mean latency", (row) => duration(row.seconds), "number"], ["Calls", (row) => number(row.calls), "number"],
    ["Errors", (row) => h(row.errors ? "span.bad" : "span.faint", number(row.errors)), "number"],
  ], rows, "No server has reported yet."));
}

function chart() {
  const { servers, when: now } = history.at(-1) ?? { servers: [] };
  fill($("legend"), servers.map(({ name }, n) => h("span", swatch(n), name)));
  plot($("history"), servers.map(({ name }, n) => ({
    x: history.map(({ when }) => when - now), y: history.map((then) => then.servers.find((server) => server.name === name)?.held ?? 0),
    stackgroup: "all", mode: "lines", line: { width: 0 }, fillcolor: colour(`series-${n % SERIES}`), hoverinfo: "skip",
  })), { xaxis: { range: [Math.min(-20, history[0]?.when - now), 0], ticksuffix: " s", fixedrange: true }, yaxis: { rangemode: "nonnegative" }, height: $("history").clientHeight });
}

addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "d" && !ctrlKey && !metaKey && $("theme").click());
themes(chart);
poll(async () => {
  const mesh = await get("mesh_state"), when = Date.now() / 1000;
  history = [...history.filter((then) => when - then.when < HISTORY_SECONDS), { ...mesh, when }];
  fill($("problems"));
  set(fill($("status"), "live"), { className: "live" });
  fill($("verdict"), verdict(mesh)).classList.toggle("hot", !!mesh.bottleneck);
  graph(mesh), routes(mesh), chart();
}, (error) => {
  set(fill($("status")), { className: "" });
  fill($("problems"), h("p", `The head server does not answer (${error.message}). This is the last that it said.`));
});
