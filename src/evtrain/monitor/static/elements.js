// What the other scripts share. A run's text enters the page only through `element`, as text.

const byId = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function ask(route, options = {}) {
  const response = await fetch(route, { ...options, headers: { Authorization: `Bearer ${token}` } });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const count = (value) => value.toLocaleString("en-US");
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hour12: false });
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "–"; // NaN and the infinities come as strings
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  return String(Number(size >= 10 ** (digits - 1) ? value.toFixed(0) : value.toPrecision(digits)));
}

// Only cards in view are fetched and drawn, so hundreds of metrics cost what a screenful does.
const inView = new Set();
const viewWatcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
}, { rootMargin: "300px" });

const matchesFilter = (name) => name.toLowerCase().includes(byId("filter").value.toLowerCase());
