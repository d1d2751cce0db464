// The explorer's pictures.

const { blue, red, amber, ink, soft, shades, deepShades, layout: STYLE } = DATA.style;
const MAX_DRAWN = 400; // points of a path

const plain = (text) => text.replace(/[&<>$%]/g, (c) => `&#${c.charCodeAt(0)};`); // Plotly reads markup
const axis = (text, range, more) => ({ ...STYLE.xaxis, title: { text, standoff: 6 }, range, ...more });
const between = ([low, high], count) => Array.from({ length: count }, (_, i) => low + ((high - low) * i) / (count - 1));
const dots = (x, y, size) => ({ x, y, mode: "markers", marker: { size, color: blue, opacity: x.length > 100 ? 0.4 : 0.9 } });
const stroke = (x, y, color, width, dash) => ({ x, y, mode: "lines", line: { color, width, dash } });
const trail = (x, y) => ({ ...stroke(x, y, amber, 2), mode: "lines+markers", marker: { size: 5 } });
const ball = (x, y) => ({ x: [x], y: [y], mode: "markers", marker: { size: 13, color: amber, line: { color: "white", width: 2 } } });
const star = (x, y) => ({ x: [x], y: [y], mode: "markers", marker: { size: 13, color: ink, symbol: "star" } });
const each = (path, key) => path.map((p) => p[key]);

function draw(target, traces, layout) {
  const still = !layout.scene;
  Plotly.react(target, traces, { ...structuredClone(STYLE), ...layout }, { staticPlot: still, displayModeBar: false, scrollZoom: false, responsive: true });
}

function padded(values, share) {
  const low = Math.min(...values), high = Math.max(...values);
  const room = (high - low || Math.abs(high) || 1) * share;
  return [low - room, high + room];
}

// The early steps, where the zigzag is, and then enough of the rest to show the way.
function thinned(path) {
  const every = Math.ceil(path.length / MAX_DRAWN);
  return path.flatMap((p, i) => (i < 100 || i % every === 0 || i === path.length - 1 ? [{ ...p, i }] : []));
}

// The region of (w, b) on show, which holds both the minimum and (0, 0), and the cost over it.
function landscape(feature) {
  const spread = Math.sqrt(DATA.variance) || Math.abs(DATA.mean) || 1;
  const wReach = Math.max(1.6 * Math.abs(feature.w), spread / Math.sqrt(feature.variance));
  const bReach = Math.max(1.3 * Math.abs(feature.b), 0.6 * wReach * Math.abs(feature.mean), 2 * spread);
  const w = [feature.w - wReach, feature.w + wReach], b = [feature.b - bReach, feature.b + bReach];
  const x = between(w, 71), y = between(b, 71);
  const z = y.map((bias) => x.map((weight) => point(feature, weight, bias).cost));
  return { w, b, x, y, z, top: Math.max(...z.flat()) };
}

function contours({ x, y, z }) {
  const least = Math.min(...z.flat());
  const depth = z.map((row) => row.map((cost) => Math.sqrt(cost - least))); // spaces the lines evenly
  return { type: "contour", x, y, z: depth, ncontours: 16, colorscale: shades, showscale: false, line: { color: "white", width: 0.6 } };
}

