// The parts that several views are built from.
import { $, fill, h, isObject, number, set, swatch, table, tone } from "./dom.js";
import { CLOSED, current, go, link, state } from "./state.js";

// One element for all histograms, so that a live run's does not flicker.
export const bars = h("div.chart");

export const tile = (title, value, note) => h("div.card.tile", h("h2", title), h("b", value), h("small", note));
export const card = (title, ...body) => h("div.card", h("h2", title), body);
export const chartCard = (title) => h("div.card.histogram", h("h2", title), bars);
export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const spread = (stderr) => typeof stderr === "number" && `± ${number(stderr, 2)}`;
export const withError = (shown, stderr) => [shown, typeof stderr === "number" && h("small", ` ${spread(stderr)}`)];
export const partName = (part) => part.replace("_", " ");
export const taskLabel = (row) => [!!row.part && h("span.faint", partName(row.part), " · "), row.task];
export const badge = (key) => h("span.side", key.toUpperCase());
export const runLabel = (run) => h("span.label", swatch(run.place), badge(run.key), run.name);

export const strip = ({ rewards }) =>
  h("span.strip", rewards.map((reward) => set(h(`i.${tone(reward)}`), { title: String(reward ?? "no score"), "--reward": reward })));

/** The [dotted path, value] of each leaf of nested objects. */
export const flatten = (value, path = []) =>
  isObject(value) ? Object.entries(value).flatMap(([name, each]) => flatten(each, [...path, name])) : [[path.join("."), value]];

export function sortable(title, name) {
  const { sort } = state();
  const next = sort === name ? `-${name}` : sort === `-${name}` ? null : name;
  return link("a", { sort: next, page: null }, title, sort === name ? " ↑" : sort === `-${name}` && " ↓");
}

/** A menu that sets one name of the page's state, and `also` with it. Each option is [value, text]. */
export function menu(name, title, options, chosen, also = {}) {
  const select = h("select", options.map(([value, text]) => set(h("option", text), { value })));
  set(select, { ariaLabel: title, value: chosen ?? "" });
  select.onchange = () => {
    // New rows are not drawn while a menu has the focus, because that would close it.
    select.blur();
    go({ ...also, [name]: select.value, page: null });
  };
  return h("label.menu", h("h2", title), select);
}

/** A tile for each kind of task, which filters by it. */
export function kinds(data, notes) {
  const chosen = state().kind;
  return Object.entries(notes).map(([kind, note]) => {
    const changes = { kind: chosen === kind ? null : kind, page: null };
    return current(link("a.card.tile", changes, h("h2", kind), h("b", number(data.kinds[kind] ?? 0)), h("small", note)), chosen === kind);
  });
}

/** Draw one page of a table whose rows open something, and the pager. */
export function rows(data, columns, opens, noun) {
  const [[title, first, kind], ...others] = columns.filter(Boolean);
  const opener = [title, (row) => link("a.opens", { ...CLOSED, ...opens(row) }, first(row)), kind];
  fill($("content"), table([opener, ...others], data.rows, `No ${noun} to show.`));
  const turn = (page, label, sign) => set(page >= 1 && page <= data.pages ? link(`a.button.${label}`, { page }, sign) : h("span.button", sign), { ariaLabel: `${label} page` });
  const range = data.pages > 1 && `${number(data.start + 1)}–${number(data.start + data.rows.length)} of `;
  fill($("pager"), h("span.faint", range, `${number(data.total)} ${noun}`), data.pages > 1 && [turn(data.page - 1, "previous", "‹"), turn(data.page + 1, "next", "›")]);
}
