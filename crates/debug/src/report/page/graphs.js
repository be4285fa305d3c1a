// The source beside the forward and backward graphs, and the selection that ties them together.

/** By file and number: the line's element, its steps, and its share of their time. */
const sourceLines = new Map();
const lineAt = (key) => sourceLines.get(key) ?? sourceLines.set(key, { steps: [], seconds: 0 }).get(key);
let picked = [];
let codeChoice = 0;

function drawSource() {
  for (const step of originals) {
    step.lineKeys.forEach((key) => lineAt(key).steps.push(step));
    step.chargedKeys.forEach((key) => (lineAt(key).seconds += secondsOf(step.repeats) / step.chargedKeys.length));
  }
  data.graphs.forEach((graph) => graph.saved.forEach((value) => value.line && lineAt(keyOf(value.line))));
  data.graph_breaks.forEach((found) => found.line && (lineAt(keyOf(found.line)).graphBreak = found));
  data.advice.forEach((advice) => advice.line && (lineAt(keyOf(advice.line)).advice = advice));
  const slowest = largest([...sourceLines.values()], (line) => line.seconds);
  const files = Object.entries(data.sources).map(([file, lines]) => ({
    file,
    lines,
    seconds: sum(lines, ([number]) => sourceLines.get(keyOf([file, number]))?.seconds),
  }));
  for (const { file, lines } of files.sort((a, b) => b.seconds - a.seconds)) {
    const rows = lines.map(([number, text], at) => {
      const key = keyOf([file, number]);
      const line = sourceLines.get(key);
      const classes = at > 0 && lines[at - 1][0] !== number - 1 ? "line resumes" : "line";
      const share = line?.seconds ? `--share: ${(100 * line.seconds) / slowest}%` : null;
      const parts = [
        html("span", { class: "cost", style: share }, share && time(line.seconds)),
        html("span", { class: "number" }, number),
        html("span", { class: "text" }, text),
        line?.graphBreak && html("span", { class: "break", title: line.graphBreak.reason }, "graph break"),
      ];
      if (!line) return html("div", { class: classes }, parts);
      line.place = [file, number];
      return (line.element = html("button", { type: "button", class: classes, onclick: () => pickLine(key) }, parts));
    });
    byId("source").append(html("h3", { title: file }, file.split(/[\\/]/).slice(-3).join("/")));
    byId("source").append(html("div", { class: "listing" }, rows));
  }
}

/** A smooth line that leaves its first point and reaches its last going down. */
function curve(points) {
  const bend = ([x, y], at) => {
    const [fromX, fromY] = points[at];
    return `C${fromX},${(fromY + y) / 2} ${x},${(fromY + y) / 2} ${x},${y}`;
  };
  return `M${points[0]} ${points.slice(1).map(bend).join(" ")}`;
}

/** Of all the steps that a box stands for, in one training step or else in one run of their program. */
const runsOf = (step) => step.repeats.length * (step.program.calls || 1);
const boxSeconds = (step) =>
  step.seconds == null ? null : sum(step.repeats, (it) => it.seconds) * (step.program.calls || 1);

function drawStep(step, [x, y, width, height], rowCount, slowest) {
  const count = runsOf(step) > 1 ? `×${runsOf(step)}` : "";
  const hidden = step.computed.length - rowCount;
  step.rows = step.computed.slice(0, rowCount).map((operator, at) => {
    const operators = hidden > 0 && at === rowCount - 1 ? step.computed.slice(at) : [operator];
    const text = operators.length > 1 ? `and ${operators.length} more` : clipped(shortName(operator.op), 25);
    const element = svg(
      "g",
      { class: "operator", transform: `translate(6 ${36 + 15 * at})` },
      svg("rect", { width: width - 12, height: 13, rx: 3 }),
      svg("text", { x: 5, y: 10 }, text),
    );
    return { element, keys: operators.map((it) => keyOf(it.line)) };
  });
  const attributes = {
    class: `step ${step.kind}`,
    transform: `translate(${x} ${y})`,
    tabindex: 0,
    role: "button",
    onclick: () => pickStep(step),
    onkeydown: (event) => event.key === "Enter" && pickStep(step),
  };
  return (step.element = svg(
    "g",
    attributes,
    svg("title", {}, `${step.label} (${KINDS[step.kind]})`),
    count && svg("rect", { class: "stack", x: 3, y: 3, width, height, rx: 5 }),
    svg("rect", { class: "frame", width, height, rx: 5 }),
    svg("rect", { class: "heat", x: 4, y: 1, width: ((width - 8) * (boxSeconds(step) ?? 0)) / slowest, height: 2.5 }),
    svg("text", { class: "name", x: 7, y: 16 }, clipped(step.label, count ? 23 - count.length : 24)),
    count && svg("text", { class: "count", x: width - 7, y: 16 }, count),
    svg("text", { x: 7, y: 29 }, clipped(step.writes[0]?.replaceAll(" ", "") ?? "", 18)),
    svg("text", { class: "time", x: width - 7, y: 29 }, step.seconds == null ? "epilogue" : time(boxSeconds(step))),
    step.rows.map((row) => row.element),
  ));
}