function drawThumbnail(target, feature) {
  const hidden = { visible: false };
  draw(target, [dots(feature.x.slice(0, 250), DATA.y.slice(0, 250), 5)], { xaxis: hidden, yaxis: { ...hidden }, margin: { l: 0, r: 0, t: 4, b: 0 }, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)" });
}

function drawLine(feature, { w, b }) {
  const xs = padded(feature.x, 0.08), h = (x) => w * x + b;
  const [low, high] = padded(DATA.y, 0.12), reach = 4 * (high - low);
  const ends = xs.map((x) => Math.min(Math.max(h(x), Math.min(low - reach, 0)), Math.max(high + reach, 0)));
  const bars = stroke(feature.x.flatMap((x) => [x, x, null]), feature.x.flatMap((x, i) => [DATA.y[i], h(x), null]), red, feature.x.length > 100 ? 0.4 : 2);
  draw("line", [bars, stroke(xs, xs.map(h), ink, 2.5), dots(feature.x, DATA.y, feature.x.length > 100 ? 5 : 9)], {
    xaxis: axis(plain(feature.name), xs),
    yaxis: axis(plain(DATA.target), padded([low, high, ...ends], 0.03)),
  });
}

function drawMap(target, feature, land, path) {
  const shown = thinned(path), now = path.at(-1);
  draw(target, [contours(land), trail(each(shown, "w"), each(shown, "b")), star(feature.w, feature.b), ball(now.w, now.b)], {
    xaxis: axis("weight w", [...land.w]),
    yaxis: axis("bias b", [...land.b]),
  });
}

function drawCurve(feature, path) {
  const shown = thinned(path), last = Math.max(path.length - 1, 10);
  const floor = stroke([0, last], [feature.cost, feature.cost], soft, 1.5, "dot");
  const exact = feature.cost < 1e-20 * DATA.variance;
  draw("curve", [...(exact ? [] : [floor]), stroke(each(shown, "i"), each(shown, "cost"), amber, 2.5), ball(path.length - 1, path.at(-1).cost)], {
    xaxis: axis("step", [-0.03 * last, 1.03 * last]),
    yaxis: axis("cost (log scale)", undefined, { type: "log", tickformat: "~g", minorloglabels: "complete" }),
  });
}

function drawSurface(land, path) {
  const inside = (p) => p.w >= land.w[0] && p.w <= land.w[1] && p.b >= land.b[0] && p.b <= land.b[1];
  const on = (points, more) => ({ type: "scatter3d", x: each(points, "w"), y: each(points, "b"), z: points.map((p) => p.cost + 0.015 * land.top), hoverinfo: "skip", ...more });
  const side = (text, range) => ({ title: { text }, range: [...range], nticks: 4, tickfont: { size: 10 }, showspikes: false });
  draw("surface", [
    { type: "surface", x: land.x, y: land.y, z: land.z, colorscale: deepShades, showscale: false, opacity: 0.85, hoverinfo: "skip" },
    on(thinned(path).filter(inside), { mode: "lines", line: { color: amber, width: 6 } }),
    on(path.slice(-1).filter(inside), { mode: "markers", marker: { color: amber, size: 6 } }),
  ], {
    margin: { l: 0, r: 0, t: 0, b: 0 },
    uirevision: "kept",
    scene: { xaxis: side("w", land.w), yaxis: side("b", land.b), zaxis: side("cost", [0, 1.05 * land.top]), aspectmode: "manual", aspectratio: { x: 1, y: 1, z: 0.6 }, camera: { eye: { x: 1.25, y: -1.8, z: 1 }, center: { x: -0.1, y: -0.05, z: -0.15 } } },
  });
}

function drawWeightOnly(target, feature, path) {
  const best = path[0].w - path[0].dw / curvatures(feature).weightOnly;
  const reach = 1.15 * Math.max(...path.map((p) => Math.abs(p.w - best))), ws = between([best - reach, best + reach], 61);
  draw(target, [stroke(ws, ws.map((w) => point(feature, w, 0).cost), blue, 2), trail(each(path, "w"), each(path, "cost")), ball(path.at(-1).w, path.at(-1).cost)], {
    xaxis: axis("weight w", [ws[0], ws.at(-1)]),
    yaxis: axis("cost"),
  });
}

function drawWhitened(feature, start) {
  const from = [Math.sqrt(feature.variance) * (start.w - feature.w), start.db];
  const reach = 1.3 * Math.hypot(...from) || 1, x = between([-2.6 * reach, 2.6 * reach], 81);
  const bowl = { x, y: x, z: x.map((v) => x.map((u) => (u ** 2 + v ** 2) / 2)) };
  draw("whitened", [contours(bowl), trail([from[0], 0], [from[1], 0]), ball(0, 0), star(0, 0)], {
    xaxis: axis("error of the slope, in standard units", [-reach, reach], { scaleanchor: "y" }),
    yaxis: axis("error at the mean x", [-reach, reach]),
  });
}
