// The status, the side panels and the commands.

const POLL_MS = 300;
const LIVE = ["running", "paused", "stalled"];
const COMMANDS = ["pause", "resume", "save", "validate", "scale", "stop"];
let latest = null;

function duration(seconds) {
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  return hours ? `${hours} h ${minutes} min` : minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

// Redrawn only on a change, which keeps a selection and an opened traceback.
function fill(id, items, draw, otherwise) {
  const place = byId(id);
  const content = JSON.stringify([items, otherwise]);
  if (place.content === content) return;
  place.content = content;
  place.replaceChildren(...(items.length ? items.map(draw) : [element("div", { className: "none" }, otherwise)]));
}

const row = (cells, properties = {}, tag = "td") =>
  element("tr", properties, ...cells.map((cell) => element(tag, {}, cell)));

function showProgress(status) {
  const outOf = (done, total) => [count(done), element("small", {}, total ? ` of ${count(total)}` : "")];
  byId("step").replaceChildren(...outOf(status.step, status.total_steps));
  byId("epoch").replaceChildren(...outOf(status.epoch, status.max_epochs));
  byId("pace").textContent = number(status.steps_per_second);
  byId("left").textContent = status.seconds_left == null ? "–" : duration(status.seconds_left);
  Object.assign(byId("bar"), { max: status.total_steps || 1, value: status.step, hidden: !status.total_steps });
  const name = status.log_dir?.split(/[\\/]/).slice(-2).join("/") ?? "";
  Object.assign(byId("name"), { textContent: name, title: status.log_dir ?? "" });
  document.title = `${status.status} · ${name || "evtrain"}`;
}

function showPanels(status) {
  fill("checkpoints", status.checkpoints.toReversed(), ({ path, time, best }) =>
    row([path.split(/[\\/]/).at(-1), best ? "best" : "", element("time", {}, clock(time))], { title: path }), "None yet");
  const subscribers = Object.entries(status.subscribers ?? {});
  fill("subscribers", subscribers.length ? [null, ...subscribers] : [], (entry) => {
    if (!entry) return row(["", "lag", "done", "lost"], {}, "th");
    const [name, { lag, delivered, failed, dropped, error }] = entry;
    const marks = error ? { className: "trouble", title: error } : {};
    return row([name, ...[lag, delivered, failed + dropped].map(count)], marks);
  }, "Known only while the run's own monitor is up");
  fill("notices", status.notices.toReversed(), ({ time, step, text, detail, is_trouble }) => {
    const line = [element("time", { title: `step ${step}` }, clock(time)), text];
    const marks = { className: is_trouble ? "trouble" : "" };
    if (!detail) return element("div", marks, ...line);
    return element("details", {}, element("summary", marks, ...line), element("pre", {}, detail));
  }, "Nothing yet");
  fill("hparams", Object.entries(status.hparams), ([name, value]) =>
    row([name, typeof value === "string" ? value : JSON.stringify(value)]), "None given");
}

function showState(state, label, error, steerable) {
  Object.assign(byId("status"), { className: state, textContent: label });
  Object.assign(byId("error"), { hidden: !error, textContent: error ?? "" });
  for (const id of COMMANDS) byId(id).disabled = !steerable;
  byId("pause").hidden = state === "paused";
  byId("resume").hidden = state !== "paused";
}

async function refresh() {
  try {
    const status = (latest = await ask("status?dashboard"));
    const doing = status.status === "running" && { val: "validating", test: "testing" }[status.stage];
    const label = status.loading ? "reading the journal" : doing || status.status;
    const steerable = LIVE.includes(status.status) && status.subscribers != null;
    showState(status.loading ? "" : status.status, label, status.error, steerable);
    showProgress(status);
    showPanels(status);
    await Promise.all([showCharts(status), showMedia(status)]).catch(console.error); // Stop still works
  } catch (error) {
    const gone = error instanceof TypeError; // a run's own monitor ends with it
    if (!gone || !latest || LIVE.includes(latest.status)) {
      showState("", "disconnected", gone ? "The monitor does not answer. Trying again." : error.message, false);
    }
  }
  setTimeout(refresh, POLL_MS);
}

function tell(text) {
  const outcome = Object.assign(byId("outcome"), { hidden: false, textContent: text });
  clearTimeout(outcome.timer);
  outcome.timer = setTimeout(() => (outcome.hidden = true), 6000);
}

async function send(command) {
  const name = command.type.replaceAll("_", " ");
  tell(`${name}: waiting for the step to end`);
  try {
    const { status, step, detail } = await ask("commands", { method: "POST", body: JSON.stringify(command) });
    tell(status === "applied" ? `${name}: applied at step ${count(step)}` : `${name}: rejected, because ${detail}`);
  } catch (error) {
    tell(`${name}: ${error.message}`);
  }
}

for (const type of ["pause", "resume", "save", "validate"]) byId(type).onclick = () => send({ type });
byId("stop").onclick = () => confirm("Save and end the run?") && send({ type: "stop" });
byId("scale").onclick = () => {
  const factor = prompt("Multiply every learning rate by", "0.5");
  if (factor !== null) send({ type: "scale_learning_rate", factor: Number(factor.replace(",", ".")) });
};
byId("unzoom").onclick = () => setZoom(null);
refresh();
