// The table of rollouts, and the figures on those that fit the filters.
import { histogram } from "../charts.js";
import { score } from "../conversation.js";
import { $, duration, fill, get, h, isObject, number, percent, set } from "../dom.js";
import { filters } from "../facets.js";
import { WHERE, activeFilters, go, query, state } from "../state.js";
import { bars, chartCard, rows, signed, sortable, spread, taskLabel, tile } from "../widgets.js";

const FIELD_COLUMNS = 4;
const TITLES = { "": "Mean reward", train: "Mean reward, training", validation: "Mean reward, held out" };

function rewardTile({ split, mean, stderr, range }) {
  const bounds = range && `${range.map((bound) => number(bound)).join(" to ")} with the failed`;
  return tile(TITLES[split], number(mean, Math.abs(mean) < 10 ? 3 : 4), [spread(stderr), bounds].filter(Boolean).join(", "));
}

function drawHistogram(data) {
  const { min = -Infinity, max = Infinity, field } = state();
  const toneOf = (bar) => (field || (bar.max >= min && bar.min <= max) ? "accent" : "line");
  const onField = (bar) => ({ [WHERE + field]: bar.min === bar.max ? `=${bar.min}` : `${bar.min}..${bar.max}` });
  histogram(bars, data.histogram, toneOf, (bar) => go({ ...(field ? onField(bar) : { min: bar.min, max: bar.max }), page: null }));
}

/** The first few fields have a column, and so do those in use. */
function fieldColumns(data) {
  const now = state();
  const inUse = (name) => now.field === name || WHERE + name in now || now.sort?.replace(/^-/, "") === WHERE + name;
  const names = data.fields.filter(({ count }) => count).map(({ name }) => name).filter((name, n) => n < FIELD_COLUMNS || inUse(name));
  const shown = (name) => (name === "advantage" ? signed : number);
  return names.map((name) => [sortable(name, WHERE + name), (row) => shown(name)(row.numbers[name]), "number"]);
}

export async function rollouts(signal, runs, run) {
  const data = await get("api/rollouts", query(), signal);
  // What the collector has worked out holds only for the whole file.
  const whole = !activeFilters().length && run.metrics.scored === data.scored;
  const passes = Object.entries(whole && isObject(run.metrics.pass_at_k) ? run.metrics.pass_at_k : {});
  const has = (name) => data.rows.some((row) => row[name]);
  return () => {
    fill($("summary"),
      data.rewards.length ? data.rewards.map(rewardTile) : tile(TITLES[""], "–"),
      passes.length > 1 && tile(`pass@${passes.at(-1)[0]}`, percent(passes.at(-1)[1]), `pass@1 ${percent(passes[0][1])}`),
      tile("Scored", number(data.scored), [h(data.failed ? "span.bad" : "span", `${number(data.failed)} failed`), run.metrics.missing > 0 && `, ${number(run.metrics.missing)} to go`]),
      data.mean_tokens !== null && tile("Mean tokens", number(data.mean_tokens), "sampled"),
      data.median_seconds !== null && tile("Median time", duration(data.median_seconds)),
      chartCard(state().field ?? "Rewards"),
      !!data.note && h("p.note", data.note));
    drawHistogram(data);
    fill($("facets"), filters(data));
    rows(data, [
      [sortable("Task", "task"), (row) => [taskLabel(row), row.sample !== null && h("span.faint", ` #${row.sample}`)]],
      [sortable("Reward", "reward"), score],
      has("prompt") && ["Prompt", (row) => row.prompt, "wide"],
      // A reply is cut at its start, because the answer is at its end.
      ["Reply", (row) => set(h(row.failure ? "bdi.bad" : "bdi.faint", row.reply), { dir: "ltr" }), "wide.tail"],
      ...fieldColumns(data),
      data.facets.agent.length > 1 && [sortable("Agent", "agent"), (row) => row.agent],
      [sortable("Ended", "termination"), (row) => h(row.termination === "completed" ? "span.faint" : "span", row.failure || row.termination)],
      has("calls") && [sortable("Calls", "calls"), (row) => row.calls, "number"],
      has("tokens") && [sortable("Tokens", "tokens"), (row) => number(row.tokens), "number"],
      has("seconds") && [sortable("Time", "seconds"), (row) => duration(row.seconds), "number"],
    ], (row) => ({ rollout: row.id }), "rollouts");
  };
}