function drawProgram(program, slowest) {
  const { boxes, rows, edges } = program.drawing;
  const shown = program.drawing.steps.map((at) => program.steps[at]);
  const xs = [
    ...boxes.flatMap(([x, , width]) => [x, x + width]),
    ...edges.flatMap((edge) => (edge[2] ?? []).map(([x]) => x)),
  ];
  const left = -largest(xs, (x) => -x) - 14;
  const [width, height] = [largest(xs, (x) => x) + 14 - left, largest(boxes, (box) => box[1] + box[3]) + 28];
  const bottoms = new Map();
  boxes.forEach(([, y, , tall]) => bottoms.set(y, Math.max(bottoms.get(y) ?? 0, y + tall)));
  const paths = edges.map(([from, to, route]) => {
    const [[fromX, fromY, fromWidth, fromHeight], [toX, toY, toWidth]] = [boxes[from], boxes[to]];
    // An edge goes straight down until it is clear of its row.
    const start = [fromY + fromHeight, bottoms.get(fromY)].map((y) => [fromX + fromWidth / 2, y]);
    const d = curve([...start, ...(route ?? []), [toX + toWidth / 2, toY]]);
    const path = svg("path", { class: route || toY - start[1][1] < 150 ? "edge" : "edge far", d });
    [from, to].forEach((end) => shown[end].edges.push(path));
    return path;
  });
  const nodes = shown.map((step, at) => drawStep(step, boxes[at], rows[at], slowest));
  return svg("svg", { viewBox: `${left} -14 ${width} ${height}`, width, height }, paths, nodes);
}

function drawSide(side) {
  const pane = byId(side);
  const own = programs.filter((program) => program.side === side && program.steps.length);
  const slowest = largest(originals, boxSeconds) || 1;
  const pictures = own.map((program) => {
    const calls = program.calls ? `${counted(program.calls, "run")} in the step` : "not part of the step shown";
    if (own.length > 1)
      pane.append(html("h3", {}, `Graph ${program.graphNumber}, of ${program.graph.function}: ${calls}`));
    return pane.appendChild(drawProgram(program, slowest));
  });
  let scale = 1;
  const zoom = (factor) => {
    factor = Math.min(Math.max(scale * factor, 0.1), 2) / scale;
    const middle = [pane.scrollLeft + pane.clientWidth / 2, pane.scrollTop + pane.clientHeight / 2];
    scale *= factor;
    for (const picture of pictures) {
      for (const side of ["width", "height"]) picture.setAttribute(side, picture.viewBox.baseVal[side] * scale);
    }
    pane.scrollTo(middle[0] * factor - pane.clientWidth / 2, middle[1] * factor - pane.clientHeight / 2);
  };
  const next = () => {
    const candidates = originals.filter((step) => step.program.side === side && step.element.matches(".picked"));
    const step = candidates[(candidates.findIndex((it) => it.element.matches(".current")) + 1) % candidates.length];
    if (step) showStep(step, true);
  };
  const button = (text, title, action) => html("button", { type: "button", title, onclick: action }, text);
  pane.previousElementSibling.append(
    html("span", { class: "faint" }, time(sum(own, (it) => it.seconds * it.calls))),
    html("button", { type: "button", class: "link next", hidden: "", title: "Go to the next of these", onclick: next }),
    button("−", "Zoom out", () => zoom(0.8)),
    button("+", "Zoom in", () => zoom(1.25)),
  );
  zoom(Math.min(1, Math.max(0.7, pane.clientWidth / largest(pictures, (picture) => picture.viewBox.baseVal.width))));
}

function drawGraphs() {
  const hasBackward = programs.some((program) => program.side === "backward");
  byId("backward").parentElement.hidden = !hasBackward;
  byId("graphs").classList.toggle("inference", !hasBackward);
  ["forward", "backward"].forEach(drawSide);
}

/** Scrolls a pane, and never the page around it, so that `element` is in its middle. */
function reveal(element, sideways) {
  const pane = element.closest(".scroll");
  const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  const across = sideways ? (inner.left + inner.right - outer.left - outer.right) / 2 : 0;
  pane.scrollBy(across, (inner.top + inner.bottom - outer.top - outer.bottom) / 2);
}

