// The explorer's state and controls.

const MAX_STEPS = 200000;
const RATES = { "Too small": 0.08, Good: 0.7, Overshooting: 1.8, Diverging: 2.1 }; // over the curvature
const $ = (id) => document.getElementById(id);
const rounded = (value, digits = 6) => Number(value.toPrecision(digits));
const written = (value, digits = 6) => {
  const size = Math.abs(value), far = size >= 1e15 || (size > 0 && size < 1e-4);
  return (far ? rounded(value, digits).toExponential() : String(rounded(value, digits))).replace(/^-/, "−");
};

let chosen, feature, land, limit, rate, path, playing = false, drawing = false;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function show(id, value) {
  $(id).textContent = Number.isFinite(value) ? written(value, Math.abs(value) < 1e6 ? 8 : 12) : "–";
  $(id).dataset.value = value;
}

function name(role, text) {
  for (const place of document.querySelectorAll(`[data-name=${role}]`)) place.textContent = text;
}

function choose(index) {
  const given = DATA.features[(chosen = index)];
  const centred = { name: `${given.name} − ${written(given.mean, 10)}`, mean: 0, shift: given.mean, b: DATA.mean, x: given.x.map((x) => x - given.mean) };
  feature = { ...given, shift: 0, ...($("centre").checked ? centred : {}) };
  land = landscape(feature);
  limit = 2 / curvatures(feature).steepest;
  rate = rounded(0.06 * limit, 1);
  [...$("features").children].forEach((button, i) => button.setAttribute("aria-pressed", i === index));
  name("feature", given.name);
  for (const key of ["w", "b"]) [$(`${key}-slider`).min, $(`${key}-slider`).max] = land[key];
  $("limit").textContent = written(limit, 4);
  $("new-x").value = rounded(given.mean, 6 + Math.max(0, Math.min(9, Math.floor(Math.log10(Math.abs(given.mean) / Math.sqrt(given.variance))))));
  showFourRates();
  showWhitening();
  restart(0, 0);
}

function showFourRates() {
  const curvature = curvatures(feature).weightOnly;
  const first = point(feature, 0, 0).dw ? 0 : land.w[0];
  Object.values(RATES).forEach((multiple, i) => {
    const [, note, plot] = $("rates").children[i].children, alpha = multiple / curvature;
    note.textContent = `α = ${written(alpha, 3)}`;
    note.dataset.value = alpha;
    drawWeightOnly(plot, feature, repeat(8, point(feature, first, 0), (p) => step(feature, { ...p, db: 0 }, alpha)));
  });
}

function showWhitening() {
  const { steepest, flattest } = curvatures(feature), start = point(feature, 0, 0);
  const alpha = 1.9 / (steepest + flattest);
  const needed = Math.ceil(Math.log(1e-6) / Math.max(Math.log1p(-Math.min(alpha * flattest, 1)), Math.log(0.9)));
  $("raw-note").textContent =
    `The valley is ${written(steepest / flattest, 3)} times steeper across than along. Here are 100 steps ` +
    `near the stable limit. Six correct digits would take about ${written(needed, 2)} steps.`;
  drawMap("raw", feature, land, repeat(100, start, (p) => step(feature, p, alpha)));
  drawWhitened(feature, start);
}

function restart(w, b) {
  path = [point(feature, w, b)];
  playing = false;
  refresh();
}

const runaway = () => !(path.at(-1).cost < 1e12 * Math.max(land.top, path[0].cost));
const arrived = ({ w, b }) => Math.abs(w - feature.w) < 1e-8 * (land.w[1] - land.w[0]) && Math.abs(b - feature.b) < 1e-8 * (land.b[1] - land.b[0]);

function advance(count) {
  for (; count && !runaway() && path.length <= MAX_STEPS; count--) path.push(step(feature, path.at(-1), rate));
  if (count || arrived(path.at(-1))) playing = false;
  refresh();
}

