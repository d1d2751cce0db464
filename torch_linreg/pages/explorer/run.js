// A descent from one start: its path so far, and how it will end.

const MAX_STEPS = 200000;
const CLOSE = 1e-8; // of what is on show: this near the minimum, a run has arrived
const RUNAWAY = 1e4; // times the highest cost on show

class Run {
  // `settings` has the rule, the rate, and the rows in a batch: 0 for all.
  constructor(feature, settings, { w, b }) {
    this.feature = feature;
    this.settings = settings;
    this.path = [starting(feature, w, b)];
    this.batchAfter = settings.batch ? minibatches(feature.pool, settings.batch) : () => undefined;
    this.ceiling = RUNAWAY * Math.max(highest(feature), this.now.cost);
    this.lookAhead();
  }

  get now() {
    return this.path.at(-1);
  }

  get next() {
    return step(this.feature, this.now, this.settings, this.batchAfter(this.now.t));
  }

  get unstable() {
    return this.settings.rate >= stableBelow(this.feature, this.settings.rule);
  }

  get diverged() {
    return !(this.now.cost < this.ceiling);
  }

  // Whether there is nothing more to watch. At the minimum, not even an unstable rate need move it.
  get over() {
    const { now, arrival } = this;
    return this.diverged || now.t >= Math.min(arrival, MAX_STEPS) || (this.unstable && now.t > 0 && this.isNear(now));
  }

  isNear({ w, b }) {
    const best = this.feature;
    return Math.abs(w - best.w) < CLOSE * best.reach.w && Math.abs(b - best.b) < CLOSE * best.reach.b;
  }

  // Find the step at which it will arrive, if it goes on over all the rows: Infinity if it will not.
  lookAhead() {
    this.arrival = Infinity;
    if (this.unstable) return;
    for (let now = this.now, next; now.t <= MAX_STEPS && now.cost < this.ceiling; now = next) {
      next = step(this.feature, now, this.settings);
      if (this.isNear(now) && this.isNear(next)) { // and so not just passing through
        this.arrival = now.t;
        return;
      }
    }
  }

  setRate(rate) {
    this.settings = { ...this.settings, rate };
    this.lookAhead();
  }

  goTo(steps) {
    const before = this.now;
    this.path.length = Math.min(this.path.length, Math.max(steps, 0) + 1);
    while (this.now.t < Math.min(steps, MAX_STEPS) && !this.diverged) this.path.push(this.next);
    // The steps undone may have had other rates, and Adam can leave the minimum again.
    if (!this.settings.batch && (this.now.t < before.t || this.now.t > this.arrival)) this.lookAhead();
  }

  // Those that its steps were taken at.
  get rates() {
    const rates = new Set();
    for (const { rate } of this.path) if (rate) rates.add(rate);
    return [...rates];
  }
}
