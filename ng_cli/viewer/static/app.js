// Keeps the page in step with its URL and with the files, and handles the keys.
import { forget } from "./charts.js";
import { $, fill, get, h, percent, poll, printable, set, themes } from "./dom.js";
import { heading, rollout, task } from "./panel.js";
import { CLOSED, FACETS, UNFILTERED, WHERE, activeFilters, current, go, link, pick, query, state } from "./state.js";
import { viewsOf } from "./views.js";
import { badge, menu } from "./widgets.js";

// With more runs than this, the header has a menu of them.
const RUNS_NAMED = 3;

let runs = [], shownView, typing;
const all = (selector) => [...document.querySelectorAll(selector)];
const viewName = () => (Object.hasOwn(viewsOf(runs), state().view) ? state().view : Object.keys(viewsOf(runs))[0]);
// A review's key is its run's, a slash, and its name.
const chosenRun = () => runs.find(({ key }) => key === state().run?.split("/")[0]) ?? runs[0];
const chosenReview = () => state().run?.split("/")[1];
const versions = () => runs.map((run) => run.version);

/** A part of the page that is drawn again only if its key has changed. A newer drawing cancels an older one. */
function region(element, draw, failed) {
  let shown, controller;
  return async (parts) => {
    if (shown === (shown = JSON.stringify(parts))) return;
    controller?.abort();
    const { signal } = (controller = new AbortController());
    element.ariaBusy = "true";
    await draw(signal).catch((error) => signal.aborted || failed(h("p.card.empty", error.message)));
    if (!signal.aborted) element.ariaBusy = null;
  };
}

const showView = region(document.querySelector("main"), async (signal) => {
  const name = viewName(), draw = await viewsOf(runs)[name].load(signal, runs, chosenRun());
  signal.throwIfAborted();
  if (shownView !== (shownView = name)) {
    forget($("content"));
    for (const id of ["facets", "summary", "content", "pager"]) fill($(id));
  }
  // New rows must not cost the reader's place.
  const focused = document.activeElement, target = JSON.stringify(focused.changes);
  const scrolled = all(".options").map(({ id, scrollTop }) => [id, scrollTop]);
  draw();
  for (const [id, scrollTop] of scrolled) if ($(id)) $(id).scrollTop = scrollTop;
  if (!focused.isConnected) ($(focused.id) ?? all(".page a").find((a) => JSON.stringify(a.changes) === target))?.focus({ preventScroll: true });
  markOpen();
}, (message) => fill($("content"), message));

const showPanel = region($("panel"), async (signal) => {
  const load = state().rollout ? rollout : state().task && task, drawn = load && (await load(signal, runs));
  signal.throwIfAborted();
  for (const { src } of all("#panel [src^=blob]")) URL.revokeObjectURL(src);
  if (!load && !$("panel").hidden) document.querySelector("tr.open .opens")?.focus();
  set(fill($("panel"), drawn), { hidden: !load, className: load === task ? "broad" : "" });
  if (load && document.activeElement !== $("search")) set($("panel").lastChild, { tabIndex: -1 }).focus();
  markOpen();
  dispatchEvent(new Event("resize")); // For the charts.
}, (message) => set(fill($("panel"), heading(), message), { hidden: false }));

function markOpen() {
  const { rollout, task } = state();
  for (const a of all(".opens")) {
    const open = a.changes.rollout ? a.changes.rollout === rollout : a.changes.task === task;
    if (rollout || task || $("panel").hidden) a.closest("tr").classList.toggle("open", open);
  }
}

function runChooser(view, shared) {
  if (runs.length < 2) return h("span.run", runs[0].name);
  const also = { ...CLOSED, page: null, view: shared ? "rollouts" : view };
  if (runs.length > RUNS_NAMED) return !shared && menu("run", "Run", runs.map(({ key, name }) => [key, `${key.toUpperCase()}  ${name}`]), chosenRun().key, also);
  return runs.map((run) => current(link("a.run", { ...also, run: run.key }, badge(run.key), run.name), shared || run === chosenRun()));
}

function chips() {
  const chip = (changes, name, value) => link("a.chip", { ...changes, page: null }, h("span.faint", name), ` ${value} ✕`);
  const title = (name) => (name.startsWith(WHERE) ? name.slice(WHERE.length) : (FACETS[name] ?? name).toLowerCase());
  return [
    chosenReview() && chip({ ...CLOSED, where: null, field: null, run: chosenRun().key }, "review", chosenReview()),
    activeFilters().filter(([name]) => name !== "q").map(([name, value]) => chip({ [name]: null }, title(name), value)),
  ];
}

