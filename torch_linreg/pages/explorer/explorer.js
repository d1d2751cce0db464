// The explorer's state and controls.

const BATCHES = [1, 2, 4, 8, 16, 32, 128];
const DOUBLING = 600; // milliseconds, about, in which Play doubles the steps taken

let given; // the chosen feature, as the table has it
let run, land, stops, remedy;
let earlier = []; // the paths of runs before, each with its label and colour
let typing; // the box whose text is the reader's, and is not to be tidied yet
let playing = false, drawing = false, lastFrame = 0;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function show(id, value) {
  $(id).textContent = Number.isFinite(value) ? written(value, Math.abs(value) < 1e6 ? 8 : 12) : "–";
  $(id).dataset.value = value;
}

function name(role, text) {
  for (const place of document.querySelectorAll(`[data-name=${role}]`)) place.replaceChildren(...breakable(text));
}

// A name such as median_house_value or kind=b may go on to a new line after each sign.
function breakable(text) {
  return text.split(/(?<=[_=./])/).flatMap((part) => [part, document.createElement("wbr")]);
}

const isoDate = (days) => new Date(Math.round(days * DAY)).toISOString().slice(0, 16);

// Enough digits to place a value among the feature's own, however far from zero they are.
const digitsOf = ({ mean, variance }) => 6 + Math.max(0, Math.min(9, Math.floor(Math.log10(Math.abs(mean) / Math.sqrt(variance)))));

function choose(index) {
  given = DATA.features[index];
  [...$("features").children].forEach((button, i) => button.setAttribute("aria-pressed", i === index));
  name("feature", given.name);
  const pooled = given.pool.filter((x) => x !== null).length, sizes = BATCHES.filter((size) => size < pooled);
  $("batch").replaceChildren(new Option(`All ${counted(given.rows)}`, 0), ...sizes.map((size) => new Option(size)));
  $("rows").textContent = [
    `${given.name} is known in ${given.rows < DATA.rows ? `${counted(given.rows)} of the` : "all"} ${counted(DATA.rows)} rows, and its costs and gradients are from all of those.`,
    given.x.length < given.rows ? `The pictures show a sample of ${given.x.length}: the most extreme, and the rest at random.` : "",
    pooled < given.rows ? `Minibatches come from a random ${counted(pooled)}.` : "",
  ].join(" ");
  const hasTimes = given.isDate && !given.x.every(Number.isInteger);
  $("new-x").type = hasTimes ? "datetime-local" : given.isDate ? "date" : "number";
  $("new-x").value = given.isDate ? isoDate(given.mean).slice(0, hasTimes ? 16 : 10) : rounded(given.mean, digitsOf(given));
  const { rule = "plain", batch = 0 } = run?.settings ?? {};
  rescale(run?.feature.scale ?? "raw", { rule, batch: sizes.includes(batch) ? batch : 0 });
}

function rescale(scale, { rule, batch }) {
  const feature = scaled(given, scale);
  begin(new Run(feature, { rule, batch, rate: gentleRate(feature, rule) }, ZEROS));
}

function restart(start, changes = {}, play = false) {
  begin(new Run(run.feature, { ...run.settings, ...changes }, start), play);
}

// Put this run in place of the last, whose path stays on show if it is on the same contours.
function begin(next, play = false) {
  const { feature, settings } = next;
  if (feature !== run?.feature) showFeature(feature);
  else if (run.now.t) keepPath();
  [run, playing, remedy] = [next, play, undefined];
  const limit = stableBelow(feature, settings.rule);
  stops = {
    w: evenStops(feature.w, feature.reach.w),
    b: evenStops(feature.b, feature.reach.b),
    rate: rateStops(limit < Infinity ? limit : 50 * gentleRate(feature, settings.rule)),
  };
  for (const id in stops) Object.assign($(`${id}-slider`), stops[id].slider);
  $("mark").style.visibility = limit < Infinity ? "" : "hidden";
  $("limit").textContent = written(limit, 4);
  $("formula").textContent = RULES[settings.rule].formula;
  refresh();
}

