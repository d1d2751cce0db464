// The cost as a surface that turns. It is painted back to front, and so needs no WebGL.

const FIRST_VIEW = { around: -0.6, above: 0.5 }; // radians: along the valley of a positive feature
const TURNS = { ArrowLeft: [-15, 0], ArrowRight: [15, 0], ArrowUp: [0, -15], ArrowDown: [0, 15] }; // as drags
const TILES = 28; // along each side
let view = FIRST_VIEW;

// From a place in the box, whose floor is ±1 each way and whose top is 1, to the canvas.
function projection(width, height) {
  const { around, above } = view, size = Math.min((width - 80) / 2.9, (height - 50) / 2.9);
  return (u, v, up = 0) => {
    const depth = u * Math.sin(around) + v * Math.cos(around);
    const x = width / 2 + 10 + size * (u * Math.cos(around) - v * Math.sin(around));
    return { x, y: height / 2 - 10 - size * (depth * Math.sin(above) + 1.5 * (up - 0.4) * Math.cos(above)), depth };
  };
}

function trace(pen, corners) {
  pen.beginPath();
  for (const { x, y } of corners) pen.lineTo(x, y);
}

function drawSurface(feature, path) {
  const canvas = $("surface").firstElementChild, { clientWidth: width, clientHeight: height } = $("surface");
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d"), project = projection(width, height), { w, b, reach } = feature, top = highest(feature);
  const up = (u, v) => point(feature, w + u * reach.w, b + v * reach.b).cost / top;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.lineJoin = "round";
  drawFrame(pen, project, feature, top);

  const edges = between([-1, 1], TILES + 1), gap = 2 / TILES;
  const tiles = edges.slice(1).flatMap((u) => edges.slice(1).map((v) => ({ u, v, depth: project(u, v).depth })));
  Object.assign(pen, { lineWidth: 0.3, strokeStyle: "white" });
  for (const { u, v } of tiles.sort((one, other) => other.depth - one.depth)) {
    trace(pen, [[u, v], [u - gap, v], [u - gap, v - gap], [u, v - gap]].map((at) => project(...at, up(...at))));
    pen.fillStyle = `hsl(217 70% ${86 - 52 * Math.sqrt(up(u - gap / 2, v - gap / 2))}%)`;
    pen.fill();
    pen.stroke();
  }

  // The path shows through whatever is in front of it, and breaks where it leaves the box.
  const places = thinned(path).map((p) => {
    const u = (p.w - w) / reach.w, v = (p.b - b) / reach.b;
    return Math.abs(u) <= 1 && Math.abs(v) <= 1 ? project(u, v, p.cost / top) : undefined;
  });
  Object.assign(pen, { lineWidth: 2, strokeStyle: amber, fillStyle: amber });
  pen.beginPath();
  places.forEach((place, i) => place && (places[i - 1] ? pen.lineTo(place.x, place.y) : pen.moveTo(place.x, place.y)));
  pen.stroke();
  if (!places.at(-1)) return;
  pen.beginPath();
  pen.arc(places.at(-1).x, places.at(-1).y, 5, 0, 2 * Math.PI);
  pen.fill();
}

// The floor, with the best w and b on its two near edges; and the cost, up from its left corner.
function drawFrame(pen, project, feature, top) {
  const square = [[-1, -1], [1, -1], [1, 1], [-1, 1]];
  const left = square.reduce((one, other) => (project(...one).x <= project(...other).x ? one : other));
  Object.assign(pen, { strokeStyle: "#b9c1ce", fillStyle: soft, font: `12px ${STYLE.font.family}`, textAlign: "center", textBaseline: "middle" });
  for (const line of [[...square, square[0]], [left, [...left, 1]], [[0, -1], [0, 1]], [[-1, 0], [1, 0]]]) {
    trace(pen, line.map((at) => project(...at)));
    pen.stroke();
  }
  const write = (text, { x, y }) => {
    const half = pen.measureText(text).width / 2;
    pen.fillText(text, Math.min(Math.max(x, half), pen.canvas.clientWidth - half), y);
  };
  const towards = (part) => (part > 0 ? -1.55 : 1.55), summit = project(...left, 1);
  write(`w = ${brief(rounded(feature.w, 3))}`, project(0, towards(Math.cos(view.around))));
  write(`b = ${brief(rounded(feature.b, 3))}`, project(towards(Math.sin(view.around)), 0));
  write(`cost ${brief(rounded(top, 2))}`, { x: summit.x, y: summit.y - 12 });
}

function letTheSurfaceTurn(redraw) {
  const surface = $("surface");
  let held;
  const turn = (right, down) => {
    view = { around: view.around + right / 100, above: Math.min(Math.max(view.above + down / 100, 0.2), 1.3) };
    redraw();
  };
  surface.onpointerdown = (event) => {
    held = event;
    surface.setPointerCapture(event.pointerId);
  };
  surface.onpointermove = (event) => {
    if (!surface.hasPointerCapture(event.pointerId)) return;
    turn(event.clientX - held.clientX, event.clientY - held.clientY);
    held = event;
  };
  surface.onkeydown = (event) => {
    if (event.key === "Home") view = FIRST_VIEW;
    else if (!TURNS[event.key]) return;
    event.preventDefault();
    turn(...(TURNS[event.key] ?? [0, 0]));
  };
}
