// Each view asks for its data, and returns a function that draws it, so that a late answer can be dropped.
import { colour, forget, histogram, plot } from "./charts.js";
import { fields, score, text } from "./conversation.js";
import { $, duration, fill, get, h, isObject, list, meter, number, percent, set, swatch, table, tone } from "./dom.js";
import { partName } from "./panel.js";
import { CLOSED, FACETS, FILTERS, current, go, link, pick, state } from "./state.js";

export const QUERY = [...FILTERS, "run", "sort", "page"];
// One element for all histograms, so that a live run's does not flicker.
const bars = h("div.chart");

const tile = (title, value, note) => h("div.card.tile", h("h2", title), h("b", value), h("small", note));
const chartCard = (title) => h("div.card.histogram", h("h2", title), bars);
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const strip = ({ rewards }) => h("span.strip", rewards.map((reward) => set(h(`i.${tone(reward)}`), { title: String(reward ?? "no score"), "--reward": reward })));
const taskLabel = (row) => [!!row.part && h("span.faint", partName(row.part), " · "), row.task];

function sortable(title, name) {
  const { sort } = state(), next = sort === name ? `-${name}` : sort === `-${name}` ? null : name;
  return link("a", { sort: next, page: null }, title, sort === name ? " ↑" : sort === `-${name}` && " ↓");
}

function facet(name, title, counts) {
  const chosen = state()[name], most = Math.max(...counts.map(([, count]) => count));
  const option = ([value, count]) => current(set(
    link("a", { [name]: value === chosen ? null : value, page: null }, h("span", name === "part" ? partName(value) : value), h("small", number(count))),
    { "--share": count / most, title: value }), value === chosen);
  return counts.length > 0 && h("section", h("h2", title), set(h("div.options", counts.map(option)), { id: `facet-${name}` }));
}

function bounds() {
  const input = (name) => set(h("input"), {
    type: "number", step: "any", placeholder: name, ariaLabel: `${name} reward`, id: name, value: state()[name] ?? "",
    onchange: ({ target }) => go({ [name]: target.value, page: null }),
  });
  return h("section", h("h2", "Reward"), h("div.bounds", input("min"), input("max")));
}

function rows(data, columns, opens, noun) {
  const [[title, first, kind], ...others] = columns.filter(Boolean);
  const opener = [title, (row) => link("a.opens", { ...CLOSED, ...opens(row) }, first(row)), kind];
  fill($("content"), table([opener, ...others], data.rows, `No ${noun} to show.`));
  const turn = (page, label, sign) => set(page >= 1 && page <= data.pages ? link(`a.button.${label}`, { page }, sign) : h("span.button", sign), { ariaLabel: `${label} page` });
  const range = data.pages > 1 && `${number(data.start + 1)}–${number(data.start + data.rows.length)} of `;
  fill($("pager"), h("span.faint", range, `${number(data.total)} ${noun}`), data.pages > 1 && [turn(data.page - 1, "previous", "‹"), turn(data.page + 1, "next", "›")]);
}

async function rollouts(signal, runs, run) {
  const data = await get("api/rollouts", pick(QUERY), signal);
  // What the collector has worked out holds only for the whole file.
  const whole = !Object.keys(pick(FILTERS)).length && run.metrics.scored === data.scored, saved = whole ? run.metrics : {};
  const spread = typeof saved.mean_reward_stderr === "number" && `± ${number(saved.mean_reward_stderr, 2)}`;
  const range = data.mean_reward_range && `${data.mean_reward_range.map((bound) => number(bound)).join(" to ")} with the failed`;
  const passes = Object.entries(isObject(saved.pass_at_k) ? saved.pass_at_k : {}), has = (name) => data.rows.some((row) => row[name]);
  return () => {
    fill($("summary"),
      tile("Mean reward", number(data.mean_reward, Math.abs(data.mean_reward) < 10 ? 3 : 4), [spread, range].filter(Boolean).join(", ")),
      passes.length > 1 && tile(`pass@${passes.at(-1)[0]}`, percent(passes.at(-1)[1]), `pass@1 ${percent(passes[0][1])}`),
      tile("Scored", number(data.scored), [h(data.failed ? "span.bad" : "span", `${number(data.failed)} failed`), run.metrics.missing > 0 && `, ${number(run.metrics.missing)} to go`]),
      data.mean_tokens !== null && tile("Mean tokens", number(data.mean_tokens), "sampled"),
      data.median_seconds !== null && tile("Median time", duration(data.median_seconds)),
      chartCard("Rewards"));
    const { min = -Infinity, max = Infinity } = state();
    histogram(bars, data.histogram, (bar) => (bar.max >= min && bar.min <= max ? "accent" : "line"), (bar) => go({ min: bar.min, max: bar.max, page: null }));
    fill($("facets"), bounds(), Object.entries(FACETS).map(([name, title]) => facet(name, title, data.facets[name])));
    rows(data, [
      [sortable("Task", "task"), (row) => [taskLabel(row), row.sample !== null && h("span.faint", ` #${row.sample}`)]],
      [sortable("Reward", "reward"), score],
      has("prompt") && ["Prompt", (row) => row.prompt, "wide"],
      // A reply is cut at its start, because the answer is at its end.
      ["Reply", (row) => set(h(row.failure ? "bdi.bad" : "bdi.faint", row.reply), { dir: "ltr" }), "wide.tail"],
      data.facets.agent.length > 1 && [sortable("Agent", "agent"), (row) => row.agent],
      [sortable("Ended", "termination"), (row) => h(row.termination === "completed" ? "span.faint" : "span", row.failure || row.termination)],
      has("calls") && [sortable("Calls", "calls"), (row) => row.calls, "number"],
      has("tokens") && [sortable("Tokens", "tokens"), (row) => number(row.tokens), "number"],
      has("seconds") && [sortable("Time", "seconds"), (row) => duration(row.seconds), "number"],
    ], (row) => ({ rollout: row.id }), "rollouts");
  };
}