function status() {
  const now = path.at(-1), rising = path.length > 1 && now.cost > path.at(-2).cost;
  if (runaway()) return ["Diverged. Press Reset, and choose a rate below the red mark.", true];
  if (rate > limit) return [rising ? "Diverging: each step overshoots by more than the last." : "This rate is above the stable limit.", true];
  if (arrived(now)) return ["Converged: both gradients are about zero.", false];
  if (path.length > MAX_STEPS) return ["Still far to go, and this page stops here. Part 4 shows why.", false];
  if (Math.abs(feature.mean) > 20 * Math.sqrt(feature.variance)) return ["This feature is far from zero, so the valley is very narrow. Try subtracting its mean, above.", false];
  return [`The best line has w = ${written(feature.w)}, b = ${written(feature.b)} and cost ${written(feature.cost)}.`, false];
}

// Numbers change at once; pictures at most once a frame.
function refresh() {
  const now = path.at(-1), next = step(feature, now, rate), [message, bad] = status();
  for (const [id, value] of [["w", now.w], ["b", now.b], ["rate", rate]]) {
    if (document.activeElement !== $(id) || playing) $(id).value = rounded(value, 7);
    $(id).dataset.value = value;
    $(`${id}-slider`).value = id === "rate" ? Math.log10(rate / limit) : value;
    $(`${id}-slider`).setAttribute("aria-valuetext", written(value));
  }
  for (const key of ["cost", "dw", "db"]) show(key, now[key]);
  show("steps", path.length - 1);
  const x = $("new-x").valueAsNumber - feature.shift;
  show("prediction", now.w * x + now.b);
  show("best-prediction", feature.w * x + feature.b);
  const sum = (key) => `${key} ← ${written(now[key])} − ${written(rate, 3)} × (${written(now[`d${key}`])})\n  = ${written(next[key])}`;
  $("update").textContent = `${sum("w")}\n${sum("b")}`;
  if ($("status").textContent !== message) Object.assign($("status"), { textContent: message, className: bad ? "bad" : "" });
  $("play").textContent = playing ? "Pause" : "Play";
  if (!drawing) requestAnimationFrame(frame);
  drawing = true;
}

function frame() {
  drawing = false;
  drawLine(feature, path.at(-1));
  drawMap("contours", feature, land, path);
  drawCurve(feature, path);
  drawSurface(land, path);
  if (playing) advance(Number($("speed").value));
}

function onNumber(id, act) {
  $(id).addEventListener("input", () => Math.abs($(id).valueAsNumber) < 1e100 && act($(id).valueAsNumber));
}

function setRate(value) {
  if (value > 0) rate = Math.min(value, 1000 * limit);
  refresh();
}

for (const suffix of ["", "-slider"]) {
  onNumber(`w${suffix}`, (w) => restart(w, path.at(-1).b));
  onNumber(`b${suffix}`, (b) => restart(path.at(-1).w, b));
}
onNumber("rate", setRate);
onNumber("rate-slider", (exponent) => setRate(rounded(limit * 10 ** exponent, 3)));
$("rate").onchange = () => ($("rate").value = rate); // shows the rate in use, after one that cannot be
$("centre").onchange = () => choose(chosen);
$("new-x").oninput = refresh;
$("step").onclick = () => advance(1);
$("reset").onclick = () => restart(0, 0);
$("play").onclick = () => {
  playing = !playing;
  refresh();
};

name("target", DATA.target);
const count = (value) => value.toLocaleString("en");
$("rows").textContent =
  DATA.y.length < DATA.rows
    ? `The pictures show a random sample of ${count(DATA.y.length)} rows. Every cost and gradient is from all ${count(DATA.rows)}.`
    : `There are ${count(DATA.rows)} rows.`;
$("credit").textContent = DATA.credit;
for (const notice of DATA.notices) add($("notices"), "li", notice);
for (const title of Object.keys(RATES)) {
  const card = add($("rates"), "div", "", "card");
  add(card, "h3", title);
  add(card, "p");
  add(card, "div", "", "plot");
}
const thumbnails = DATA.features.map((candidate, index) => {
  const button = add($("features"), "button");
  add(button, "b", candidate.name);
  add(button, "span", `R² ${candidate.r2.toFixed(3)}`);
  button.onclick = () => choose(index);
  return add(button, "div", "", "plot");
});
thumbnails.forEach((plot, index) => drawThumbnail(plot, DATA.features[index]));
choose(0);
