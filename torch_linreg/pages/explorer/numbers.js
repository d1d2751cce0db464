// Numbers, lists of them, and how they are written.

const DAY = 86400000; // milliseconds

const between = ([low, high], count) => Array.from({ length: count }, (_, i) => low + ((high - low) * i) / (count - 1));
const each = (path, key) => path.map((p) => p[key]);

const counted = (value) => value.toLocaleString("en");

function rounded(value, digits = 6) {
  return Number(value.toPrecision(digits));
}

function written(value, digits = 6) {
  const size = Math.abs(value), far = size >= 1e15 || (size > 0 && size < 1e-4);
  const text = far ? rounded(value, digits).toExponential() : (value || 0).toLocaleString("en", { maximumSignificantDigits: digits });
  return text.replace(/^-/, "−");
}

const brief = (value) => (Math.abs(value) >= 1e3 && Math.abs(value) < 1e15 ? value.toLocaleString("en", { notation: "compact" }) : written(value));
const isoDate = (days) => new Date(Math.round(days * DAY)).toISOString().slice(0, 16);

// Enough digits to place a value among the feature's own, however far from zero they are.
const digitsOf = ({ mean, variance }) => 6 + Math.max(0, Math.min(9, Math.floor(Math.log10(Math.abs(mean) / Math.sqrt(variance)))));
