// What opens beside a table: one rollout, or the samples of one task.
import { answered, asked, extras, fault, fields, inner, score, text, timings, trajectories } from "./conversation.js";
import { duration, get, h, isObject, list, number, set } from "./dom.js";
import { CLOSED, current, link, state } from "./state.js";
import { video } from "./video.js";
import { badge, partName, signed } from "./widgets.js";

const taskName = (facts) => [`Task ${facts.task}`, facts.part && ` of ${partName(facts.part)}`];
const section = (title, ...body) => h("section", h("h3", title), body);
export const heading = (...children) => h("div.heading", children, set(link("a.button.close", CLOSED, "✕"), { ariaLabel: "Close" }));

function measures(facts) {
  const { advantage, old_reward: old } = facts.numbers;
  const known = [old !== undefined && `was ${number(old)}`, advantage !== undefined && `advantage ${signed(advantage)}`, facts.termination, facts.tokens !== null && `${number(facts.tokens)} tokens`, facts.seconds !== null && duration(facts.seconds)];
  return h("span.faint", known.filter(Boolean).join(" · "));
}

function conversation(facts, run) {
  const { row } = facts, { task, verifier } = extras(row, facts.failure), times = timings(row._ng_timings);
  const { input, instructions, ...params } = isObject(row.responses_create_params) ? row.responses_create_params : {};
  const request = Object.entries({ model: row.response?.model, ...params, usage: row.response?.usage }).filter(([, value]) => value != null);
  const within = Object.entries(row).flatMap(([name, value]) => inner(value).map((each, n) =>
    section([`${name} ${n + 1}`, score(each)], answered(each), fields(extras(each).verifier))));
  return [
    fault(facts), typeof row.video === "string" && video(facts, run), h("div.turns", asked(row), answered(row)), within,
    verifier.length > 0 && section("Verifier", fields(verifier)),
    task.length > 0 && section("Task", fields(task)),
    times && section("Time", times),
    request.length > 0 && h("details", h("summary", "Request and usage"), fields(request)),
  ];
}

export async function rollout(signal) {
  const { rollout: id, show } = state(), run = state().of ?? state().run ?? "a";
  const facts = await get("api/rollout", { run, id }, signal), traced = list(facts.row.episode?.trajectories);
  const tabs = { conversation: ["Conversation", () => conversation(facts, run)] };
  if (traced.length) tabs.tokens = [traced[0]?.payload?.type === "transitions" ? "Transitions" : "Tokens", () => trajectories(facts.row)];
  const saved = () => JSON.stringify(facts.row, (name, value) => (name === "texts" && traced.length ? undefined : value), 2);
  tabs.json = ["JSON", () => text(saved(), "div.text.code", 50_000)];
  const shown = Object.hasOwn(tabs, show) ? show : "conversation";
  const siblings = state().task ? { rollout: null, of: null } : { ...CLOSED, task: facts.group };
  return [
    heading(score(facts), h("h2", taskName(facts), facts.sample !== null && `, sample ${facts.sample}`), measures(facts)),
    h("nav", Object.entries(tabs).map(([name, [title]]) => current(link("a.show", { show: name }, title), name === shown)),
      h("span.faint.where", facts.agent && `${facts.agent} · `, id), link("a.button.siblings", siblings, "All samples")),
    h("div.body", tabs[shown][1]()),
  ];
}

function sample(facts, run, prompt) {
  const { verifier } = extras(facts.row, facts.failure), own = h("div.turns", asked(facts.row));
  return h("article.card",
    h("div.top", score(facts), link("a", { rollout: facts.id, of: run }, facts.sample === null ? facts.id : `Sample ${facts.sample}`), measures(facts)),
    fault(facts), own.textContent !== prompt && own, h("div.turns", answered(facts.row)), verifier.length > 0 && fields(verifier));
}

export async function task(signal, runs) {
  const { task: group, versus, run = "a", a = "a", b = runs.length > 1 ? "b" : "a" } = state(), wanted = versus ? [[a, group], [b, versus]] : [[run, group]];
  const sides = await Promise.all(wanted.map(([run, group]) => get("api/task", { run, group }, signal)));
  const all = sides.flatMap((side) => side.samples), first = all.find((each) => !each.failure) ?? all[0];
  if (!first) throw new Error(`there is no task ${group}`);
  const prompt = h("div.turns", asked(first.row)), given = extras(first.row, first.failure).task;
  const columns = sides.map(({ samples, total }, n) => h("div",
    h("h3", versus && [badge(wanted[n][0]), runs.find(({ key }) => key === wanted[n][0]).name],
      h("span.faint", samples.length < total && `the first ${samples.length} of `, `${number(total)} sample${total === 1 ? "" : "s"}`)),
    h("div.samples", samples.map((each) => sample(each, wanted[n][0], prompt.textContent)))));
  const details = given.length > 0 && set(h("details", h("summary", "The task's fields"), fields(given)), { open: JSON.stringify(given).length < 400 });
  return [heading(h("h2", taskName(first))), h("div.body", prompt, details, h("div.sides", columns))];
}