const kinds = (data, notes) => Object.entries(notes).map(([kind, note]) => current(
  link("a.card.tile", { kind: state().kind === kind ? null : kind, page: null }, h("h2", kind), h("b", number(data.kinds[kind] ?? 0)), h("small", note)),
  state().kind === kind));

async function tasks(signal) {
  const data = await get("api/tasks", pick(QUERY), signal);
  return () => {
    fill($("summary"), kinds(data, {
      mixed: "rewards differ, so there is an advantage", "all pass": "the same reward, 1 or more", "none pass": "the same reward, below 1", "no score": "no sample was scored",
    }));
    rows(data, [
      [sortable("Task", "task"), taskLabel], [sortable("Mean", "mean"), (row) => score({ reward: row.mean })],
      ["Samples", strip], ["Prompt", (row) => row.prompt, "wide"],
    ], (row) => ({ task: row.group }), "tasks");
  };
}

async function compare(signal) {
  const data = await get("api/compare", pick(["q", "kind", "sort", "page"]), signal), [a, b, change] = data.means;
  const notes = [
    data.by_prompt && "The runs number their tasks differently, so tasks are paired by their prompts.",
    data.differing > 0 && `${number(data.differing)} of the pairs have different prompts. They are paired by their place in the dataset.`,
    data.unpaired.some(Boolean) && `Left out for lack of a scored partner: ${number(data.unpaired[0])} of A's tasks and ${number(data.unpaired[1])} of B's.`,
  ].filter(Boolean);
  return () => {
    fill($("summary"),
      tile("B − A", [signed(change), data.stderr !== null && h("small", ` ± ${number(data.stderr, 2)}`)], `from ${number(a)} to ${number(b)}`),
      kinds(data, { better: "tasks, in B", worse: "tasks, in B", same: "tasks" }), chartCard("Change by task"), notes.length > 0 && h("p.note", notes.join(" ")));
    histogram(bars, data.histogram, (bar) => (bar.min > 0 ? "good" : bar.max < 0 ? "bad" : "faint"));
    const side = (name) => [sortable(name.toUpperCase(), name), (row) => [h("span.mean", number(row[name].mean)), strip(row[name])]];
    const difference = ({ change }) => h(`span.pill.${change > 0 ? "good" : change < 0 ? "bad" : "failed"}`, signed(change || 0));
    rows(data, [
      [sortable("Task", "task"), (row) => taskLabel(row.a)], [sortable("Change", "change"), difference],
      side("a"), side("b"), ["Prompt", (row) => row.a.prompt, "wide"],
    ], (row) => ({ task: row.a.group, versus: row.b.group }), "tasks");
  };
}

const FIRST = ["reward_mean", "entropy", "loss", "grad_norm", "kl", "logprob_abs_diff", "sampled_tokens_mean", "step_seconds"];
let charts = new Map();
// A run has many metrics, so each is drawn when it comes into sight.
const sight = new IntersectionObserver((changes) => changes.forEach(({ target, isIntersecting }) => isIntersecting && target.draw()));

