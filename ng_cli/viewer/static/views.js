// The views that these runs have. Each `load` asks for its data, and returns a function that draws it, so that a late
// answer can be dropped.
import { compare } from "./views/compare.js";
import { reviews } from "./views/reviews.js";
import { rollouts } from "./views/rollouts.js";
import { run } from "./views/run.js";
import { overview } from "./views/runs.js";
import { tasks } from "./views/tasks.js";
import { training } from "./views/training.js";

const SEARCH = "Search prompts, replies, tool calls and verifier fields";

/** The first is the one that the page opens with. Those that are `shared` show no single run. */
export function viewsOf(runs) {
  const all = { runs: { title: "Runs", load: overview, shared: true } };
  const comparison = { compare: { title: "Compare", load: compare, search: SEARCH, shared: true } };
  const isExperiment = runs.length > 2 || runs.some((each) => each.status);
  return {
    ...(isExperiment && all),
    ...(runs.length > 1 && comparison),
    ...(runs.some((each) => each.training) && { training: { title: "Training", load: training, search: "Find a metric" } }),
    ...(runs.some((each) => each.reviews) && { reviews: { title: "Reviews", load: reviews, shared: true } }),
    // A training run can be compared with itself at another step.
    ...(runs[0].training && comparison),
    rollouts: { title: "Rollouts", load: rollouts, search: SEARCH },
    tasks: { title: "Tasks", load: tasks, search: SEARCH },
    run: { title: "Run", load: run },
    ...(runs.length > 1 && all),
  };
}
