// Images, text and histograms: the newest of each name, and a slider for those before it.

const viewers = new Map();

class Viewer {
  constructor(name) {
    this.seqs = [];
    this.chosen = null; // a seq, or null to follow the newest
    this.step = element("span");
    this.place = element("div", { className: "shown" });
    this.slider = element("input", { type: "range", min: 0, ariaLabel: `History of ${name}` });
    this.slider.oninput = () => {
      const index = this.slider.valueAsNumber;
      this.chosen = index === this.seqs.length - 1 ? null : this.seqs[index];
      this.show();
    };
    const heading = element("div", { className: "heading" }, element("h2", {}, name), this.step);
    this.card = element("section", { className: "card" }, heading, this.place, this.slider);
    viewWatcher.observe(this.card);
  }

  async show() {
    const seq = this.seqs.includes(this.chosen) ? this.chosen : this.seqs.at(-1);
    Object.assign(this.slider, { max: this.seqs.length - 1, hidden: this.seqs.length < 2 });
    this.slider.value = this.seqs.indexOf(seq);
    const asked = `${seq} ${colour("text")} ${this.place.clientWidth}`;
    if (asked === this.asked) return;
    this.asked = asked;
    const event = await ask(`media?seq=${seq}`).catch(() => (this.asked = null));
    if (asked !== this.asked) return;
    this.step.textContent = `step ${count(event.step)}`;
    this.plot?.destroy();
    this.plot = null;
    if (event.kind === "image") {
      const png = event.png.replaceAll("-", "+").replaceAll("_", "/");
      this.place.replaceChildren(element("img", { src: `data:image/png;base64,${png}`, alt: event.name }));
    } else if (event.kind === "text") {
      this.place.replaceChildren(element("pre", {}, event.text));
    } else {
      this.place.replaceChildren();
      this.plot = this.histogram(event);
    }
  }

  histogram({ edges, counts }) {
    const centres = counts.map((_, index) => (edges[index] + edges[index + 1]) / 2);
    const bars = { paths: uPlot.paths.bars({ size: [0.85] }), points: { show: false }, width: 0 };
    return new uPlot({
      width: this.place.clientWidth,
      height: this.place.clientHeight,
      series: [{}, { ...bars, fill: colour("series-0") }],
      axes: axes(distinctLabels),
      scales: { x: { time: false, range: linearRange }, y: { range: (plot, low, high) => [0, high || 1] } },
      legend: { show: false },
      cursor: { show: false },
    }, [centres, counts], this.place);
  }
}

async function showMedia(status) {
  const entries = new Map(Object.entries(status.media));
  for (const [name, viewer] of viewers) if (!entries.has(name) && viewers.delete(name)) viewer.card.remove();
  for (const [name, { seqs }] of entries) {
    if (!viewers.has(name)) byId("media").append(viewers.set(name, new Viewer(name)).get(name).card);
    const viewer = Object.assign(viewers.get(name), { seqs });
    viewer.card.hidden = !matchesFilter(name);
    if (inView.has(viewer.card)) await viewer.show();
  }
}
