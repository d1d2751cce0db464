// The minibatches that `train` takes with its default seed.

// The Mersenne Twister, as torch.Generator().manual_seed(0) starts it.
function twister() {
  const state = new Uint32Array(624);
  for (let i = 1; i < 624; i++) state[i] = Math.imul(1812433253, state[i - 1] ^ (state[i - 1] >>> 30)) + i;
  let at = 0;
  return () => {
    const mixed = (state[at] & 0x80000000) | (state[(at + 1) % 624] & 0x7fffffff);
    let bits = (state[at] = state[(at + 397) % 624] ^ (mixed >>> 1) ^ (mixed & 1 ? 0x9908b0df : 0));
    at = (at + 1) % 624;
    bits ^= bits >>> 11;
    bits ^= (bits << 7) & 0x9d2c5680;
    bits ^= (bits << 15) & 0xefc60000;
    return (bits ^ (bits >>> 18)) >>> 0;
  };
}

// As torch.randperm does it.
function shuffled(rows, random) {
  const order = [...rows];
  for (let i = 0; i < order.length - 1; i++) {
    const j = i + (random() % (order.length - i));
    [order[i], order[j]] = [order[j], order[i]];
  }
  return order;
}

// A function from the steps taken to the next batch. Going back an epoch shuffles from the start.
function minibatches(rows, size) {
  const perEpoch = Math.ceil(rows.length / size);
  let random, order, epoch = Infinity;
  return (taken) => {
    const wanted = Math.floor(taken / perEpoch), first = (taken % perEpoch) * size;
    if (wanted < epoch) [random, epoch] = [twister(), -1];
    for (; epoch < wanted; epoch++) order = shuffled(rows, random);
    return order.slice(first, first + size);
  };
}
