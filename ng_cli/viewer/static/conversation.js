// One rollout's parts. A row may have any shape, so nothing here trusts a type.
import { asText, duration, fill, h, isObject, list, number, set, swatch, tone } from "./dom.js";
import { state } from "./state.js";

const FOLD_CHARS = 2500, STEP_CHARS = 200_000, STEP_TOKENS = 5000;
const SHOWN_ELSEWHERE = ["responses_create_params", "response", "termination", "agent_ref", "episode", "video_rewards"];
SHOWN_ELSEWHERE.push("_ng_task_index", "_ng_rollout_index", "_ng_timings", "_ng_verdict_fields", "_ng_review_key", "verify_only");

/** Show the first of many things, and more at each click. */
function folded(element, length, first, step, unit, render) {
  const show = (count) => {
    const more = count < length && set(h("button.more", `Show more (${number(length - count)} ${unit} left)`), { onclick: () => show(count + step) });
    return fill(element, render(count), more);
  };
  return show(length < first * 1.2 ? length : first);
}

/** Text, with what was searched for marked. A match beyond the fold moves the fold. */
export function text(value, selector = "div.text", first = FOLD_CHARS) {
  const whole = asText(value), sought = state().q;
  const pattern = sought && new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const marked = (part) => (pattern ? part.split(pattern).map((piece, n) => (n % 2 ? h("mark", piece) : piece)) : part);
  const reach = Math.max(first, pattern ? Math.min(whole.search(pattern) + 200, STEP_CHARS) : 0);
  return folded(h(selector), whole.length, reach, STEP_CHARS, "characters", (count) => marked(whole.slice(0, count)));
}

export function fields(entries) {
  const value = (given) => {
    const line = typeof given === "string" ? given : JSON.stringify(given);
    return typeof given === "string" ? text(given, "dd.text", 600) : text(line.length < 60 ? line : given, "dd.text.code", 600);
  };
  const flat = entries.flatMap(([name, given]) =>
    ["metrics", "rewards"].includes(name) && isObject(given) ? Object.entries(given).map(([key, each]) => [`${name}.${key}`, each]) : [[name, given]]);
  return h("dl.fields", flat.map(([name, given]) => [h("dt", name), value(given)]));
}

/** A tool's arguments or result as fields where that loses nothing, so that code and logs keep their lines. */
function payload(given) {
  try {
    const parsed = typeof given === "string" && !/\d{16}/.test(given) ? JSON.parse(given) : given;
    if (isObject(parsed) && Object.keys(parsed).length) return fields(Object.entries(parsed));
  } catch {
    // Not JSON, so it is shown as it was written.
  }
  return text(given, "div.text.code");
}

const pictureIn = (part) => [part?.image_url?.url, part?.image_url].find((source) => typeof source === "string");

/** A picture at a web address is shown as that address, and never fetched. */
function content(given) {
  if (!Array.isArray(given)) return given == null || given === "" ? h("div.faint", "(empty)") : text(given);
  return given.map((part) => {
    const source = pictureIn(part);
    if (/^data:image\/(png|jpeg|gif|webp|bmp);base64,/i.test(source)) return set(h("img.picture"), { src: source, alt: "A picture" });
    return content(part?.text ?? part?.refusal ?? asText(part));
  });
}

const turn = (kind, title, ...body) => h(`div.turn.${kind}`, h("div.who", title), h("div.said", body));

function turns(items) {
  // Chat Completions keeps calls inside a message, and gives results a role.
  items = items.flatMap((item) => {
    if (item?.role === "tool") return [{ type: "function_call_output", call_id: item.tool_call_id, output: item.content }];
    const calls = list(item?.tool_calls).map((call) => ({ ...call?.function, type: "function_call", call_id: call?.id }));
    const thought = item?.reasoning_content ? [{ type: "reasoning", content: [item.reasoning_content] }] : [];
    return [...thought, ...(calls.length && !item.content ? [] : [item]), ...calls];
  });
  const waiting = new Map();
  return items.map((item) => {
    if (item?.type === "function_call") {
      const call = turn("tool", "Tool", h("div.call", h("b.code", item.name), payload(item.arguments)));
      waiting.set(item.call_id, call.lastChild);
      return call;
    }
    if (item?.type === "function_call_output") {
      const shown = list(item.output).some(pictureIn) ? content(item.output) : payload(item.output);
      const result = h("div.result", shown), call = waiting.get(item.call_id);
      return waiting.delete(item.call_id) ? void call.append(result) : turn("tool", "Result", result);
    }
    if (item?.type === "reasoning") return turn("reasoning", "Reasoning", content([...list(item.summary), ...list(item.content)]));
    if (typeof item?.role === "string") return turn(["user", "assistant"].includes(item.role) ? item.role : "system", item.role, content(item.content));
    return turn("system", item?.type ?? "Item", text(item, "div.text.code"));
  });
}

export function asked(row) {
  const params = row.responses_create_params, given = params?.input ?? row.messages ?? row.prompt ?? row.question ?? [];
  const items = Array.isArray(given) ? given : [{ role: "user", content: given }];
  return turns([...(params?.instructions ? [{ role: "system", content: params.instructions }] : []), ...items]);
}

