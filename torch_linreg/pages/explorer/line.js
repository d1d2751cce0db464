// The cost of a line over all rows, exactly, from a feature's means, variance and best slope.

const SCALES = {
  raw: () => ({ shift: 0, unit: 1 }),
  centred: ({ mean }) => ({ shift: mean, unit: 1 }),
  standardised: ({ mean, variance }) => ({ shift: mean, unit: Math.sqrt(variance) }),
};

// The feature as the descent sees it, x = (given − shift) / unit, with the best w and b for that.
function scaled(given, scale) {
  const { shift, unit } = SCALES[scale](given);
  const mean = (given.mean - shift) / unit, w = given.w * unit;
  const feature = { ...given, given, scale, shift, unit, mean, w, b: given.targetMean - w * mean };
  feature.variance = given.variance / unit ** 2;
  feature.pool = given.pool.flatMap((x, i) => (x === null ? [] : [{ x: (x - shift) / unit, y: DATA.pool[i] }]));
  feature.reach = reachOf(feature);
  return feature;
}

// How far either side of the minimum is on show, which takes in w = b = 0.
function reachOf({ scale, w, b, mean, variance, targetMean, targetVariance }) {
  const spread = Math.sqrt(targetVariance) || Math.abs(targetMean) || 1;
  const across = Math.max(1.6 * Math.abs(w), spread / Math.sqrt(variance));
  const up = Math.max(1.3 * Math.abs(b), 0.6 * across * Math.abs(mean), 2 * spread);
  return { w: scale === "standardised" ? up : across, b: up }; // so that a round bowl looks round
}

function point(feature, w, b) {
  const offset = w * feature.mean + b - feature.targetMean; // the mean residual
  const tilt = w - feature.w;
  return {
    w,
    b,
    cost: (offset ** 2 + feature.variance * tilt ** 2) / 2 + feature.cost,
    dw: feature.mean * offset + feature.variance * tilt,
    db: offset,
  };
}

const predicted = ({ shift, unit }, { w, b }, given) => (w * (given - shift)) / unit + b;

// The eigenvalues of the Hessian [[E x², E x], [E x, 1]], whose determinant is the variance; and
// the direction of the first.
function curvatures({ mean, variance }) {
  const square = variance + mean ** 2;
  const steepest = (square + 1 + Math.hypot(square - 1, 2 * mean)) / 2;
  const angle = Math.atan2(2 * mean, square - 1) / 2;
  return { steepest, flattest: variance / steepest, across: { w: Math.cos(angle), b: Math.sin(angle) } };
}

// The cost at the highest corner of what is on show.
function highest(feature) {
  const { w, b, reach } = feature;
  return Math.max(...[-1, 1].map((side) => point(feature, w + reach.w, b + side * reach.b).cost));
}