function showFeature(feature) {
  [land, earlier] = [landscape(feature), []];
  const { scale, shift, unit } = feature, digits = digitsOf(given);
  const source = given.isDate ? `${given.name} in days since ${isoDate(shift).replace("T00:00", "").replace("T", " ")}` : given.name;
  const moved = shift && !given.isDate ? `${source} ${shift > 0 ? "−" : "+"} ${written(Math.abs(shift), digits)}` : source;
  $("scaled").textContent = `x = ${scale === "standardised" ? `(${moved}) / ${written(unit)}` : moved}`;
  name("scale", scale);
  showWhitening(feature, land);
  showFourRates(feature, (rate) => {
    restart(ZEROS, { rule: "plain", batch: 0, rate }, true);
    $("bench").scrollIntoView();
    $("play").focus({ preventScroll: true });
  });
}

function labelOf({ settings, rates, now }) {
  const [first, ...later] = rates.length ? rates : [settings.rate];
  const rate = written(first, 3) + (later.length ? ` to ${written(later.at(-1), 3)}` : "");
  const batch = settings.batch ? `, batches of ${settings.batch}` : "";
  return `${RULES[settings.rule].title}${batch}, α = ${rate}: ${counted(now.t)} step${now.t === 1 ? "" : "s"}`;
}

function keepPath() {
  earlier = earlier.slice(1 - EARLIER.length);
  const colour = EARLIER.find((colour) => !each(earlier, "colour").includes(colour));
  earlier.push({ path: thinned(run.path), label: labelOf(run), colour });
}

function setRate(rate) {
  if (rate > 0) run.setRate(Math.min(rate, 1000 * stops.rate.at(stops.rate.slider.max)));
  remedy = undefined;
  refresh();
}

function goTo(steps) {
  playing = false;
  run.goTo(steps);
  refresh();
}

// Numbers change at once; pictures at most once a frame.
function refresh() {
  const { feature, settings, now } = run;
  for (const [id, value] of [["w", now.w], ["b", now.b], ["rate", settings.rate]]) {
    if ($(id) !== typing) $(id).value = rounded(value, 7);
    $(id).dataset.value = value;
    $(`${id}-slider`).value = stops[id].position(value);
    $(`${id}-slider`).setAttribute("aria-valuetext", written(value));
  }
  $(`${feature.scale}-scale`).checked = true;
  for (const id of ["rule", "batch"]) $(id).value = settings[id];
  $("play").textContent = playing ? "Pause" : run.over && now.t ? "Again" : "Play";
  showNumbers();
  showStatus();
  redraw();
}

function showNumbers() {
  const { feature, settings, now, next } = run;
  for (const key of ["cost", "dw", "db"]) show(key, now[key]);
  show("steps", now.t);
  $("now").textContent = `Step ${counted(now.t)}, cost ${written(now.cost)}`;
  const x = $("new-x").valueAsNumber / (given.isDate ? DAY : 1);
  show("prediction", predicted(feature, now, x));
  show("best-prediction", predicted(feature, feature, x));
  show("slope", now.w / feature.unit);
  show("best-slope", given.w);
  const sum = (key, { direction }) => `${key} ← ${written(now[key])} − ${written(settings.rate, 3)} × (${written(direction)})\n  = ${written(next[key])}`;
  const batch = settings.batch ? "With the gradient of the next batch alone:\n" : "";
  $("update").textContent = `${batch}${sum("w", next.ofW)}\n${sum("b", next.ofB)}`;
}

function showStatus() {
  const { message, bad, fixable } = statusOf(run);
  if ($("status").textContent !== message) Object.assign($("status"), { textContent: message, className: bad ? "bad" : "" });
  if (fixable) remedy ??= remedyFor(run, given);
  Object.assign($("remedy"), { hidden: !fixable, textContent: remedy?.words });
}

function redraw() {
  if (!drawing) requestAnimationFrame(frame);
  drawing = true;
}