const showFrame = region(document.querySelector("header"), async () => {
  const views = viewsOf(runs), name = viewName(), now = state(), fresh = { ...CLOSED, sort: null, page: null, kind: null, slice: null };
  // A search for a metric means nothing in a table, and two runs may have no agent or step in common.
  const dropped = (to) => (to === "compare" ? { ...UNFILTERED, q: name === "training" ? null : now.q } : views[to].search !== views[name].search && { q: null });
  // Only the tables of rollouts and of tasks show a review's.
  const ofRun = (to) => chosenReview() && !["rollouts", "tasks"].includes(to) && { run: chosenRun().key, where: null, field: null };
  const tab = ([view, { title }]) => current(link("a", { ...fresh, ...dropped(view), ...ofRun(view), view }, title), view === name);
  fill($("tabs"), Object.entries(views).map(tab));
  fill($("runs"), runChooser(name, views[name].shared));
  fill($("chips"), name !== "training" && chips());
  $("tools").hidden = !views[name].search;
  $("search").placeholder = `${views[name].search}  ( / )`;
  if (!typing) $("search").value = now.q ?? "";
  document.title = printable(`${chosenRun().name} · Rollmesh`);
});

function render() {
  if (!runs.length) return;
  showFrame([state(), runs.map((run) => run.name), Object.keys(viewsOf(runs))]);
  // A link may name a rollout that has not been read yet.
  showPanel([pick([...Object.keys(CLOSED), "run", "show", "q"]), runs.every((run) => run.read === 1)]);
  return showView([viewName(), query(), pick(["a", "b", "step", "step_b", "by", "metric", "hide"]), versions(), document.documentElement.dataset.theme]);
}

async function follow() {
  const before = String(versions()), wasRead = runs.length > 0 && runs.every((run) => run.read === 1);
  runs = (await get("api/runs")).map((run, place) => ({ ...run, place }));
  const read = Math.min(...runs.map((run) => run.read)), changed = before !== String(versions());
  if (changed && wasRead) $("status").grew = Date.now();
  const live = Date.now() - $("status").grew < 10_000;
  set(fill($("status"), read < 1 ? `reading ${percent(read)}` : live ? "live" : runs.some((run) => run.unfinished_line) && "last line not whole"), { className: read < 1 || live ? "live" : "" });
  fill($("problems"), runs.flatMap((run) => run.problems).map((problem) => h("p", problem)));
  // Fresh rows must not cancel a slow search over and over, nor take away a click, a selection or a half-typed bound.
  const selecting = !getSelection().isCollapsed && $("content").contains(getSelection().anchorNode);
  if (!selecting && !document.querySelector("main[aria-busy], .page :active, .bounds :focus, .page select:focus")) render();
}

async function move(by) {
  const opened = !$("panel").hidden, rows = all(".opens");
  const at = rows.findIndex((a) => (opened ? a.closest("tr").matches(".open") : a === document.activeElement));
  let next = rows[at < 0 ? 0 : at + by];
  const turn = document.querySelector(by > 0 ? "a.next" : "a.previous");
  if (!next && turn) {
    go(turn.changes);
    await render();
    next = all(".opens").at(by > 0 ? 0 : -1);
  }
  if (opened && next) go(next.changes, true), markOpen();
  else next?.focus();
  next?.closest("tr").scrollIntoView({ block: "nearest" });
}

const press = (selector) => document.querySelector(selector)?.click();
const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  n: () => press("a.next"),
  p: () => press("a.previous"),
  t: () => press("#panel .siblings"),
  v: () => (document.querySelector(".show[aria-current] + .show") ?? document.querySelector(".show"))?.click(),
  x: () => go(UNFILTERED),
  d: () => $("theme").click(),
  "/": () => $("search").select(),
  "?": () => $("help").togglePopover(),
  Escape: () => $("help").matches(":popover-open") || go(state().rollout && state().task ? { rollout: null, of: null } : CLOSED),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) return void (["Escape", "Enter"].includes(event.key) && event.target.blur());
  const action = /^[1-9]$/.test(event.key) ? () => $("tabs").children[event.key - 1]?.click() : KEYS[event.key];
  if (action && event.key !== "Escape") event.preventDefault();
  action?.();
});

$("content").onclick = ({ target }) => target.closest("a") || !getSelection().isCollapsed || target.closest("tr")?.querySelector(".opens")?.click();

$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    typing = null;
    go({ q: $("search").value, page: null }, "q" in state());
  }, 200);
};

addEventListener("hashchange", render);
themes(render);
poll(follow, () => fill($("problems"), h("p", "ng_view does not answer. Start it again, and this page goes on.")));
