// All the runs in one table, and the settings in which they differ.
import { $, fill, get, h, number, set, table } from "../dom.js";
import { UNFILTERED, link, state } from "../state.js";
import { badge, runLabel, sortable, withError } from "../widgets.js";

const STATUS_TONES = { failed: "bad", running: "fair" };

function sorted(rows) {
  const { sort = "" } = state();
  const valueOf = { reward: (row) => row.reward?.mean, held_out: (row) => row.held_out?.mean, val_loss: (row) => row.val_loss?.mean, steps: (row) => row.steps }[sort.replace(/^-/, "")];
  if (!valueOf) return rows;
  const known = rows.filter((row) => valueOf(row) != null).sort((x, y) => (valueOf(x) - valueOf(y)) * (sort[0] === "-" ? -1 : 1));
  return [...known, ...rows.filter((row) => valueOf(row) == null)];
}

function figure(given) {
  if (!given) return "–";
  return [withError(number(given.mean), given.stderr), given.step !== null && h("small", ` at step ${given.step}`)];
}

function runsTable(rows) {
  const has = (name) => rows.some((row) => row[name]);
  const opens = (row) => set(link("a.name", { ...UNFILTERED, sort: null, run: row.key, view: row.training ? "training" : "rollouts" }, runLabel(row)), { title: row.path });
  const parent = ({ parent }) => parent && [parent.key ? badge(parent.key) : `${parent.path} `, `step ${parent.step}`];
  const compares = (row) => row.place > 0 && link("a.button", { ...UNFILTERED, sort: null, view: "compare", a: null, b: row.key, step: null, step_b: null }, "Compare with A");
  return table([
    ["Run", opens],
    has("status") && ["Status", (row) => h(`span.${STATUS_TONES[row.status] ?? "faint"}`, row.status)],
    has("training") && [sortable("Steps", "steps"), (row) => number(row.steps), "number"],
    [sortable("Reward", "reward"), (row) => figure(row.reward), "number"],
    has("held_out") && [sortable("Held out", "held_out"), (row) => figure(row.held_out), "number"],
    has("val_loss") && [sortable("Held-out loss", "val_loss"), (row) => figure(row.val_loss), "number"],
    has("best") && ["Best checkpoint", ({ best }) => best && [`step ${best.step}`, h("small", ` ${best.metric} ${number(best.value)}`)]],
    has("parent") && ["Branch of", parent],
    ["", compares, "number"],
  ].filter(Boolean), sorted(rows), "The sweep has no runs.");
}

/** A value that differs from the first run's stands out. */
function differencesTable(differences, runs) {
  const cell = (place) => ({ values }) => h(values[place] === values[0] ? "span.code.faint" : "span.code.differs", values[place] ?? "–");
  const columns = runs.map((run) => [set(badge(run.key), { title: run.name }), cell(run.place), "setting"]);
  return table([["Settings that differ", ({ name }) => name, "setting"], ...columns], differences, "The saved configs do not differ.");
}

export async function overview(signal, runs) {
  const data = await get("api/overview", {}, signal);
  const rows = runs.map((run) => ({ ...run, ...data.runs[run.place] }));
  return () => fill($("content"), runsTable(rows), differencesTable(data.differences, runs),
    runs.filter((run) => run.error).map((run) => h("div.fault", h("b", `${run.name} has failed`), h("div.text", run.error))));
}
