// Every element is made here, and every string becomes a text node. Nothing is ever parsed as HTML.

// Controls, and the marks that reorder or hide text.
const HIDDEN = /([\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ud800-\udfff\u{e0000}-\u{e007f}])/u;

export const SERIES = 10;
export const $ = (id) => document.getElementById(id);
export const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);
export const list = (value) => (Array.isArray(value) ? value : []);
export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

function spelt(character) {
  const code = character.codePointAt(0), [prefix, digits] = code < 256 ? ["x", 2] : code < 65536 ? ["u", 4] : ["U", 8];
  return character === "\r" ? "\\r" : `\\${prefix}${code.toString(16).padStart(digits, "0")}`;
}

export const printable = (text) => text.split(HIDDEN).map((part, n) => (n % 2 ? spelt(part) : part)).join("");

/** Replace an element's children. Null and false are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) fragment.append(child);
    else if (child != null && child !== false) {
      asText(child).split(HIDDEN).forEach((part, n) => fragment.append(n % 2 ? h("span.control", spelt(part)) : part));
    }
  }
  element.replaceChildren(fragment);
  return element;
}

/** An element from "tag.class.class" and its children. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, children);
}

/** Set properties. Those that start with "--" are CSS variables. */
export function set(element, properties) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element[name] = name === "title" ? printable(value) : value;
  }
  return element;
}

export function number(value, digits = 3) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(1);
  // A reward just short of 1 does not pass, so it must not read as 1.
  while (size < 1 && Number(size.toPrecision(digits)) === 1) digits++;
  return value.toLocaleString("en", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

export function duration(seconds) {
  if (typeof seconds !== "number") return "–";
  if (seconds < 1) return `${number(seconds * 1000, 2)} ms`;
  return seconds < 120 ? `${number(seconds, 2)} s` : seconds < 7200 ? `${number(seconds / 60, 2)} min` : `${number(seconds / 3600, 2)} h`;
}

export const percent = (share) => (typeof share === "number" ? `${Math.min(Math.round(share * 100), share < 0.999999 ? 99 : Infinity)}%` : "–");
export const tone = (reward) => (reward === null ? "failed" : reward > 1 ? "open-ended" : reward === 1 ? "good" : reward > 0 ? "partial" : "bad");
export const swatch = (n) => set(h("i.swatch"), { "--colour": `var(--series-${n % SERIES})` });
export const meter = (share) => set(h("span.meter"), { "--share": share });

/** Each column is [title, cell of a row, class]. */
export function table(columns, rows, empty) {
  const cell = (tag, kind) => `${tag}.${kind ?? ""}`;
  const head = h("tr", columns.map(([title, , kind]) => h(cell("th", kind), title)));
  const body = rows.map((row) => h("tr", columns.map(([, of, kind]) => h(cell("td", kind), of(row)))));
  return h("div.card.scrolls.flush", rows.length ? h("table", h("thead", head), h("tbody", body)) : h("p.empty", empty));
}

export async function get(path, query = {}, signal) {
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, { signal });
  // An answer of twenty digits must not be shown rounded.
  const exact = (_, value, context) =>
    Math.abs(typeof value === "number" && value) > 2 ** 53 && /^-?\d+$/.test(context?.source) ? JSON.rawJSON(context.source) : value;
  const text = await reply.text(), body = JSON.parse(text, /\d{16}/.test(text) ? exact : undefined);
  if (!reply.ok) throw new Error(body.error.message);
  return body;
}

/** Ask once a second for as long as the page is in sight. */
export async function poll(work, lost) {
  for (let first = true; ; first = false) {
    if (first || !document.hidden) await work().catch(lost);
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

export function themes(redraw) {
  const system = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement.dataset;
  const apply = () => (root.theme = localStorage.theme ?? (system.matches ? "dark" : "light"));
  system.onchange = () => redraw(apply());
  $("theme").onclick = () => {
    localStorage.theme = root.theme === "dark" ? "light" : "dark";
    if ((localStorage.theme === "dark") === system.matches) delete localStorage.theme;
    redraw(apply());
  };
  apply();
}
