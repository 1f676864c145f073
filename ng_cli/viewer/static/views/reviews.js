// What ng_reverify and ng_audit have found in a run's rollouts, step by step.
import { forget } from "../charts.js";
import { curveCard, errorsAt } from "../curves.js";
import { $, fill, get, h, number, percent } from "../dom.js";
import { UNFILTERED, WHERE, go, link } from "../state.js";
import { badge, spread } from "../widgets.js";

const SHARE_AXIS = { range: [-0.05, 1.05], tickformat: ".0%" };
const LOWER = { [`${WHERE}reward_change`]: "<0" };
const HIGHER = { [`${WHERE}reward_change`]: ">0" };
const YES = { [`${WHERE}audit_yes`]: "=1" };

// Each line is [metric, label, colour, the filter that gives the rollouts behind it].
const KINDS = {
  reverify: {
    charts: [
      ["Mean reward", {}, [["old_reward_mean", "old", 2, {}], ["new_reward_mean", "new", 0, {}]]],
      ["Share of rollouts whose reward changed", SHARE_AXIS, [["lower_share", "lower", 3, LOWER], ["higher_share", "higher", 1, HIGHER]]],
    ],
    found: ["Rollouts that score lower now", LOWER],
    share: "The share that scores lower",
  },
  audit: {
    charts: [["Share of yes, with its standard error", SHARE_AXIS, [["yes_share", "yes", 3, YES]]]],
    found: ["Rollouts with a yes", YES],
    share: "The share of yes",
  },
};

const toRollouts = (review, filter) => ({ ...UNFILTERED, view: "rollouts", run: review.key, sort: null, ...filter });

function linesOf(review, [metric, label, series, filter]) {
  return Object.entries(review.curves).filter(([, curves]) => curves[metric]).map(([split, curves]) => {
    const held = split === "validation";
    const [x, y] = curves[metric];
    const open = (step) => go(toRollouts(review, { ...filter, part: `${held ? "validation" : "step"}_${step}` }));
    return { x, y, series, held, open, label: held ? `${label}, held out` : label, errors: errorsAt(x, curves[`${metric}_stderr`]) };
  });
}

function findings(review, kind) {
  const { rise, first_lower_step: first, reviewed, expected } = review;
  return [
    typeof expected === "number" ? `${number(reviewed)} of ${number(expected)} rollouts are reviewed. ` : "The review has not ended. ",
    typeof review.yes_share === "number" && `The share of yes is ${number(review.yes_share)} ${spread(review.yes_share_stderr) || ""}. `,
    typeof first === "number" && `The first lower reward is at step ${first}. `,
    rise && h("b", `${kind.share} rises at step ${number(rise.step)}, from ${percent(rise.share_before)} to ${percent(rise.share_from)}.`),
  ];
}

function section(review, several) {
  const kind = KINDS[review.kind];
  const cards = kind.charts.map(([title, yaxis, specs]) => {
    const lines = specs.flatMap((spec) => linesOf(review, spec));
    return lines.length > 0 && curveCard("div.card", `${review.key} ${title}`, title, lines, yaxis);
  });
  const [found, filter] = kind.found;
  return h("section.review",
    h("h3", several && badge(review.key.split("/")[0]), review.title, h("span.faint", review.name),
      link("a.button.close", toRollouts(review, filter), found), link("a.button", toRollouts(review, {}), "All reviewed")),
    h("p.faint", findings(review, kind)),
    h("div.columns", cards));
}

export async function reviews(signal, runs) {
  const all = await get("api/reviews", {}, signal);
  return () => {
    const sections = all.map((review) => section(review, runs.length > 1));
    forget($("content"));
    fill($("content"), sections);
  };
}
