// The data that page.py packs. Position p is the state after p allocations and frees.

async function unpack(base64) {
  const text = atob(base64);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const data = new Uint8Array(await new Response(stream).arrayBuffer());
  const start = 4 + new DataView(data.buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(data.subarray(4, start)));
  const count = header.count;
  const columns = [0, 1, 2, 3, 4].map((column) => {
    const values = new Uint32Array(count);
    for (let i = 0, at = start + column * 4 * count; i < count; i++, at++) {
      values[i] = data[at] | data[at + count] << 8 | data[at + 2 * count] << 16 | data[at + 3 * count] << 24;
    }
    return values;
  });
  return new Profile(header, ...columns);
}

class Profile {
  constructor(header, beginSteps, lives, sites, lowBytes, highBytes) {
    Object.assign(this, header);
    this.sites = header.sites.map(([module, what, tensor, phase, category, decision, source]) =>
      ({ module, what, tensor, phase, category, decision, source }));
    const categoryOf = Uint8Array.from(this.sites, (site) => this.categories.indexOf(site.category));
    const phaseOf = Int8Array.from(this.sites, (site) => this.phases.indexOf(site.phase));

    // By allocation.
    const begin = this.begin = beginSteps;
    const end = this.end = lives;
    const bytes = this.bytes = new Float64Array(this.count);
    this.site = sites;
    // By position: the change that leads to it, and the phase of the latest allocation.
    const change = this.change = new Float64Array(this.events + 2);
    const category = this.category = new Uint8Array(this.events + 2);
    const phase = this.phase = new Int8Array(this.events + 2).fill(-1);
    this.older = this.categories.map(() => 0);

    for (let i = 0, position = 0; i < this.count; i++) {
      begin[i] = position += begin[i];
      end[i] += position;
      bytes[i] = lowBytes[i] + highBytes[i] * 2 ** 32;
      change[end[i]] = -bytes[i];
      category[end[i]] = categoryOf[sites[i]];
      if (position === 0) {
        this.older[categoryOf[sites[i]]] += bytes[i];
      } else {
        change[position] = bytes[i];
        category[position] = categoryOf[sites[i]];
        phase[position] = phaseOf[sites[i]];
      }
    }
    const level = this.level = new Float64Array(this.events + 1);
    level[0] = this.older.reduce((sum, size) => sum + size);
    for (let p = 1; p <= this.events; p++) {
      level[p] = level[p - 1] + change[p];
      if (phase[p] < 0) phase[p] = phase[p - 1];
    }
  }

  // An axis gives where each position starts, and where the last one ends. This one advances by
  // the bytes that are allocated and freed: waits, imports and tiny tensors take up little of it.
  activityAxis() {
    const axis = new Float64Array(this.events + 2);
    let moved = 1;
    for (let p = 1; p <= this.events; p++) moved += Math.abs(this.change[p]);
    const least = 0.1 * moved / (this.events + 1);
    for (let p = 0; p <= this.events; p++) {
      const changesHands = this.change[p] < 0 && this.change[p + 1] === -this.change[p];
      axis[p + 1] = axis[p] + (changesHands ? least / 100 : least + Math.abs(this.change[p]));
    }
    return axis;
  }

  timeAxis() {
    const axis = new Float64Array(this.events + 2);
    this.clock.slice(1).forEach(([p1, t1], i) => {
      const [p0, t0] = this.clock[i];
      for (let p = p0 + 1; p <= p1; p++) axis[p] = t0 + (t1 - t0) * (p - p0) / (p1 - p0);
    });
    axis[this.events + 1] = Math.max(this.seconds, axis[this.events] + 1e-9);
    return axis;
  }

  // The highest position in [first, last].
  highest(first, last) {
    let best = first;
    for (let p = first + 1; p <= last; p++) if (this.level[p] > this.level[best]) best = p;
    return best;
  }

  // For each of some rising positions, the bytes by category.
  stacks(positions) {
    const sums = Float64Array.from(this.older);
    const { change, category } = this;
    let p = 0;
    return positions.map((position) => {
      while (p < position) sums[category[++p]] += change[p];
      return Array.from(sums);
    });
  }

  // What is live, with like tensors together.
  groups(position, mergeLayers) {
    const counts = new Uint32Array(this.sites.length);
    const sums = new Float64Array(this.sites.length);
    for (let i = 0; i < this.count && this.begin[i] <= position; i++) {
      if (this.end[i] <= position) continue;
      counts[this.site[i]]++;
      sums[this.site[i]] += this.bytes[i];
    }
    const groups = new Map();
    this.sites.forEach((site, index) => {
      if (counts[index] === 0) return;
      const module = mergeLayers ? site.module.replace(/(?<=\.)\d+(?=\.|$)/g, "*") : site.module;
      const key = JSON.stringify({ ...site, module });
      if (!groups.has(key)) groups.set(key, { ...site, module, count: 0, bytes: 0 });
      groups.get(key).count += counts[index];
      groups.get(key).bytes += sums[index];
    });
    return [...groups.values()];
  }

  // Between the clock's samples, this is an estimate.
  secondsAt(position) {
    const next = this.clock.findIndex(([sampled]) => sampled >= position);
    const [[p0, t0], [p1, t1]] = [this.clock[Math.max(next - 1, 0)], this.clock[next]];
    return p1 === p0 ? t1 : t0 + (t1 - t0) * (position - p0) / (p1 - p0);
  }

  reservedAt(position) {
    return this.reserved.findLast(([since]) => since <= position)?.[1] ?? null;
  }

  isInGap(position) {
    return this.gaps.some(([first, last]) => first < position && position < last);
  }
}