function frame(time) {
  const { feature, path, now } = run;
  drawing = false;
  drawLine(feature, now);
  drawMap("contours", feature, land, path, earlier);
  drawCurve(feature, path, earlier);
  drawSurface(feature, path);
  $("paths").replaceChildren();
  for (const { label, colour } of [{ label: labelOf(run), colour: amber }, ...earlier.toReversed()]) {
    add($("paths"), "li", label).style.setProperty("--colour", colour);
  }
  $("forget").hidden = !earlier.length;
  if (playing) playOn(time - lastFrame);
  lastFrame = time;
}

// At "Auto" the steps come one by one and then ever faster, in much the same time on any machine.
function playOn(elapsed) {
  const { t } = run.now, steps = Number($("speed").value) || Math.ceil((t + 1) * Math.min(elapsed / DOUBLING, 0.5));
  run.goTo(Math.min(t + steps, run.arrival));
  playing = !run.over;
  refresh();
}

function control(id, act) {
  const box = $(id), slider = $(`${id}-slider`);
  slider.oninput = () => act(stops[id].read(slider.valueAsNumber));
  box.oninput = () => {
    typing = box;
    if (Math.abs(box.valueAsNumber) < 1e100) act(box.valueAsNumber);
  };
  box.onblur = () => {
    typing = undefined;
    refresh();
  };
  box.onkeydown = (event) => {
    const way = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!way) return;
    event.preventDefault();
    typing = undefined;
    act(stops[id].at(nextStop(stops[id], Number(box.dataset.value), way)));
  };
}

control("w", (w) => restart({ w, b: run.now.b }));
control("b", (b) => restart({ w: run.now.w, b }));
control("rate", setRate);
$("scales").onchange = (event) => rescale(event.target.value, run.settings);
$("batch").onchange = () => restart(run.path[0], { batch: Number($("batch").value) });
$("rule").onchange = () => {
  const rule = $("rule").value, sameUnits = rule !== "adam" && run.settings.rule !== "adam";
  restart(run.path[0], { rule, rate: sameUnits ? run.settings.rate : gentleRate(run.feature, rule) });
};
$("new-x").oninput = showNumbers;
$("step").onclick = () => goTo(run.now.t + 1);
$("back").onclick = () => goTo(run.now.t - 1);
$("reset").onclick = () => restart(ZEROS);
$("until").max = MAX_STEPS;
$("run-to").onsubmit = (event) => {
  event.preventDefault();
  if (run.rates.some((rate) => rate !== run.settings.rate)) restart(run.path[0]);
  goTo($("until").valueAsNumber);
};
$("play").onclick = () => {
  if (run.over) return restart(run.path[0], {}, true);
  playing = !playing;
  refresh();
};
$("remedy").onclick = () => {
  begin(remedy.make(), true);
  $("play").focus();
};
$("forget").onclick = () => {
  earlier = [];
  redraw();
};
letTheSurfaceTurn(redraw);
addEventListener("resize", redraw);

name("target", DATA.target);
$("credit").textContent = DATA.credit;
for (const notice of DATA.notices) add($("notices"), "li", notice);
for (const [rule, { title }] of Object.entries(RULES)) $("rule").add(new Option(title, rule));
for (const title of Object.keys(RATES)) {
  const card = add($("rates"), "div", "", "card");
  add(card, "h3", title);
  add(card, "p");
  add(card, "div", "", "plot");
  add(card, "button", "Try it in part 2").setAttribute("aria-label", `Try the rate “${title}” in part 2`);
}
const thumbnails = DATA.features.map((candidate, index) => {
  const button = add($("features"), "button");
  add(button, "b").append(...breakable(candidate.name));
  add(button, "span", `R² ${candidate.r2.toFixed(3)}` + (candidate.rows < DATA.rows ? `, ${counted(candidate.rows)} rows` : ""));
  button.onclick = () => choose(index);
  return add(button, "div", "", "plot");
});
thumbnails.forEach((plot, index) => drawThumbnail(plot, DATA.features[index]));
choose(0);
