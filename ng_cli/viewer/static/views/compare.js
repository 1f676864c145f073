// Two runs, task by task, with the paired difference in all and for each slice.
import { histogram } from "../charts.js";
import { $, fill, get, h, number, table } from "../dom.js";
import { current, link, pick, state } from "../state.js";
import { bars, chartCard, kinds, menu, rows, signed, sortable, spread, strip, taskLabel, tile, withError } from "../widgets.js";

const QUERY = ["a", "b", "step", "step_b", "metric", "by", "slice", "q", "kind", "sort", "page"];
const KINDS = { better: "tasks, in B", worse: "tasks, in B", same: "tasks" };

const interval = (paired) => paired.interval?.map(signed).join(" to ");
const plain = (values) => values.map((value) => [value, value]);

function choices(data, runs) {
  const { metric, by } = state();
  const named = runs.map(({ key, name }) => [key, name]);
  const [a, b] = data.sides;
  const afresh = { step: null, step_b: null };
  return [
    runs.length > 1 && [menu("a", "A", named, data.keys[0], afresh), menu("b", "B", named, data.keys[1], afresh)],
    a.steps.length > 0 && menu("step", "Step of A", plain(a.steps), a.step ?? state().step, data.keys[0] !== data.keys[1] && { step_b: null }),
    b.steps.length > 0 && menu("step_b", "Step of B", plain(b.steps), b.step ?? state().step_b, { step: a.step ?? state().step ?? a.steps.at(-1) ?? 0 }),
    (data.metrics.length > 0 || metric) && menu("metric", "Metric", [["", "reward"], ...plain(data.metrics)], metric),
    (data.columns.length > 0 || by) && menu("by", "Slice by", [["", "nothing"], ...plain([...new Set([...data.columns, by || []].flat())])], by, { slice: null }),
  ];
}

/** A difference is coloured only if its 95% interval leaves out 0. */
function difference(paired) {
  const [low, high] = paired.interval ?? [];
  return h(`b.${low > 0 ? "good" : high < 0 ? "bad" : ""}`, signed(paired.difference));
}

function slices(data) {
  const chosen = state().slice;
  const name = ({ label }) => current(link("a", { slice: label === chosen ? null : label, page: null }, label), label === chosen);
  return data.slices.length > 0 && h("div.slices", table([
    [state().by, name, "wide"],
    ["Tasks", (row) => number(row.tasks), "number"],
    ["A", (row) => number(row.mean_a), "number"],
    ["B", (row) => number(row.mean_b), "number"],
    ["B − A", (row) => [difference(row), " ", h("small", spread(row.stderr))], "number"],
    ["95% interval", interval, "number"],
  ], data.slices));
}

function heldOut({ sides }) {
  const at = sides.map(({ step }, n) => step !== null && `${"AB"[n]} at step ${step}`).filter(Boolean);
  return at.length > 0 && `Held-out tasks only: ${at.join(", ")}.`;
}

function refusal({ refusal, sides: [a, b] }) {
  const recorded = a.recorded !== null && b.recorded !== null;
  return h("div.card.empty", h("p", `These can't be compared: ${refusal}.`),
    recorded && h("p", `By their metrics, the held-out reward is ${number(a.recorded)} in A at step ${a.step}, and ${number(b.recorded)} in B at step ${b.step}.`));
}

export async function compare(signal, runs) {
  const data = await get("api/compare", pick(QUERY), signal);
  const { overall } = data;
  return () => {
    const menus = h("div.choices", choices(data, runs));
    if (!overall) {
      fill($("summary"), menus);
      fill($("pager"));
      return fill($("content"), refusal(data));
    }
    const notes = [heldOut(data), ...data.notes].filter(Boolean);
    fill($("summary"), menus,
      tile("B − A", withError(signed(overall.difference), overall.stderr), `from ${number(overall.mean_a)} to ${number(overall.mean_b)}`),
      overall.interval && tile("95% interval", h("span.interval", interval(overall)), `over ${number(overall.tasks)} tasks`),
      kinds(data, KINDS), chartCard("Change by task"), notes.length > 0 && h("p.note", notes.join(" ")), slices(data));
    histogram(bars, data.histogram, (bar) => (bar.min > 0 ? "good" : bar.max < 0 ? "bad" : "faint"));
    const side = (name) => [sortable(name.toUpperCase(), name), (row) => [h("span.mean", number(row[name].mean)), !state().metric && strip(row[name])]];
    const change = ({ change }) => h(`span.pill.${change > 0 ? "good" : change < 0 ? "bad" : "failed"}`, signed(change || 0));
    rows(data, [
      [sortable("Task", "task"), (row) => taskLabel(row.a)], [sortable("Change", "change"), change],
      side("a"), side("b"), ["Prompt", (row) => row.a.prompt, "wide"],
    ], (row) => ({ task: row.a.group, versus: row.b.group }), "tasks");
  };
}
