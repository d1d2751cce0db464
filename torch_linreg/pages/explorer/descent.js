// The cost of a line over all rows, exactly, from a feature's mean, variance and best line.

function point(feature, w, b) {
  const offset = w * feature.mean + b - DATA.mean; // the mean residual
  const tilt = w - feature.w;
  return {
    w,
    b,
    cost: (offset ** 2 + feature.variance * tilt ** 2) / 2 + feature.cost,
    dw: feature.mean * offset + feature.variance * tilt,
    db: offset,
  };
}

function step(feature, { w, b, dw, db }, rate) {
  return point(feature, w - rate * dw, b - rate * db);
}

function repeat(times, start, next) {
  const path = [start];
  while (path.length <= times) path.push(next(path.at(-1)));
  return path;
}

// The eigenvalues of the Hessian [[E x², E x], [E x, 1]], whose determinant is the variance.
function curvatures({ mean, variance }) {
  const square = variance + mean ** 2;
  const steepest = (square + 1 + Math.hypot(square - 1, 2 * mean)) / 2;
  return { steepest, flattest: variance / steepest, weightOnly: square };
}
