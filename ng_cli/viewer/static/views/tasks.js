// Each task with the rewards of its samples.
import { score } from "../conversation.js";
import { $, fill, get, h } from "../dom.js";
import { query } from "../state.js";
import { kinds, rows, sortable, strip, taskLabel } from "../widgets.js";

const KINDS = {
  mixed: "rewards differ, so there is an advantage",
  "all pass": "the same reward, 1 or more",
  "none pass": "the same reward, below 1",
  "no score": "no sample was scored",
};

export async function tasks(signal) {
  const data = await get("api/tasks", query(), signal);
  return () => {
    fill($("summary"), kinds(data, KINDS), !!data.note && h("p.note", data.note));
    rows(data, [
      [sortable("Task", "task"), taskLabel],
      [sortable("Mean", "mean"), (row) => score({ reward: row.mean })],
      ["Samples", strip],
      ["Prompt", (row) => row.prompt, "wide"],
    ], (row) => ({ task: row.group }), "tasks");
  };
}
