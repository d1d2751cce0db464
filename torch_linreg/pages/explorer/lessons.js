// Parts 3 and 4, which depend only on the feature and how it is scaled.

const RATES = { "Too small": 0.08, Good: 0.7, Overshooting: 1.8, Diverging: 2.1 }; // over the curvature

const RATE_CARDS = Object.entries(RATES).map(([title, multiple]) => {
  const card = add($("rates"), "div", "", "card");
  add(card, "h3", title);
  const note = add(card, "p"), plot = add(card, "div", "", "plot"), button = add(card, "button", "Try it in part 2");
  button.setAttribute("aria-label", `Try it in part 2: ${title}`);
  return { multiple, note, plot, button };
});

// Steps that start on the valley's steepest cut stay on it, with both w and b moving.
function showFourRates(feature, tryRate) {
  const { steepest, across } = curvatures(feature);
  const key = Math.abs(across.w) >= Math.abs(across.b) ? "w" : "b";
  const onTheCut = (far) => point(feature, feature.w + far * across.w, feature.b + far * across.b);
  const start = onTheCut((-0.6 * feature.reach[key]) / across[key]);
  $("plain-limit").textContent = written(stableBelow(feature, "plain"), 4);
  for (const { multiple, note, plot, button } of RATE_CARDS) {
    const rate = rounded(multiple / steepest, 3);
    const path = plainSteps(feature, start, rate, 8), now = path.at(-1);
    const far = 1.15 * Math.max(...path.map((p) => Math.hypot(p.w - feature.w, p.b - feature.b)));
    const parabola = between([-far, far], 61).map(onTheCut);
    note.textContent = `α = ${written(rate)}`;
    note.dataset.value = rate;
    button.onclick = () => tryRate(rate);
    draw(plot, [stroke(each(parabola, key), each(parabola, "cost"), blue, 2), { ...trail(each(path, key), each(path, "cost")), customdata: path }, ball(now[key], now.cost)], {
      xaxis: axis(key === "w" ? "weight w" : "bias b", padded(each(parabola, key), 0), { nticks: 4 }),
      yaxis: axis("cost"),
    });
  }
}

function showWhitening(feature, land) {
  const { steepest, flattest } = curvatures(feature), ratio = steepest / flattest;
  const rate = 1.9 / (steepest + flattest); // nearly the quickest
  const perStep = Math.max(Math.log1p(-rate * flattest), Math.log(Math.abs(1 - rate * steepest))); // of the error, at worst
  const needed = Math.ceil(Math.log(1e-6) / perStep), shown = Math.min(needed, 100);
  const shape = ratio < 1.05 ? "The valley is a round bowl." : `The valley is ${written(ratio, 3)} times steeper across than along.`;
  $("raw-note").textContent = `${shape} At the rate ${written(rate, 3)}, six correct digits take ${written(needed, 3)} steps. Here are ${shown < needed ? "the first" : "all"} ${shown}.`;
  drawMap("raw", feature, land, plainSteps(feature, ZEROS, rate, shown));

  const from = [-Math.sqrt(feature.variance) * feature.w, -feature.targetMean];
  const reach = 1.3 * Math.hypot(...from) || 1, x = between([-2.6 * reach, 2.6 * reach], 81);
  const bowl = { x, y: x, z: x.map((v) => x.map((u) => (u ** 2 + v ** 2) / 2)) };
  draw("whitened", [contours(bowl), trail([from[0], 0], [from[1], 0]), ball(0, 0), star(0, 0)], {
    xaxis: axis("error of the slope, in standard units", [-reach, reach], { scaleanchor: "y" }),
    yaxis: axis("error at the mean x", [-reach, reach]),
  });
}
