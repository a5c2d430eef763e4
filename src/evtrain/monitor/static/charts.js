// The curves. The server thins them to the screen: a line of means, in a band of lows and highs.

const charts = new Map();
let zoom = null;

function axes(xLabels) {
  const shared = () => ({
    stroke: () => colour("faint"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: () => colour("line"), width: 1 },
    ticks: { show: false },
  });
  const width = (plot, labels) => 18 + 7 * Math.max(2, ...(labels ?? []).map((each) => each.length));
  return [
    { ...shared(), size: 26, space: 52, values: xLabels },
    { ...shared(), size: width, values: distinctLabels },
  ];
}

// With as many digits as it takes to tell them apart.
function distinctLabels(plot, ticks) {
  const shown = ticks.filter((tick) => tick != null);
  let digits = 4;
  while (digits < 12 && new Set(shown.map((tick) => number(tick, digits))).size < shown.length) digits++;
  return ticks.map((tick) => (tick == null ? "" : number(tick, digits)));
}

// Left to itself, uPlot hangs on a range that is as narrow as rounding, or beyond its powers of ten.
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function linearRange(plot, lowest, highest) {
  const [low, high] = [lowest ?? 0, highest ?? 1].map((each) => clamp(each, -1e30, 1e30));
  const margin = Math.max((high - low) / 12, Math.max(-low, high) * 1e-4, high - low ? 1e-14 : 0);
  return margin > 1e-15 ? [low - margin, high + margin] : [low - 1, high + 1];
}

const logRange = (plot, low, high) =>
  uPlot.rangeLog(clamp(low ?? 1, 1e-20, 1e19), clamp(high ?? 10, 1e-19, 1e20), 10, false);

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 6 });
const wholeSteps = [...Array(12).keys()].flatMap((power) => [1, 2, 5].map((m) => m * 10 ** power));

class Chart {
  constructor(title) {
    this.names = [];
    this.latest = {};
    this.place = element("div", { className: "plot" });
    this.legend = element("div", { className: "legend" });
    this.where = element("span");
    const heading = element("div", { className: "heading" }, element("h2", {}, title), this.where);
    this.card = element("section", { className: "card" }, heading, this.place, this.legend);
    viewWatcher.observe(this.card);
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.place);
  }

  size() {
    return { width: this.place.clientWidth, height: this.place.clientHeight };
  }

  build(logarithmic) {
    const series = this.names.flatMap((name, index) => {
      const stroke = () => colour(`series-${index % 4}`);
      const edge = { width: 0, spanGaps: true, points: { show: false } };
      const show = (plot, own) => plot.data[own].filter((y) => y != null).length <= 40;
      return [{ stroke, width: 1.75, spanGaps: true, points: { show, size: 5, fill: stroke } }, edge, { ...edge }];
    });
    const bands = this.names.map((name, index) => ({
      series: [3 * index + 3, 3 * index + 2],
      fill: () => `${colour(`series-${index % 4}`)}30`,
    }));
    const [x, y] = axes((plot, ticks) => ticks.map(compact.format));
    const setSelect = (plot) => {
      const { left, width } = plot.select;
      if (width > 0) setZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
      plot.setSelect({ width: 0, height: 0 }, false);
    };
    const range = (plot, low, high) => zoom ?? (low < high ? [low, high] : [low - 1, high + 1]);
    this.plot?.destroy();
    this.plot = new uPlot({
      ...this.size(),
      series: [{}, ...series],
      bands,
      axes: [{ ...x, incrs: wholeSteps }, y],
      scales: { x: { time: false, range }, y: logarithmic ? { distr: 3, range: logRange } : { range: linearRange } },
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false } },
      hooks: { setSelect: [setSelect], setCursor: [() => this.label()] },
    }, [], this.place);
    this.plot.over.ondblclick = () => setZoom(null);
  }

  draw(curves, logarithmic) {
    const shape = JSON.stringify([this.names, logarithmic]);
    if (shape !== this.shape) this.build(logarithmic);
    this.shape = shape;
    this.tables = this.names.map((name) => {
      const [steps, ...rows] = curves.get(name) ?? [[], [], [], []];
      return [steps, ...rows.map((row) => row.map((y) => (logarithmic && y <= 0 ? null : y)))];
    });
    this.plot.setData(uPlot.join(this.tables));
    this.label();
  }

  // The latest values, or those nearest to the pointer.
  label() {
    const step = this.plot.cursor.idx == null ? null : this.plot.data[0][this.plot.cursor.idx];
    this.where.textContent = step == null ? "" : `step ${count(step)}`;
    this.legend.replaceChildren(...this.names.map((name, index) => {
      const [steps, means] = this.tables?.[index] ?? [[], []];
      const distances = step == null ? [] : steps.map((each) => Math.abs(each - step));
      const value = step == null ? this.latest[name] : means[distances.indexOf(Math.min(...distances))];
      const dot = element("i");
      dot.style.background = `var(--series-${index % 4})`;
      return element("span", {}, dot, name, " ", element("b", {}, number(value)));
    }));
  }
}

function setZoom(range) {
  zoom = range;
  byId("unzoom").hidden = !range;
}

// train/loss, train/loss_epoch and val/loss share a chart.
const titleOf = (name) => name.replace(/^(train|val|test)\//, "").replace(/(?<=.)_epoch$/, "");
const lossFirst = (a, b) => (b === "loss") - (a === "loss") || a.localeCompare(b);
const lineOrder = (name) => (name.endsWith("_epoch") ? 2 : 0) + (name.startsWith("train/") ? 0 : name.startsWith("val/") ? 1 : 3);

async function showCharts(status) {
  const groups = Map.groupBy(Object.keys(status.metrics), titleOf);
  if (groups.size !== charts.size || [...groups.keys()].some((title) => !charts.has(title))) {
    for (const title of charts.keys()) if (!groups.has(title)) charts.delete(title);
    for (const title of groups.keys()) if (!charts.has(title)) charts.set(title, new Chart(title));
    byId("charts").replaceChildren(...[...charts.keys()].sort(lossFirst).map((t) => charts.get(t).card));
  }
  const logarithmic = byId("logarithmic").checked;
  const asked = JSON.stringify([status.seq, zoom, logarithmic, colour("text")]);
  for (const [title, chart] of charts) {
    chart.names = groups.get(title).sort((a, b) => lineOrder(a) - lineOrder(b));
    chart.latest = status.metrics;
    chart.card.hidden = !chart.names.some(matchesFilter);
  }
  const stale = [...charts.values()].filter((chart) => inView.has(chart.card) && chart.asked !== asked);
  if (!stale.length) return;
  const query = new URLSearchParams(stale.flatMap((chart) => chart.names.map((name) => ["name", name])));
  query.set("points", Math.max(64, Math.min(1024, Math.round(stale[0].size().width / 2))));
  if (zoom) ["start", "end"].forEach((key, index) => query.set(key, zoom[index]));
  const curves = new Map(Object.entries(await ask(`curves?${query}`)));
  for (const chart of stale) {
    chart.asked = asked;
    chart.draw(curves, logarithmic);
  }
}
