// One step of descent, by each of the rules in steps.py.

const ZEROS = { w: 0, b: 0 };
const MOMENTUM = 0.9, BETAS = [0.9, 0.999], EPSILON = 1e-8;

// A rule's `update` takes a parameter's gradient g, what it remembered of that parameter, and the
// step's number t. The parameter moves by −α times the `direction` that it returns.
// `limit` is the most that α times the curvature may be.
const RULES = {
  plain: {
    title: "Plain",
    formula: "θ ← θ − α·g, for the gradient g.",
    limit: 2,
    update: (g) => ({ direction: g }),
  },
  momentum: {
    title: "Momentum",
    formula: `v ← ${MOMENTUM}·v + g for the gradient g, then θ ← θ − α·v.`,
    limit: 2 * (1 + MOMENTUM),
    update: (g, { direction = 0 }) => ({ direction: MOMENTUM * direction + g }),
  },
  adam: {
    title: "Adam",
    formula: "θ ← θ − α·m/√s, for running means m of the gradient and s of its square.",
    limit: Infinity,
    update(g, { m = 0, s = 0 }, t) {
      m = BETAS[0] * m + (1 - BETAS[0]) * g;
      s = BETAS[1] * s + (1 - BETAS[1]) * g ** 2;
      return { m, s, direction: m / (1 - BETAS[0] ** t) / (Math.sqrt(s / (1 - BETAS[1] ** t)) + EPSILON) };
    },
  },
};

const stableBelow = (feature, rule) => rounded(RULES[rule].limit / curvatures(feature).steepest, 14);
const starting = (feature, w, b) => ({ ...point(feature, w, b), t: 0, ofW: {}, ofB: {} });

// On these rows, or else on all.
function step(feature, now, { rule, rate }, rows) {
  const { dw, db } = rows ? gradientOn(rows, now) : now;
  const t = now.t + 1, ofW = RULES[rule].update(dw, now.ofW, t), ofB = RULES[rule].update(db, now.ofB, t);
  const next = point(feature, now.w - rate * ofW.direction, now.b - rate * ofB.direction);
  return { w: next.w, b: next.b, cost: next.cost, dw: next.dw, db: next.db, t, rate, ofW, ofB };
}

function gradientOn(rows, { w, b }) {
  let dw = 0, db = 0;
  for (const { x, y } of rows) {
    const residual = w * x + b - y;
    dw += residual * x;
    db += residual;
  }
  return { dw: dw / rows.length, db: db / rows.length };
}

function plainSteps(feature, start, rate, count) {
  const path = [starting(feature, start.w, start.b)];
  while (path.length <= count) path.push(step(feature, path.at(-1), { rule: "plain", rate }));
  return path;
}
