// What to say of a run, and what change would let it finish.

// Small enough to watch. Adam moves w and b by about its rate, whatever the curvature.
function gentleRate(feature, rule) {
  if (rule === "adam") return rounded(0.02 * Math.max(feature.reach.w, feature.reach.b), 1);
  return rounded(0.06 * stableBelow(feature, "plain"), 1);
}

// The message, whether it is of trouble, and whether other settings would do better.
function statusOf(run) {
  const { feature, settings, now, ending, over } = run;
  const trouble = (message) => ({ message, bad: true, fixable: true });
  const best = `w = ${written(feature.w)}, b = ${written(feature.b)} and cost ${written(feature.cost)}`;
  if (run.diverged) return trouble(`Diverged at step ${counted(now.t)}. ${whyItDiverges(run, now.rate)}`);
  switch (ending.kind) {
    case "unstable":
      return trouble(`This cannot settle. ${aboveTheLimit(run, settings.rate)}`);
    case "diverges":
      return trouble(`This will diverge at step ${counted(ending.t)}. ${whyItDiverges(run, settings.rate)}`);
    case "crawls":
      return trouble(`This cannot reach the best line in ${counted(MAX_STEPS)} steps. ${whyItCrawls(run)}`);
    case "arrives":
      if (over) return { message: `Converged: both gradients are about zero, at ${best}.` };
      return { message: `This reaches the best line at step ${counted(ending.t)}, with ${best}.` };
    case "wanders": {
      if (!over) return { message: `Each batch pulls its own way, so the path is noisy. The best line has ${best}.` };
      const costs = `The cost is ${written(now.cost, 4)}, and the least is ${written(feature.cost, 4)}.`;
      return { message: `Minibatches keep it wandering: less so at a smaller rate, or with more rows. ${costs}`, fixable: true };
    }
  }
}

function aboveTheLimit({ feature, settings }, rate) {
  const limit = stableBelow(feature, settings.rule);
  if (rate === limit) return "The rate is at the stable limit, so each step overshoots as far as the last.";
  return `The rate ${written(rate)} is above the stable limit of ${written(limit, 4)}, so each step overshoots by more than the last.`;
}

function whyItDiverges(run, rate) {
  const { feature, settings } = run;
  if (rate >= stableBelow(feature, settings.rule)) return aboveTheLimit(run, rate);
  if (settings.rule === "adam") return "Adam moves w and b by about the rate at each step, and that is far wider than the valley.";
  if (settings.batch) return "The rate suits all the rows together, but the cost of a few rows can be much steeper.";
  return "So near the limit, each swing adds to the last for a long time.";
}

function whyItCrawls({ feature, settings }) {
  const { steepest, flattest } = curvatures(feature), ratio = steepest / flattest;
  if (ratio > 1000) return `The valley is ${written(ratio, 2)} times steeper across than along, so no one rate suits both ways.`;
  return settings.rate < gentleRate(feature, settings.rule) ? "The rate is too small." : "At this rate it swings from side to side, and hardly settles.";
}

// The least change that lets it finish, as a new run with words for it.
function remedyFor(run) {
  const { feature, settings, path: [start] } = run, { rule } = settings;
  const gently = (on, rule, from) => new Run(on, { rule, rate: gentleRate(on, rule), batch: 0 }, from);
  const standard = () => scaled(feature.given, "standardised");
  const options = [
    ...(settings.batch ? [["Use all the rows, and play", () => new Run(feature, { ...settings, batch: 0 }, start)]] : []),
    [`Set the rate to ${written(gentleRate(feature, rule))}, and play`, () => gently(feature, rule, start)],
    ["Standardise, and play", () => gently(standard(), rule, ZEROS)],
    ["Standardise, and play plain steps", () => gently(standard(), "plain", ZEROS)],
  ];
  const [words, make] = options.find(([, make]) => make().ending.kind === "arrives") ?? options.at(-1);
  return { words, make };
}
