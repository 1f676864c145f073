// All that the page shows follows from its URL's fragment, so that any view can be linked to, and Back works.
import { h, set } from "./dom.js";

export const FACETS = { split: "Split", outcome: "Outcome", agent: "Agent", termination: "Termination", failure: "Failure", part: "Step" };
const FILTERS = [...Object.keys(FACETS), "q", "min", "max", "kind", "slice"];
export const CLOSED = { rollout: null, task: null, versus: null, of: null };
// Before a numeric field's name, for a condition on it.
export const WHERE = "where.";
const NUMBER = String.raw`[-+]?(\d+(\.\d+)?|\.\d+)([eE][-+]?\d+)?`;
const CONDITION = new RegExp(`^((=|!=|<=?|>=?)?${NUMBER}|${NUMBER}\\.\\.${NUMBER})$`);
// `where` stands for all the conditions.
export const UNFILTERED = Object.fromEntries([...FILTERS, "where", "page"].map((name) => [name, null]));

export const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const pick = (names) => Object.fromEntries(Object.entries(state()).filter(([name]) => names.includes(name)));
export const isCondition = (text) => CONDITION.test(text);
export const activeFilters = () => Object.entries(state()).filter(([name]) => FILTERS.includes(name) || name.startsWith(WHERE));
export const hiddenRuns = () => state().hide?.split(",") ?? [];

export function toggleRun(key) {
  const hidden = hiddenRuns();
  return { hide: (hidden.includes(key) ? hidden.filter((each) => each !== key) : [...hidden, key]).join(",") };
}

/** What chooses and orders the rows of a table, as the server takes it. */
export function query() {
  const filters = activeFilters().map(([name, value]) => (name.startsWith(WHERE) ? ["where", `${name.slice(WHERE.length)}:${value}`] : [name, value]));
  return [...filters, ...Object.entries(pick(["run", "sort", "page", "field"]))];
}

export function url(changes) {
  const before = Object.entries(state()).filter(([name]) => !("where" in changes && name.startsWith(WHERE)));
  const kept = Object.entries({ ...Object.fromEntries(before), ...changes }).filter(([, value]) => value != null && value !== "");
  // A bare "#" would scroll to the top.
  return `#${String(new URLSearchParams(kept)) || "?"}`;
}

export const go = (changes, replace) => location[replace ? "replace" : "assign"](url(changes));

/** A link whose target is worked out when it is used, because the rest of the state may have changed by then. */
export function link(selector, changes, ...children) {
  const element = h(selector, children), aim = () => void (element.href = url(changes));
  aim();
  return set(element, { changes, onpointerenter: aim, onfocus: aim, onclick: aim });
}

export const current = (element, is) => set(element, { ariaCurrent: is ? "true" : null });
