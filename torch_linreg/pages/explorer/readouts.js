// The explorer's words and numbers.

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function show(id, value) {
  $(id).textContent = Number.isFinite(value) ? written(value, Math.abs(value) < 1e6 ? 8 : 12) : "–";
  $(id).dataset.value = value;
}

function showName(role, text) {
  for (const place of document.querySelectorAll(`[data-name=${role}]`)) place.replaceChildren(...breakable(text));
}

// A name such as median_house_value or kind=b may go on to a new line after each sign.
function breakable(text) {
  return text.split(/(?<=[_=./])/).flatMap((part) => [part, document.createElement("wbr")]);
}

function showRows(given, pooled) {
  showName("feature", given.name);
  $("rows").textContent = [
    `${given.name} is known in ${given.rows < DATA.rows ? `${counted(given.rows)} of the` : "all"} ${counted(DATA.rows)} rows, and its costs and gradients are from all of those.`,
    given.x.length < given.rows ? `The pictures show a sample of ${given.x.length}: the most extreme, and the rest at random.` : "",
    pooled < given.rows ? `Minibatches come from a random ${counted(pooled)}.` : "",
  ].join(" ");
  const hasTimes = given.isDate && !given.x.every(Number.isInteger);
  $("new-x").type = hasTimes ? "datetime-local" : given.isDate ? "date" : "number";
  $("new-x").value = given.isDate ? isoDate(given.mean).slice(0, hasTimes ? 16 : 10) : rounded(given.mean, digitsOf(given));
}

function showScale(feature) {
  const { given, scale, shift, unit } = feature, digits = digitsOf(given);
  const source = given.isDate ? `${given.name} in days since ${isoDate(shift).replace("T00:00", "").replace("T", " ")}` : given.name;
  const moved = shift && !given.isDate ? `${source} ${shift > 0 ? "−" : "+"} ${written(Math.abs(shift), digits)}` : source;
  $("scaled").textContent = `x = ${scale === "standardised" ? `(${moved}) / ${written(unit)}` : moved}`;
  showName("scale", scale);
}

function showNumbers(run) {
  const { feature, settings, now, next } = run, { given } = feature;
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

const remedies = new WeakMap(); // by a run's ending, since each takes several more runs to find

function showStatus(run, takeUp) {
  const { message, bad, fixable } = statusOf(run);
  if ($("status").textContent !== message) Object.assign($("status"), { textContent: message, className: bad ? "bad" : "" });
  $("remedy").hidden = !fixable;
  if (!fixable) return;
  if (!remedies.has(run.ending)) remedies.set(run.ending, remedyFor(run));
  const { words, make } = remedies.get(run.ending);
  Object.assign($("remedy"), { textContent: words, onclick: () => takeUp(make()) });
}

function labelOf({ settings, rates, now }) {
  const [first, ...later] = rates.length ? rates : [settings.rate];
  const rate = written(first, 3) + (later.length ? ` to ${written(later.at(-1), 3)}` : "");
  const batch = settings.batch ? `, batches of ${settings.batch}` : "";
  return `${RULES[settings.rule].title}${batch}, α = ${rate}: ${counted(now.t)} step${now.t === 1 ? "" : "s"}`;
}

function showPaths(run, earlier) {
  $("paths").replaceChildren();
  for (const { label, colour } of [{ label: labelOf(run), colour: amber }, ...earlier.toReversed()]) {
    add($("paths"), "li", label).style.setProperty("--colour", colour);
  }
  $("forget").hidden = !earlier.length;
}