async function training(signal, runs) {
  const curves = await get("api/curves", {}, signal), { q = "", run = "a" } = state();
  // A held-out metric shares a chart with its training counterpart.
  const base = (name) => name.replace(/(^|\/)val_(?!seconds)/, "$1");
  const lines = curves.flatMap((own, side) => Object.entries(own).map(([name, [x, y]]) => ({ side, name: base(name), held: name !== base(name), x, y })));
  const values = (name) => JSON.stringify(lines.filter((line) => line.name === name).map((line) => line.y));
  const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length + name.includes("/"));
  // With one source, its metrics repeat the totals.
  const repeats = (name) => name.includes("/") && values(name) === values(name.split("/").at(-1));
  const names = [...new Set(lines.map((line) => line.name))].filter((name) => (q ? name.includes(q) : !repeats(name))).sort((x, y) => rank(x) - rank(y));
  const series = ({ side, held }) => side * 2 + held;

  async function draw(chart, own) {
    const traces = own.map((line) => ({
      x: line.x, y: line.y, mode: line.held || line.x.length < 40 ? "lines+markers" : "lines", marker: { size: line.held ? 7 : 4 },
      line: { color: colour(`series-${series(line)}`), width: 2, dash: line.held ? "dot" : "solid" }, hovertemplate: "step %{x}: %{y:.4~g}<extra></extra>",
    }));
    sight.unobserve(chart);
    if (!(await plot(chart, traces))) return;
    chart.removeAllListeners("plotly_click");
    chart.on("plotly_click", ({ points: [{ x, curveNumber }] }) => {
      const { held, side } = own[curveNumber];
      go({ view: "rollouts", q: null, run: side ? "b" : null, part: `${held ? "validation" : "step"}_${x}` });
    });
  }

  return () => {
    const own = curves[run === "b" ? 1 : 0] ?? {}, held = own.val_reward_mean, last = (name) => own[name]?.[1].at(-1);
    const sum = (name) => own[name]?.[1].reduce((total, value) => total + value, 0);
    fill($("summary"),
      tile("Steps", number(own.step_seconds?.[0].at(-1) ?? 0), `in ${duration(sum("step_seconds") ?? 0)}`),
      tile("Reward", number(last("reward_mean")), `from ${number(own.reward_mean?.[1][0])}`),
      held && tile("Held out", number(held[1].at(-1)), `from ${number(held[1][0])}`),
      tile("Rollouts", number(sum("scored")), `${number(sum("failed") ?? 0)} failed`),
      own.sample_seconds && tile("Time spent sampling", percent(sum("sample_seconds") / sum("step_seconds")), meter(sum("sample_seconds") / sum("step_seconds"))));
    const kept = charts;
    charts = new Map(names.map((name) => [name, (kept.get(name)?.isConnected && kept.get(name)) || h("div.chart")]));
    const cards = [...charts].map(([name, chart]) => {
      const own = lines.filter((line) => line.name === name).sort((x, y) => series(x) - series(y));
      const key = (line) => h("span", swatch(series(line)), runs.length > 1 && "AB"[line.side], line.held && " held out", h("b", number(line.y.at(-1))));
      sight.unobserve(chart);
      sight.observe(set(chart, { draw: () => draw(chart, own) }));
      return h(name === "reward_mean" ? "div.card.large" : "div.card", h("h2", name, h("span.legend", own.map(key))), chart);
    });
    forget($("content"));
    fill($("content"), names.length ? h("div.curves", cards) : h("p.card.empty", "No metrics to show."));
  };
}

async function settings(signal, runs, run) {
  const { yaml } = await get("api/saved_config", pick(["run"]), signal), { models, agents, failure_causes: causes, format_version, ...metrics } = run.metrics;
  const named = (value) => Object.entries(isObject(value) ? value : {}).map(([name, each]) => ({ ...each, name }));
  const counts = (...names) => names.map((name) => [name.replaceAll("_", " "), (row) => number(row[name]), "number"]);
  const listing = (title, rows, ...columns) => rows.length > 0 && table([[title, (row) => row.name, "wide"], ...columns], rows);
  const card = (title, body) => h("div.card", h("h2", title), body), known = Object.keys(metrics).length > 0;
  const flat = (value, path) =>
    isObject(value) ? Object.entries(value).flatMap(([name, each]) => flat(each, [...path, name])) : [[path.join("."), number(value, 4)]];
  const cards = [known && card("Metrics", fields(flat(metrics, []))), yaml && card("Config", text(yaml, "div.text.code", 20_000))].filter(Boolean);
  return () => fill($("content"),
    listing("Agent", named(agents), ...counts("scored", "failed", "mean_reward", "mean_reward_stderr")),
    listing("Model server", named(models), ...counts("calls", "failed_calls", "input_tokens", "output_tokens", "cost")),
    listing("Failure", list(causes).map((cause) => ({ ...cause, name: [cause?.type, " in ", cause?.server, ": ", cause?.message] })), ...counts("count")),
    cards.length ? h("div.columns", cards) : h("p.card.empty", "No metrics or config were saved beside this file."));
}

const SEARCH = "Search prompts, replies, tool calls and verifier fields";

export const viewsOf = (runs) => ({
  ...(runs.length > 1 && { compare: { title: "Compare", load: compare, search: SEARCH } }),
  ...(runs.some((run) => run.training) && { training: { title: "Training", load: training, search: "Find a metric" } }),
  rollouts: { title: "Rollouts", load: rollouts, search: SEARCH },
  tasks: { title: "Tasks", load: tasks, search: SEARCH },
  run: { title: "Run", load: settings },
});
