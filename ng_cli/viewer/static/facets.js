// The filters beside the table of rollouts.
import { h, number, set } from "./dom.js";
import { FACETS, WHERE, current, go, isCondition, link, state } from "./state.js";
import { partName, withError } from "./widgets.js";

function facet(name, title, counts) {
  const chosen = state()[name];
  const most = Math.max(...counts.map(([, count]) => count));
  const option = ([value, count]) => current(set(
    link("a", { [name]: value === chosen ? null : value, page: null }, h("span", name === "part" ? partName(value) : value), h("small", number(count))),
    { "--share": count / most, title: value }), value === chosen);
  return counts.length > 0 && h("section", h("h2", title), set(h("div.options", counts.map(option)), { id: `facet-${name}` }));
}

function bounds() {
  const input = (name) => set(h("input"), {
    type: "number", step: "any", placeholder: name, ariaLabel: `${name} reward`, id: name, value: state()[name] ?? "",
    onchange: ({ target }) => go({ [name]: target.value, page: null }),
  });
  return h("section", h("h2", "Reward"), h("div.bounds", input("min"), input("max")));
}

/** A numeric field's mean, a link that plots it, and a box for a condition on it. */
function field({ name, mean, stderr, count }, n) {
  const plotted = state().field === name;
  const input = set(h("input"), { id: `where-${n}`, placeholder: "1, <3, 2..5", ariaLabel: `${name} is`, value: state()[WHERE + name] ?? "" });
  input.oninput = () => input.setCustomValidity("");
  input.onchange = () => {
    const condition = input.value.replaceAll(" ", "");
    if (!condition || isCondition(condition)) return go({ [WHERE + name]: condition, page: null });
    input.setCustomValidity("Write a number, a comparison such as <3, >=0.5 or !=0, or a range such as 2..5.");
    input.reportValidity();
  };
  const plots = set(link("a", { field: plotted ? null : name }, name), { title: `Plot ${name}, which ${number(count)} rollouts have` });
  return h("div.field.bounds", current(plots, plotted), h("span", withError(number(mean), stderr)), input);
}

export const filters = (data) => [
  bounds(),
  data.fields.length > 0 && h("section", h("h2", "Fields, with their means"), set(h("div.options.numeric", data.fields.map(field)), { id: "facet-fields" })),
  Object.entries(FACETS).map(([name, title]) => facet(name, title, data.facets[name])),
];
