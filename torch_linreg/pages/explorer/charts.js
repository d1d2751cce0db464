// The explorer's flat pictures.

const { blue, red, amber, ink, soft, shades, others: EARLIER, layout: STYLE } = DATA.style;

const asText = (text) => text.replace(/[&<>$%]/g, (c) => `&#${c.charCodeAt(0)};`); // Plotly reads markup
const axis = (text, range, more) => ({ ...STYLE.xaxis, title: { text, standoff: 6 }, range, nticks: 6, ...more });
const dots = (x, y, size) => ({ x, y, mode: "markers", marker: { size, color: blue, opacity: x.length > 100 ? 0.4 : 0.9 } });
const stroke = (x, y, color, width, dash) => ({ x, y, mode: "lines", line: { color, width, dash } });
const trail = (x, y) => ({ ...stroke(x, y, amber, 2), mode: "lines+markers", marker: { size: 4 } });
const ball = (x, y) => ({ x: [x], y: [y], mode: "markers", marker: { size: 13, color: amber, line: { color: "white", width: 2 } } });
const star = (x, y) => ({ x: [x], y: [y], mode: "markers", marker: { size: 13, color: ink, symbol: "star" } });

function draw(target, traces, layout) {
  Plotly.react(target, traces, { ...structuredClone(STYLE), ...layout }, { staticPlot: true, responsive: true });
}

// On as many lines as it needs, broken between words.
function axisTitle(name, room) {
  const letters = Math.max(Math.floor(room / 8), 10), lines = name.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S+`, "gu")) ?? [];
  return lines.map(asText).join("<br>");
}

function padded(values, share) {
  const low = Math.min(...values), high = Math.max(...values);
  const room = (high - low || Math.abs(high) || 1) * share;
  return [low - room, high + room];
}

// Every early step, where the zigzag is, and then ever fewer.
function thinned(path) {
  const shown = [];
  for (let t = 0; t < path.length - 1; t += 1 + Math.floor(t / 150)) shown.push(path[t]);
  return [...shown, path.at(-1)];
}

// The region of (w, b) on show, and the cost over it.
function landscape(feature) {
  const [w, b] = ["w", "b"].map((key) => [feature[key] - feature.reach[key], feature[key] + feature.reach[key]]);
  const x = between(w, 71), y = between(b, 71);
  return { w, b, x, y, z: y.map((bias) => x.map((weight) => point(feature, weight, bias).cost)) };
}

function contours({ x, y, z }) {
  const least = Math.min(...z.flat());
  const depth = z.map((row) => row.map((cost) => Math.sqrt(cost - least))); // spaces the lines evenly
  return { type: "contour", x, y, z: depth, ncontours: 16, colorscale: shades, showscale: false, line: { color: "white", width: 0.6 } };
}

function drawThumbnail(target, { x, y }) {
  const hidden = { visible: false }, clear = "rgba(0,0,0,0)";
  draw(target, [dots(x.slice(0, 250), y.slice(0, 250), 5)], { xaxis: hidden, yaxis: { ...hidden }, margin: { l: 0, r: 0, t: 4, b: 0 }, paper_bgcolor: clear, plot_bgcolor: clear });
}

// In the table's own units, whatever the descent's are. The chart grows to keep the line in view.
function drawLine(feature, line) {
  const { x, y, isDate } = feature, h = (value) => predicted(feature, line, value);
  const ends = padded(x, 0.08), many = x.length > 100;
  const along = (value) => (isDate ? new Date(value * DAY).toISOString() : value);
  const bars = stroke(x.flatMap((value) => [along(value), along(value), null]), x.flatMap((value, i) => [y[i], h(value), null]), red, many ? 0.4 : 2);
  draw("line", [bars, stroke(ends.map(along), ends.map(h), ink, 2.5), dots(x.map(along), y, many ? 5 : 9)], {
    xaxis: axis(axisTitle(feature.name, $("line").clientWidth - 60), ends.map(along), isDate ? { type: "date", nticks: 4 } : { type: "linear" }),
    yaxis: axis(axisTitle(DATA.target, $("line").clientHeight - 40), padded([...y, ...ends.map(h)], 0.08)),
  });
}

function drawMap(target, feature, land, path, earlier = []) {
  const shown = thinned(path), now = path.at(-1);
  const before = earlier.map(({ path, colour }) => stroke(each(path, "w"), each(path, "b"), colour, 1.5));
  draw(target, [contours(land), ...before, trail(each(shown, "w"), each(shown, "b")), star(feature.w, feature.b), ball(now.w, now.b)], {
    xaxis: axis("weight w", [...land.w], feature.scale === "standardised" && { scaleanchor: "y", constrain: "domain" }),
    yaxis: axis("bias b", [...land.b], { constrain: "domain" }),
  });
}

function drawCurve(feature, path, earlier) {
  const now = path.at(-1), last = Math.max(now.t, 10);
  const curve = (points, colour, width) => stroke(each(points, "t"), each(points, "cost"), colour, width);
  const floor = feature.cost ? [stroke([0, last], [feature.cost, feature.cost], soft, 1.5, "dot")] : [];
  const before = earlier.map(({ path, colour }) => curve(path.filter(({ t }) => t <= 1.03 * last), colour, 1.5));
  const traces = [...floor, ...before, curve(thinned(path), amber, 2.5), ball(now.t, now.cost)];
  draw("curve", traces, {
    xaxis: axis("step", [-0.03 * last, 1.03 * last]),
    yaxis: axis("cost (log scale)", undefined, { type: "log", tickformat: "~g", minorloglabels: "complete", nticks: 4 }), // with more, all of 1 to 9 crowd in
  });
}
