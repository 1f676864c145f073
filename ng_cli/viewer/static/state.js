// All that the page shows follows from its URL's fragment, so that any view can be linked to, and Back works.
import { h, set } from "./dom.js";

export const FACETS = { outcome: "Outcome", agent: "Agent", termination: "Termination", failure: "Failure", part: "Step" };
export const FILTERS = [...Object.keys(FACETS), "q", "min", "max", "kind"];
export const CLOSED = { rollout: null, task: null, versus: null, of: null };
export const UNFILTERED = Object.fromEntries([...FILTERS, "page"].map((name) => [name, null]));

export const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const pick = (names) => Object.fromEntries(Object.entries(state()).filter(([name]) => names.includes(name)));

export function url(changes) {
  const kept = Object.entries({ ...state(), ...changes }).filter(([, value]) => value != null && value !== "");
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