function mark(pickedSteps, keys) {
  picked.forEach((element) => element.classList.remove("picked", "current"));
  const rows = pickedSteps.flatMap((step) => step.rows).filter((row) => row.keys.some((key) => keys.includes(key)));
  picked = [
    ...pickedSteps.map((step) => step.element),
    ...(pickedSteps.length === 1 ? pickedSteps[0].edges : []),
    ...keys.map((key) => sourceLines.get(key).element),
    ...(keys.length === 1 ? rows.map((row) => row.element) : []),
  ];
  picked.forEach((element) => element.classList.add("picked"));
  for (const side of ["forward", "backward"]) {
    const count = pickedSteps.filter((step) => step.program.side === side).length;
    const button = byId(side).previousElementSibling.querySelector(".next");
    button.hidden = count < 2;
    button.textContent = `next of ${count}`;
  }
}

function pickLine(key, scrollsSource = false) {
  const line = sourceLines.get(key);
  mark(line.steps, [key]);
  if (scrollsSource) reveal(line.element, false);
  const charged = line.steps.filter((step) => step.chargedKeys.includes(key));
  const foremost = (side) => {
    const own = (charged.length ? charged : line.steps).filter((step) => step.program.side === side);
    return own.sort((a, b) => boxSeconds(b) - boxSeconds(a))[0];
  };
  const shown = ["forward", "backward"].map(foremost).filter(Boolean);
  shown.forEach((step) => reveal(step.element, true));
  if (shown.length) return showStep(shown[0], false);
  const reason = line.graphBreak
    ? html("pre", {}, line.graphBreak.reason)
    : html("p", {}, line.advice?.cause ?? "No kernel computes this line.");
  byId("details").replaceChildren(html("div", {}, html("h3", {}, placeOf(line.place)), reason));
}

function pickStep(step, scrollsGraph = false) {
  mark([step], step.lineKeys);
  const key = step.chargedKeys.at(-1);
  if (key) reveal(sourceLines.get(key).element, false);
  showStep(step, scrollsGraph);
}

function showStep(step, scrollsGraph) {
  picked.forEach((element) => element.classList.toggle("current", element === step.element));
  if (scrollsGraph) reveal(step.element, true);
  const seconds = step.seconds == null ? null : boxSeconds(step) / runsOf(step);
  const share = sum(step.repeats, (it) => it.share_of_limit) / step.repeats.length;
  const rate = (amount, unit) =>
    seconds
      ? ` · ${scaled(
          amount / seconds,
          1000,
          ["", "k", "M", "G", "T"].map((prefix) => prefix + unit),
        )}`
      : "";
  const facts = html(
    "div",
    {},
    html("h3", {}, step.label, tag(step.kind)),
    html(
      "dl",
      {},
      runsOf(step) > 1 && figure(`Time of ${runsOf(step)} runs`, time(boxSeconds(step))),
      figure("Time of one run", time(seconds)),
      figure("Bytes", size(step.bytes) + rate(step.bytes, "B/s")),
      figure("FLOPs", flops(step.flops) + (step.flops ? rate(step.flops, "/s") : "")),
      step.limit && figure(`Of the ${step.limit} limit`, [bar(share, step.kind), percent(share)]),
    ),
    step.why && html("p", {}, `Not fused: ${step.why}.`),
    step.seconds == null &&
      step.kind === "kernel" &&
      html("p", {}, "It runs inside the product before it, whose time includes it."),
    [
      ["Reads", step.reads],
      ["Writes", step.writes],
    ].map(([verb, tensors]) =>
      html(
        "p",
        { class: "mono" },
        html("span", { class: "faint" }, `${verb} `),
        tensors.map((tensor) => tensor.replaceAll(" ", "")).join(", ") || "nothing",
      ),
    ),
  );
  const operators = step.operators.map((operator) =>
    html(
      "tr",
      {},
      html("td", { class: operator.is_view ? "mono faint" : "mono" }, operator.op.replace(/^aten\.|\.default$/g, "")),
      html("td", { class: "right" }, lineLink(operator.line)),
    ),
  );
  const heading = html("h3", {}, counted(operators.length, "operator"));
  byId("details").replaceChildren(facts, html("div", {}, heading, html("table", {}, operators)), codeOf(step));
}

function codeOf(step) {
  const kernel = step.program.kernels[step.kernel];
  if (!kernel)
    return html(
      "div",
      {},
      html("h3", {}, "Code"),
      html("p", { class: "faint" }, `A ${KINDS[step.kind]} has no generated code.`),
    );
  const listing = html("pre");
  const texts = [["Loops", kernel.loops], ...(kernel.code ? [[`Generated code (${kernel.target})`, kernel.code]] : [])];
  const buttons = tabs(texts.map(([name, text], at) => [name, () => ([codeChoice, listing.textContent] = [at, text])]));
  buttons[Math.min(codeChoice, buttons.length - 1)].click();
  return html("div", {}, html("div", { class: "switch", role: "tablist" }, buttons), listing);
}

function lineLink(line) {
  if (!sourceLines.has(keyOf(line))) return placeOf(line);
  return link(placeOf(line), () => {
    showGraphs();
    pickLine(keyOf(line), true);
  });
}
