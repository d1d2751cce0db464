// The round numbers at which sliders and arrow keys stop.

const LADDER = [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]; // ten to a decade

// Stops are numbered by whole numbers. `at` gives one's value, and `near` about which has a value.
// A slider holds `position`, in the steps of its `slider` attributes, and `read` turns that back.

function evenStops(middle, reach) {
  const decade = 10 ** Math.ceil(Math.log10(reach / 125));
  const gap = rounded(decade / 2 >= reach / 125 ? decade / 2 : decade);
  const at = (stop) => rounded(stop * gap, 12), near = (value) => Math.round(value / gap);
  const slider = { step: gap, min: at(near(middle - reach)), max: at(near(middle + reach)) };
  return { at, near, slider, position: (value) => value, read: (position) => position };
}

// `mark` is how far along the slider `limit` falls.
function rateStops(limit) {
  const at = (stop) => rounded(LADDER.at(stop % 10) * 10 ** Math.floor(stop / 10));
  const near = (value) => Math.round(10 * Math.log10(value));
  const last = nextStop({ at, near }, limit, -1), slider = { step: 1, min: last - 37, max: last + 3 };
  const position = (value) => (value < limit ? Math.min(near(value), last) : Math.max(near(value), last + 1));
  return { at, near, slider, position, read: at, mark: (last + 0.5 - slider.min) / (slider.max - slider.min) };
}

// The first above the value if `way` is 1, and the first below if it is −1.
function nextStop({ at, near }, value, way) {
  const middle = near(value);
  return [middle - way, middle, middle + way].find((stop) => way * (at(stop) - value) > 0) ?? middle + 2 * way;
}
