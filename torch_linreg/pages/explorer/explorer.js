// The explorer's state and controls.

const BATCHES = [1, 2, 4, 8, 16, 32, 128];
const DOUBLING = 600; // milliseconds, about, in which Play doubles the steps taken

let run, land, stops;
let earlier = []; // the paths of runs before, each with its label and colour
let typing; // the box whose text is the reader's, and is not to be tidied yet
let playing = false, drawing = false, lastFrame = 0;

function choose(index) {
  const given = DATA.features[index];
  [...$("features").children].forEach((button, i) => button.setAttribute("aria-pressed", i === index));
  const pooled = given.pool.filter((x) => x !== null).length, sizes = BATCHES.filter((size) => size < pooled);
  $("batch").replaceChildren(new Option(`All ${counted(given.rows)}`, 0), ...sizes.map((size) => new Option(size)));
  showRows(given, pooled);
  const { rule = "plain", batch = 0 } = run?.settings ?? {};
  start(scaled(given, run?.feature.scale ?? "raw"), { rule, batch: sizes.includes(batch) ? batch : 0 });
}

function start(feature, { rule, batch }) {
  begin(new Run(feature, { rule, batch, rate: gentleRate(feature, rule) }, ZEROS));
}

function restart(from, changes = {}, play = false) {
  begin(new Run(run.feature, { ...run.settings, ...changes }, from), play);
}

// Play this run, with its pictures and what is said of it in view.
function watch(next) {
  begin(next, true);
  $("play").focus({ preventScroll: true });
  $("status").scrollIntoView({ block: "nearest" });
}

// Put this run in place of the last, whose path stays on show if it is on the same contours.
function begin(next, play = false) {
  const { feature, settings } = next;
  if (feature !== run?.feature) showFeature(feature);
  else if (run.now.t) keepPath();
  [run, playing] = [next, play];
  const limit = stableBelow(feature, settings.rule);
  stops = {
    w: evenStops(feature.w, feature.reach.w),
    b: evenStops(feature.b, feature.reach.b),
    rate: rateStops(limit < Infinity ? limit : 50 * gentleRate(feature, settings.rule)),
  };
  for (const id in stops) Object.assign($(`${id}-slider`), stops[id].slider);
  $("mark").style.visibility = limit < Infinity ? "" : "hidden";
  $("mark").style.setProperty("--along", stops.rate.mark);
  $("limit").textContent = written(limit, 4);
  $("formula").textContent = RULES[settings.rule].formula;
  refresh();
}

function showFeature(feature) {
  [land, earlier] = [landscape(feature), []];
  showScale(feature);
  showWhitening(feature, land);
  showFourRates(feature, (rate) => {
    $("bench").scrollIntoView();
    watch(new Run(feature, { rule: "plain", batch: 0, rate }, ZEROS));
  });
}

function keepPath() {
  earlier = earlier.slice(1 - EARLIER.length);
  const colour = EARLIER.find((colour) => !each(earlier, "colour").includes(colour));
  earlier.push({ path: thinned(run.path), label: labelOf(run), colour });
}

function setRate(asked) {
  const rate = Math.min(asked, 1000 * stops.rate.at(stops.rate.slider.max));
  if (rate > 0 && run.diverged) return restart(run.path[0], { rate });
  if (rate > 0) run.setRate(rate);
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
  showNumbers(run);
  showStatus(run, watch);
  redraw();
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
  showPaths(run, earlier);
  if (playing) playOn(time - lastFrame);
  lastFrame = time;
}

// At "Auto" the steps come one by one and then ever faster, in much the same time on any machine.
function playOn(elapsed) {
  const { t } = run.now, steps = Number($("speed").value) || Math.ceil((t + 1) * Math.min(elapsed / DOUBLING, 0.5));
  run.goTo(Math.min(t + steps, run.ending.t));
  playing = !run.over;
  refresh();
}

function control(id, act) {
  const box = $(id), slider = $(`${id}-slider`);
  slider.oninput = () => act(stops[id].read(slider.valueAsNumber));
  box.oninput = () => {
    [typing, playing] = [box, false]; // half a number is not one to run at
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
$("scales").onchange = (event) => start(scaled(run.feature.given, event.target.value), run.settings);
$("batch").onchange = () => restart(run.path[0], { batch: Number($("batch").value) });
$("rule").onchange = () => {
  const rule = $("rule").value, sameUnits = rule !== "adam" && run.settings.rule !== "adam";
  restart(run.path[0], { rule, rate: sameUnits ? run.settings.rate : gentleRate(run.feature, rule) });
};
$("new-x").oninput = () => showNumbers(run);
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
$("forget").onclick = () => {
  earlier = [];
  redraw();
};
letTheSurfaceTurn(redraw);
addEventListener("resize", redraw);

showName("target", DATA.target);
$("credit").textContent = DATA.credit;
for (const notice of DATA.notices) add($("notices"), "li", notice);
for (const [rule, { title }] of Object.entries(RULES)) $("rule").add(new Option(title, rule));
const thumbnails = DATA.features.map((candidate, index) => {
  const button = add($("features"), "button");
  add(button, "b").append(...breakable(candidate.name));
  add(button, "span", `R² ${candidate.r2.toFixed(3)}` + (candidate.rows < DATA.rows ? `, ${counted(candidate.rows)} rows` : ""));
  button.onclick = () => choose(index);
  return add(button, "div", "", "plot");
});
thumbnails.forEach((plot, index) => drawThumbnail(plot, DATA.features[index]));
choose(0);
