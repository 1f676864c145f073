// A rollout's video, and beside it what the episode has earned up to the moment that is shown.
import { fill, h, list, number, set } from "./dom.js";

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** The return as a staircase over the video's time. A click on it moves the video there. */
function earnings(player, given) {
  const seconds = list(given?.seconds), rewards = list(given?.rewards), end = seconds.at(-1);
  if (!(end > 0) || seconds.length !== rewards.length || ![...seconds, ...rewards].every(Number.isFinite)) return null;
  let sum = 0;
  const returns = rewards.map((reward) => (sum += reward));
  const low = returns.reduce((a, b) => Math.min(a, b), 0), high = returns.reduce((a, b) => Math.max(a, b), 0);
  const x = (time) => (100 * Math.min(time, end)) / end, y = (value) => 100 - (100 * (value - low)) / (high - low || 1);
  const cursor = shape("line", { y1: 0, y2: 100 }), reading = h("figcaption");
  const chart = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "The return over time" });
  chart.append(shape("path", { d: `M0 ${y(0)}${returns.map((value, n) => `H${x(seconds[n])}V${y(value)}`).join("")}` }), cursor);
  chart.onclick = ({ clientX }) => {
    const { left, width } = chart.getBoundingClientRect();
    player.pause();
    player.currentTime = (end * (clientX - left)) / width;
  };
  player.ontimeupdate = () => {
    // The times are rounded to milliseconds.
    const at = seconds.findLastIndex((time) => time <= player.currentTime + 1e-3);
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(player.currentTime));
    fill(reading, `Reward ${number(rewards[at] ?? 0)} · return ${number(returns[at] ?? 0)} of ${number(sum)}`);
  };
  player.ontimeupdate();
  return h("figure.earnings", chart, reading);
}

export function video(facts, run) {
  if (facts.video_problem) return h("p.faint", facts.video_problem);
  const holder = h("div.film");
  // From a blob, because the browser can then seek without asking for ranges.
  fetch(`api/video?${new URLSearchParams({ run, id: facts.id })}`).then(async (reply) => {
    if (!reply.ok) return fill(holder, h("p.faint", (await reply.json()).error.message));
    const blob = await reply.blob(), src = URL.createObjectURL(blob);
    if (blob.type === "image/gif") return fill(holder, set(h("img"), { src }));
    const player = set(h("video"), { src, controls: true, loop: true, muted: true, autoplay: true });
    fill(holder, player, earnings(player, facts.row.video_rewards));
  });
  return holder;
}
