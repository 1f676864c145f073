// What one run has recorded about itself.
import { fields, text } from "../conversation.js";
import { $, fill, get, h, isObject, list, number, table } from "../dom.js";
import { card, flatten } from "../widgets.js";

const named = (value) => Object.entries(isObject(value) ? value : {}).map(([name, each]) => ({ ...each, name }));
const counts = (...names) => names.map((name) => [name.replaceAll("_", " "), (row) => number(row[name]), "number"]);
const listing = (title, rows, ...columns) => rows.length > 0 && table([[title, (row) => row.name, "wide"], ...columns], rows);

function origin(run, { packages, ...provenance }) {
  const entries = flatten({ ...provenance, parent: run.parent && { ...run.parent, key: null }, best: run.best }).filter(([, value]) => value != null);
  const installed = isObject(packages) ? Object.entries(packages) : [];
  return entries.length > 0 && card("Provenance", fields(entries),
    installed.length > 0 && h("details", h("summary", `${installed.length} packages`), fields(installed)));
}

export async function run(signal, runs, shown) {
  const { yaml, provenance } = await get("api/record", { run: shown.key }, signal);
  const { models, agents, failure_causes: causes, format_version, ...metrics } = shown.metrics;
  const figures = flatten(metrics).map(([name, value]) => [name, number(value, 4)]);
  const cards = [
    origin(shown, provenance),
    figures.length > 0 && card("Metrics", fields(figures)),
    yaml && card("Config", text(yaml, "div.text.code", 20_000)),
  ].filter(Boolean);
  return () => fill($("content"),
    listing("Agent", named(agents), ...counts("scored", "failed", "mean_reward", "mean_reward_stderr")),
    listing("Model server", named(models), ...counts("calls", "failed_calls", "input_tokens", "output_tokens", "cost")),
    listing("Failure", list(causes).map((cause) => ({ ...cause, name: [cause?.type, " in ", cause?.server, ": ", cause?.message] })), ...counts("count")),
    cards.length ? h("div.columns", cards) : h("p.card.empty", "No metrics or config were saved beside this file."));
}
