// The metrics of training runs, with all the runs on each chart.
import { forget } from "../charts.js";
import { curveCard, errorsAt } from "../curves.js";
import { $, duration, fill, get, h, meter, number, percent, set } from "../dom.js";
import { UNFILTERED, current, go, hiddenRuns, link, state, toggleRun } from "../state.js";
import { badge, runLabel, tile, withError } from "../widgets.js";

const FIRST = ["reward_mean", "entropy", "loss", "grad_norm", "kl", "logprob_abs_diff", "sampled_tokens_mean", "step_seconds"];

// A held-out metric shares a chart with its training counterpart.
const chartOf = (name) => name.replace(/(^|\/)val_(?!seconds)/, "$1");
const errorOf = (name) => `${name.replace(/_mean$/, "")}_stderr`;

function rank(name) {
  if (FIRST.includes(name)) return FIRST.indexOf(name);
  return name.startsWith("rewards/") ? 0.5 : FIRST.length + name.includes("/");
}

function linesOf(run, curves, several) {
  const errors = new Set(Object.keys(curves).map(errorOf));
  return Object.entries(curves).filter(([name]) => !errors.has(name)).map(([name, [x, y]]) => {
    const held = name !== chartOf(name);
    return {
      chart: chartOf(name), held, x, y,
      series: several ? run.place : Number(held),
      label: several ? `${run.key.toUpperCase()}${held ? " held out" : ""}` : held && " held out",
      errors: held ? errorsAt(x, curves[errorOf(name)]) : undefined,
      best: run.best?.metric === name ? run.best.step : undefined,
      branch: run.parent?.step,
      open: (step) => go({ ...UNFILTERED, view: "rollouts", run: run.key, part: `${held ? "validation" : "step"}_${step}` }),
    };
  });
}

function tiles(run, curves, runs) {
  const last = (name) => curves[name]?.[1].at(-1);
  const sum = (name) => curves[name]?.[1].reduce((total, value) => total + value, 0);
  const held = curves.val_reward_mean;
  const sampling = sum("sample_seconds") / sum("step_seconds");
  const parent = runs.find(({ key }) => key === run.parent?.key);
  return [
    tile(["Steps", runs.length > 1 && [" of ", badge(run.key)]], number(Math.max(0, ...Object.values(curves).map(([steps]) => steps.at(-1)))), `in ${duration(sum("step_seconds") ?? 0)}`),
    curves.reward_mean && tile("Reward", number(last("reward_mean")), `from ${number(curves.reward_mean[1][0])}`),
    held && tile("Held out", withError(number(held[1].at(-1)), errorsAt(held[0], curves.val_reward_stderr)?.at(-1)), `from ${number(held[1][0])}`),
    !curves.reward_mean && curves.loss && tile("Loss", number(last("loss")), `from ${number(curves.loss[1][0])}`),
    curves.val_loss && tile("Held-out loss", number(last("val_loss")), `from ${number(curves.val_loss[1][0])}`),
    run.best && tile("★ Best checkpoint", `step ${run.best.step}`, `${run.best.metric} ${number(run.best.value)}`),
    run.parent && set(tile("Branched at", `step ${run.parent.step}`, ["of ", parent ? [badge(parent.key), parent.name] : run.parent.path]), { title: run.parent.path }),
    curves.scored && tile("Rollouts", number(sum("scored")), `${number(sum("failed") ?? 0)} failed`),
    curves.sample_seconds && tile("Time spent sampling", percent(sampling), meter(sampling)),
  ];
}

export async function training(signal, runs, chosen) {
  const curves = await get("api/curves", {}, signal);
  const { q = "" } = state();
  const trained = runs.filter((run) => run.training);
  const shown = trained.filter((run) => !hiddenRuns().includes(run.key));
  const lines = shown.flatMap((run) => linesOf(run, curves[run.place] ?? {}, trained.length > 1));
  const linesIn = (chart) => lines.filter((line) => line.chart === chart).sort((x, y) => x.series - y.series || x.held - y.held);
  const values = (chart) => JSON.stringify(linesIn(chart).map((line) => line.y));
  // With one source, its metrics repeat the totals.
  const repeats = (chart) => !chart.startsWith("rewards/") && chart.includes("/") && values(chart) === values(chart.slice(chart.indexOf("/") + 1));
  const names = [...new Set(lines.map((line) => line.chart))].filter((name) => (q ? name.includes(q) : !repeats(name))).sort((x, y) => rank(x) - rank(y));
  const switcher = (run) => current(set(link("a.chip", toggleRun(run.key), runLabel(run)), { title: "Show or hide this run" }), shown.includes(run));
  const summed = chosen.training ? chosen : trained[0];
  return () => {
    fill($("summary"), tiles(summed, curves[summed.place] ?? {}, runs), trained.length > 1 && h("div.switches", trained.map(switcher)));
    const cards = names.map((name, n) => curveCard(n ? "div.card" : "div.card.large", name, name, linesIn(name)));
    forget($("content"));
    fill($("content"), names.length ? h("div.curves", cards) : h("p.card.empty", "No metrics to show."));
  };
}
