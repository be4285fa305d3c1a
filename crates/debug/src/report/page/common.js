// The report's data, and what every view needs. Strings reach the document only as text nodes and attribute values.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const KINDS = { kernel: "fused kernel", routine: "matrix routine", library: "library call" };

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null && child !== false) element.append(child);
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
// The parser knows the namespace of SVG.
const SVG = new DOMParser().parseFromString("<svg></svg>", "text/html").body.firstChild.namespaceURI;
const svg = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

function scaled(number, base, units) {
  let power = 0;
  for (; number >= 999.5 && power < units.length - 1; power++) number /= base;
  return `${Number(number.toPrecision(3))} ${units[power]}`.trim();
}
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const time = (seconds) => (seconds == null ? "–" : scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]));
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (count) => (count == null ? "–" : scaled(count, 1000, ["", "k", "M", "G", "T"]));
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, of) => items.reduce((total, item) => total + (of(item) ?? 0), 0);
const largest = (items, of) => items.reduce((most, item) => Math.max(most, of(item) ?? 0), 0);
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const shortName = (op) =>
  op
    .replace(/^(aten|firesteel)\./, "")
    .replace(/\.\w+$/, "")
    .replace(/^_+/, "")
    .replace(/^scaled_dot_product_|_for_cpu/g, "");
const keyOf = (line) => (line ? `${line[0]}:${line[1]}` : "");
const placeOf = (line) => (line ? `${line[0].split(/[\\/]/).pop()}:${line[1]}` : "");

function grouped(items, keyOfItem) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOfItem(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

const programs = data.graphs.flatMap((graph, graphNumber) =>
  graph.programs.map((program, at) =>
    Object.assign(program, {
      graph,
      graphNumber,
      drawing: data.drawings[graphNumber][at],
      side: program.role === "forward" ? "forward" : "backward",
    }),
  ),
);
const steps = programs.flatMap((program) =>
  program.steps.map((step) => {
    const computed = step.operators.filter((operator) => !operator.is_view);
    const lines = (computed.length ? computed : step.operators).map((operator) => operator.line).filter(Boolean);
    return Object.assign(step, {
      program,
      computed,
      line: lines.at(-1),
      lineKeys: [
        ...new Set(step.operators.filter((operator) => operator.line).map((operator) => keyOf(operator.line))),
      ],
      chargedKeys: [...new Set(lines.map(keyOf))],
      label: step.kind === "kernel" ? step.name : shortName(step.name),
      total: (step.seconds ?? 0) * program.calls,
      // The first step of each kind has the box, and knows those that repeat it.
      original: program.steps[step.same_as] ?? step,
      repeats: [],
      edges: [],
    });
  }),
);
steps.forEach((step) => step.original.repeats.push(step));
const originals = steps.filter((step) => step.original === step);
const countOf = (group) => sum(group, (step) => step.program.calls);
const secondsOf = (group) => sum(group, (step) => step.total);
const stepSeconds = sum(steps, (step) => step.total);

const tag = (kind) => html("span", { class: `tag ${kind}` }, KINDS[kind]);
const bar = (share, classes = "") => html("span", { class: `bar ${classes}`, style: `--share: ${share * 100}%` });
const figure = (name, value) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
const link = (text, action) => html("button", { type: "button", class: "link", onclick: action }, text);

const card = (title, note, ...content) =>
  html("div", { class: "card" }, html("h2", {}, title), note && html("p", {}, note), ...content);

/** Buttons of which one is selected. Each choice is a name and what to do. */
function tabs(choices) {
  const buttons = choices.map(([name, action], at) => {
    const choose = () => {
      buttons.forEach((button, other) => button.setAttribute("aria-selected", other === at));
      action();
    };
    return html("button", { type: "button", role: "tab", onclick: choose }, name);
  });
  return buttons;
}