export function answered({ response }) {
  if (Array.isArray(response?.output)) return turns(response.output);
  return response == null ? [] : turns([{ role: "assistant", content: response }]);
}

/** Fields that follow the response or are listed as the verdict's came from the verifier, and the others from the task. */
export function extras(row, failed) {
  const names = Object.keys(row), split = names.findIndex((name) => name === "response" || name === "reward");
  const params = row.responses_create_params, said = params ? list(params.input).map((item) => item?.content) : [row.messages, row.prompt];
  const repeats = (name) => ["prompt", "question", "problem", "messages"].includes(name) && said.includes(row[name]);
  const elsewhere = [...SHOWN_ELSEWHERE, failed && "error", typeof row.reward === "number" && "reward"];
  const shown = (name) => !elsewhere.includes(name) && !inner(row[name]).length && !repeats(name);
  const of = (some) => some.filter(shown).map((name) => [name, row[name]]);
  const isVerifiers = (name, n) => (split >= 0 && n >= split) || list(row._ng_verdict_fields).includes(name);
  return { task: of(names.filter((name, n) => !isVerifiers(name, n))), verifier: of(names.filter(isVerifiers)) };
}

/** The rollouts inside a rollout, such as a judge's solvers. */
export const inner = (value) => (list(value).every((each) => Array.isArray(each?.response?.output)) ? list(value) : []);

export function score({ reward, failure }) {
  if (failure || typeof reward !== "number") return h("span.pill.failed", failure ? "failed" : "–");
  return set(h(`span.pill.${tone(reward)}`, number(reward)), { title: String(reward), "--reward": reward });
}

export function fault({ failure, row }) {
  const where = row.error?.server ? [" in ", row.error.server] : null, message = row.error?.message ?? row.error ?? row.failure_reason;
  return !!failure && h("div.fault", h("b", failure, where), text(message), h("small", "A failure has no reward, and enters no mean."));
}

export function timings(given) {
  if (typeof given?.seconds !== "number") return null;
  const parts = Object.entries(isObject(given.waited) ? given.waited : {}).filter(([, seconds]) => typeof seconds === "number");
  const rest = given.seconds - parts.reduce((sum, [, seconds]) => sum + seconds, 0);
  if (rest > 0) parts.push(["the rest", rest]);
  return [
    h("div.stack", parts.map(([, seconds], n) => set(swatch(n), { "--share": (1000 * seconds) / given.seconds }))),
    h("div.legend", parts.map(([name, seconds], n) => h("span", swatch(n), name, h("b", duration(seconds))))),
  ];
}

function sequence(given) {
  const ids = list(given?.ids), mask = list(given?.loss_mask), logprobs = list(given?.logprobs), texts = list(given?.texts);
  const learnt = ids.map((_, n) => n).filter((n) => mask[n]), mean = learnt.reduce((sum, n) => sum + logprobs[n], 0) / learnt.length;
  const token = (id, n) => {
    const shown = texts.length ? asText(texts[n]).replaceAll("\n", "↵\n") : `${asText(id)} `, p = Math.exp(logprobs[n]);
    const detail = mask[n] ? `log-prob ${number(logprobs[n])} (p = ${number(p)}), weights ${given.versions?.[n]}` : "no loss";
    return set(h(mask[n] ? "span.loss" : "span", shown), { title: `position ${n}, id ${asText(id)}, ${detail}`, "--doubt": 1 - p || 0 });
  };
  return [
    h("p.faint", `${number(learnt.length)} of ${number(ids.length)} tokens carry loss`, learnt.length > 0 && `; their mean log-prob is ${number(mean)}`,
      !texts.length && ". These are ids; +viewer.tokenizer=MODEL shows them as text."),
    folded(h("div.tokens.code"), ids.length, STEP_TOKENS, STEP_TOKENS, "tokens", (count) => ids.slice(0, count).map(token)),
  ];
}

/** A simulator's arrays are a safetensors file in Base64: its header's length, then their types and shapes as JSON. */
function transitions({ arrays, bulk, ...rest }) {
  try {
    const bytes = atob(arrays), length = [0, 1, 2].reduce((sum, n) => sum + bytes.charCodeAt(n) * 256 ** n, 0);
    const shapes = Object.entries(JSON.parse(bytes.slice(8, 8 + length))).filter(([, array]) => array.shape);
    const line = (note) => ([name, { dtype, shape }]) => [name, `${dtype} [${shape.join(" × ")}]${note}`];
    return fields([...Object.entries(rest), ...shapes.map(line("")), ...Object.entries(bulk?.arrays ?? {}).map(line(", not saved"))]);
  } catch {
    return fields(Object.entries({ ...rest, arrays }).filter(([, value]) => value !== undefined));
  }
}

const byTurn = (title, values) => Array.isArray(values) && h("span.faint", `${title} ${values.map((value) => number(value)).join(", ")}`);

export function trajectories(row) {
  return list(row.episode?.trajectories).filter(isObject).map(({ role, reward, turn_rewards: each, advantages, payload: held }) => [
    h("h3", role, score({ reward }), byTurn("turn rewards", each), byTurn("advantages", advantages)),
    Array.isArray(held?.sequences) ? held.sequences.map(sequence)
      : isObject(held) ? transitions(held) : h("p.faint", "The model gave no token ids."),
  ]);
}
