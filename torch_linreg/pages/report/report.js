// The report's charts answer the pointer, but leave dragging and the wheel to the page.

DATA.figures.forEach(({ data, layout: { height, ...layout } }, i) => {
  Plotly.newPlot(`figure-${i}`, data, { ...layout, dragmode: false }, { displayModeBar: false, responsive: true });
});
