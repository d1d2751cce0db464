// A descent from one start: its path so far, and how it will end.

const MAX_STEPS = 200000;
const CLOSE = 1e-8; // of what is on show: this near the minimum, a run has arrived
const RUNAWAY = 1e4; // times the highest cost on show
const NOISY_STEPS = 300; // of minibatches, that Play shows at the least

const batchesOf = (feature, size) => (size ? minibatches(feature.pool, size) : () => undefined);

class Run {
  // `settings` has the rule, the rate, and the rows in a batch: 0 for all.
  constructor(feature, settings, { w, b }) {
    this.feature = feature;
    this.settings = settings;
    this.path = [starting(feature, w, b)];
    this.batchAfter = batchesOf(feature, settings.batch);
    this.ceiling = RUNAWAY * Math.max(highest(feature), this.now.cost);
    this.ending = this.foresee();
  }

  get now() {
    return this.path.at(-1);
  }

  get next() {
    return step(this.feature, this.now, this.settings, this.batchAfter(this.now.t));
  }

  get diverged() {
    return !(this.now.cost < this.ceiling);
  }

  // Whether there is nothing more to watch. At the minimum, not even an unstable rate need move it.
  get over() {
    const { now, ending } = this;
    return this.diverged || now.t >= ending.t || (ending.kind === "unstable" && now.t > 0 && this.isNear(now));
  }

  isNear({ w, b }) {
    const best = this.feature;
    return Math.abs(w - best.w) < CLOSE * best.reach.w && Math.abs(b - best.b) < CLOSE * best.reach.b;
  }

  // How it will end if it goes on as it is, and at what step.
  foresee() {
    const { feature, settings, now } = this;
    if (settings.rate >= stableBelow(feature, settings.rule)) return { kind: "unstable", t: MAX_STEPS };
    const onAllRows = this.follow(batchesOf(feature, 0), MAX_STEPS);
    if (!settings.batch || onAllRows.kind !== "arrives") return onAllRows;
    const enough = Math.max(onAllRows.t, now.t + NOISY_STEPS, Math.ceil(feature.pool.length / settings.batch));
    const ending = this.follow(batchesOf(feature, settings.batch), Math.min(enough, MAX_STEPS));
    return ending.kind === "crawls" ? { ...ending, kind: "wanders" } : ending;
  }

  follow(batchAfter, last) {
    for (let now = this.now, next; now.t < last; now = next) {
      if (!(now.cost < this.ceiling)) return { kind: "diverges", t: now.t };
      next = step(this.feature, now, this.settings, batchAfter(now.t));
      if (this.isNear(now) && this.isNear(next)) return { kind: "arrives", t: now.t }; // not just passing
    }
    return { kind: "crawls", t: last };
  }

  setRate(rate) {
    this.settings = { ...this.settings, rate };
    this.ending = this.foresee();
  }

  goTo(steps) {
    const before = this.now;
    this.path.length = Math.min(this.path.length, Math.max(steps, 0) + 1);
    while (this.now.t < Math.min(steps, MAX_STEPS) && !this.diverged) this.path.push(this.next);
    // The steps undone may have had other rates, and Adam can leave the minimum again.
    const pastTheMinimum = this.ending.kind === "arrives" && this.now.t > this.ending.t;
    if (this.now.t < before.t || pastTheMinimum) this.ending = this.foresee();
  }

  // Those that its steps were taken at.
  get rates() {
    const rates = new Set();
    for (const { rate } of this.path) if (rate) rates.add(rate);
    return [...rates];
  }
}
