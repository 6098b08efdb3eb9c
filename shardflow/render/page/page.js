"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const unmark = (...names) => names.forEach((name) => all(`.${name}`).forEach((each) => each.classList.remove(name)));

// Panning and zooming move the SVG's view box, which always has the shape of its pane.
const pane = byId("graph");
const svg = pane.querySelector("svg");
const whole = { width: svg.viewBox.baseVal.width, height: svg.viewBox.baseVal.height };
const view = { x: 0, y: 0, scale: 1 }; // its centre, and pixels for each point
const LEGIBLE = 1.1;
pane.classList.add("movable");

function look(x, y, scale) {
  Object.assign(view, { x, y, scale: Math.min(6, Math.max(0.005, scale)) });
  const [width, height] = [pane.clientWidth / view.scale, pane.clientHeight / view.scale];
  svg.setAttribute("viewBox", `${x - width / 2} ${y - height / 2} ${width} ${height}`);
}
const pan = (right, down) => look(view.x + right / view.scale, view.y + down / view.scale, view.scale);
const zoom = (factor) => look(view.x, view.y, view.scale * factor);
const fit = () =>
  look(whole.width / 2, whole.height / 2, Math.min(1.5, pane.clientWidth / whole.width, pane.clientHeight / whole.height));

function offset(x, y) {
  const box = pane.getBoundingClientRect();
  return [x - box.left - box.width / 2, y - box.top - box.height / 2];
}
function centreOn(node) {
  const box = node.getBoundingClientRect();
  pan(...offset(box.left + box.width / 2, box.top + box.height / 2));
  look(view.x, view.y, Math.max(view.scale, LEGIBLE));
}

byId("zoom-in").onclick = () => zoom(1.4);
byId("zoom-out").onclick = () => zoom(1 / 1.4);
byId("fit").onclick = fit;
new ResizeObserver(() => zoom(1)).observe(pane);
pane.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [right, down] = offset(event.clientX, event.clientY);
  pan(right, down);
  zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)));
  pan(-right, -down);
}, { passive: false });
let dragged = 0;
pane.onpointerdown = () => (dragged = 0);
pane.onpointermove = (event) => {
  if (!event.buttons) return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  pan(-event.movementX, -event.movementY);
};
pane.onkeydown = (event) => {
  const steps = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] };
  const factors = { "+": 1.4, "=": 1.4, "-": 1 / 1.4 };
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (steps[event.key]) pan(...steps[event.key]);
  else if (factors[event.key]) zoom(factors[event.key]);
  else if (event.key === "0") fit();
  else return;
  event.preventDefault();
};
fit();

const nodes = all(".node", svg);
for (const [node, box] of nodes.map((node) => [node, node.getBBox()])) {
  const halo = document.createElementNS(svg.namespaceURI, "rect");
  const sides = { class: "halo", x: box.x - 7, y: box.y - 7, width: box.width + 14, height: box.height + 14, rx: 8 };
  Object.entries(sides).forEach(([name, value]) => halo.setAttribute(name, value));
  node.append(halo);
}

// Choosing a collective or a finding.
const choices = new Map(all("[data-choice]").map((row) => [row, JSON.parse(row.dataset.choice)]));
const invitation = byId("story").textContent;

function clear() {
  unmark("chosen", "cause");
  all("[aria-current]").forEach((each) => each.removeAttribute("aria-current"));
  byId("story").textContent = invitation;
}
function choose(row, { move = true } = {}) {
  const { line, nodes, causes, story } = choices.get(row);
  clear();
  row.setAttribute("aria-current", "true");
  [row, ...[line, ...nodes].map(byId)].forEach((each) => each?.classList.add("chosen"));
  causes.filter((id) => id !== line).forEach((id) => byId(id).classList.add("cause"));
  byId("story").textContent = story + (nodes.length ? "" : "\n(It has no box in this picture.)");
  if (line) byId("code").scrollTop = byId(line).offsetTop - byId("code").clientHeight / 3;
  if (move && nodes.length) centreOn(byId(nodes[0]));
}
for (const row of choices.keys()) {
  row.onclick = () => choose(row);
  row.onkeydown = (event) => {
    const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.querySelector("button").focus();
    choose(next);
  };
}
for (const node of nodes) {
  node.onclick = () => {
    const row = [...choices.keys()].find((each) => choices.get(each).nodes.includes(node.id));
    if (!row || dragged > 4) return;
    choose(row, { move: false });
    row.scrollIntoView({ block: "nearest" });
  };
}

// Sorting. Numbers start with the largest.
all("#collectives th").forEach((head, column, heads) => {
  head.onclick = () => {
    const rows = all("#collectives [data-choice]");
    const numeric = rows[0]?.cells[column].dataset.number !== undefined;
    const descending = head.ariaSort ? head.ariaSort === "ascending" : numeric;
    const compare = (a, b) =>
      numeric ? a.dataset.number - b.dataset.number : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    rows.sort((a, b) => compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1));
    byId("collectives").tBodies[0].append(...rows);
    heads.forEach((each) => each.removeAttribute("aria-sort"));
    head.setAttribute("aria-sort", descending ? "descending" : "ascending");
  };
});

// Searching the boxes' labels and tooltips. Enter goes to the next match.
const search = byId("search");
const said = (node) => [...all("text", node).map((text) => text.textContent), node.querySelector("a")?.getAttribute("xlink:title")];
const texts = new Map(nodes.map((node) => [node, said(node).join(" ").replace(/\s+/g, " ").toLowerCase()]));
let matches = [];
let current = 0;

function showMatch(step) {
  current = matches.length ? (current + step + matches.length) % matches.length : 0;
  byId("matches").value = matches.length ? `${current + 1} of ${matches.length}` : search.value.trim() && "no match";
  if (matches.length) centreOn(matches[current]);
}
search.oninput = () => {
  const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  matches = terms.length ? nodes.filter((node) => terms.every((term) => texts.get(node).includes(term))) : [];
  unmark("match");
  matches.forEach((node) => node.classList.add("match"));
  pane.classList.toggle("searching", terms.length > 0);
  current = 0;
  showMatch(0);
};
search.onkeydown = (event) => {
  if (event.key === "Enter") showMatch(event.shiftKey ? -1 : 1);
};
document.onkeydown = (event) => {
  if (event.target === search) return;
  if (event.key === "Escape") clear();
  if (event.key === "/") {
    event.preventDefault();
    search.focus();
  }
};
