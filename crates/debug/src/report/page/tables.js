// The views that are lists: kernels by time, memory, and the compile.

/** Each column has a `name` and a `cell`, and with `by` it can sort the rows, largest first. */
function table(columns, rows, sortedBy) {
  const body = html("tbody");
  const classOf = (column) => (column.isNumber ? "right" : column.style);
  const draw = (by) => {
    if (by) rows.sort((a, b) => (by.by(b) ?? -1) - (by.by(a) ?? -1));
    heads.forEach((head, at) =>
      columns[at] === by ? head.setAttribute("aria-sort", "descending") : head.removeAttribute("aria-sort"),
    );
    const cells = (row) => columns.map((column) => html("td", { class: classOf(column) }, column.cell(row)));
    body.replaceChildren();
    fill(
      body,
      {},
      rows.map((row) => html("tr", {}, cells(row))),
    );
  };
  const heads = columns.map((column) => {
    const name = column.by
      ? html("button", { type: "button", title: "Sort", onclick: () => draw(column) }, column.name)
      : column.name;
    return html("th", { class: column.isNumber ? "right" : null }, name);
  });
  draw(columns.find((column) => column.name === sortedBy));
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), body);
}
const numbers = (name, by, format) => ({ name, by, isNumber: true, cell: (row) => format(by(row)) });

function stepLink(step) {
  return link(clipped(step.label, 32), () => {
    showGraphs();
    pickStep(step.original, true);
  });
}

function drawKernels() {
  const inStep = steps.filter((step) => step.program.calls);
  const alike = grouped(inStep, (step) =>
    [step.program.side, step.kind, step.name, keyOf(step.line), step.bytes].join(),
  );
  const slowest = largest(alike, secondsOf) || 1;
  const limitOf = (group) => (group[0].limit ? sum(group, (step) => step.share_of_limit) / group.length : null);
  const columns = [
    { name: "Step", style: "mono", cell: ([step]) => stepLink(step) },
    { name: "Kind", cell: ([step]) => tag(step.kind) },
    { name: "Pass", cell: ([step]) => step.program.side },
    { name: "Line", cell: ([step]) => lineLink(step.line) },
    numbers("Runs", countOf, String),
    numbers("Time", (group) => secondsOf(group) || null, time),
    {
      name: "Of the step",
      style: "measure",
      cell: (group) => [bar(secondsOf(group) / slowest), percent(secondsOf(group) / (stepSeconds || 1))],
    },
    numbers("Bytes a run", ([step]) => step.bytes, size),
    numbers("FLOPs a run", ([step]) => step.flops, flops),
    {
      name: "Of the machine's limit",
      style: "measure",
      by: limitOf,
      cell: (group) =>
        group[0].limit && [bar(limitOf(group), group[0].kind), `${percent(limitOf(group))} of ${group[0].limit}`],
    },
  ];
  const calls = grouped(
    inStep.filter((step) => step.kind === "library"),
    (step) => [step.name, keyOf(step.line), step.why].join(),
  );
  const callColumns = [
    { name: "Operator", style: "mono", cell: ([step]) => stepLink(step) },
    numbers("Runs", countOf, String),
    numbers("Time", secondsOf, time),
    {
      name: "Of the machine's limit",
      style: "measure",
      cell: (group) => group[0].limit && `${percent(limitOf(group))} of ${group[0].limit}`,
    },
    { name: "Line", cell: ([step]) => lineLink(step.line) },
    { name: "Why it is a library call", cell: ([step]) => step.why },
  ];
  const note =
    "Equal steps of one line share a row. The limits are measured here: a copy of as many bytes, and a large matmul.";
  byId("kernels").append(
    card("Time by kernel", note, table(columns, alike, "Time")),
    card(
      "Library calls",
      calls.length
        ? "PyTorch runs these, and nothing fuses across them."
        : "None: firesteel's own code runs every step.",
      calls.length > 0 && table(callColumns, calls, "Time"),
    ),
  );
}

function plotMemory(series) {
  const [width, height, left, right, top, bottom] = [1200, 300, 76, 1190, 22, 272];
  const peak = largest(series, ([, , curve]) => curve.peak) || 1;
  const tick = 2 ** Math.max(0, Math.ceil(Math.log2(peak / 6)));
  const y = (bytes) => bottom - ((bottom - top) * bytes) / peak;
  const hasBackward = series.some(([, , curve]) => curve.backward.length);
  const turn = hasBackward ? (left + right) / 2 : right;
  const ticks = Array.from({ length: Math.floor(peak / tick) + 1 }, (_, at) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(at * tick), y2: y(at * tick) }),
    svg("text", { x: left - 8, y: y(at * tick) + 4, "text-anchor": "end" }, size(at * tick)),
  ]);
  const spread = (values, from, to) =>
    values.map((bytes, at) => [from + ((to - from) * (at + 1)) / values.length, y(bytes)]);
  const curves = series.map(([name, style, curve], at) => {
    const points = [[left, bottom], ...spread(curve.forward, left, turn), ...spread(curve.backward, turn, right)];
    const label = `${name}: ${size(curve.peak)} at the peak`;
    return svg(
      "g",
      { class: style },
      svg("polygon", { class: "area", points: [...points, [points.at(-1)[0], bottom]].join(" ") }),
      svg("polyline", { class: "curve", points: points.join(" ") }),
      svg("text", { class: "peak", x: left + 12 + 230 * at, y: 13 }, label),
    );
  });
  const phase = (name, x) => svg("text", { x, y: height - 8, "text-anchor": "middle" }, name);
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Memory over one step" },
    ticks.flat(),
    hasBackward && [
      svg("line", { class: "grid", x1: turn, x2: turn, y1: top, y2: height }),
      phase("backward", (turn + right) / 2),
    ],
    phase("forward", (left + turn) / 2),
    curves,
  );
}

function drawMemory() {
  const series = [
    ["eager", "eager", data.memory.eager],
    ["firesteel", "ours", data.memory.firesteel],
  ].filter((it) => it[2]);
  const note =
    "The tensors that the graphs make, gradients included, from operator to operator. Parameters and inputs are left out.";
  const values = data.graphs.flatMap((graph) => (graph.programs.some((it) => it.calls) ? graph.saved : []));
  const listOf = (title, chosen, explanation) => {
    const alike = grouped(chosen, (value) => [value.op, value.tensor, keyOf(value.line), value.reason].join());
    const columns = [
      {
        name: "Result of",
        style: "mono",
        cell: ([value]) => (value.op ? clipped(shortName(value.op), 36) : "an argument"),
      },
      { name: "Tensor", style: "mono measure", cell: ([value]) => value.tensor },
      { name: "Line", cell: ([value]) => lineLink(value.line) },
      numbers("Count", (group) => group.length, String),
      numbers("Size", (group) => sum(group, (value) => value.bytes), size),
      { name: "Because", cell: ([value]) => value.reason },
    ];
    const heading = `${title}: ${size(sum(chosen, (value) => value.bytes))} in ${counted(chosen.length, "tensor")}`;
    return chosen.length > 0 && card(heading, explanation, table(columns, alike, "Size"));
  };
  fill(byId("memory"), {}, [
    card("Memory over one step", note, plotMemory(series)),
    listOf(
      "Saved",
      values.filter((value) => value.is_saved && !value.is_borrowed),
      "Kept from the forward until the backward has read them.",
    ),
    listOf(
      "Recomputed",
      values.filter((value) => !value.is_saved),
      "The backward computes these again, most of them inside its kernels.",
    ),
    listOf(
      "Borrowed",
      values.filter((value) => value.is_borrowed),
      "Saved without taking memory.",
    ),
  ]);
}

function folded(text) {
  const [first, ...rest] = text.split("\n");
  return rest.length ? html("details", {}, html("summary", {}, first), html("pre", {}, rest.join("\n"))) : first;
}

function drawCompile() {
  const stages = Object.entries(data.compile_seconds);
  const slowest = largest(stages, ([, seconds]) => seconds) || 1;
  const stageColumns = [
    { name: "Stage", cell: ([name]) => (name === "dynamo" ? "Dynamo (PyTorch's own)" : name) },
    { name: "Time", isNumber: true, cell: ([, seconds]) => time(seconds) },
    { name: "", cell: ([, seconds]) => bar(seconds / slowest, "wide") },
  ];
  const remarks = (graph) => [
    graph.graph_break && html("div", {}, "Ends in a graph break at ", lineLink(graph.graph_break.line)),
    ...graph.recompile_reasons.map((reason) => html("div", {}, folded(`Recompiled, as a guard failed: ${reason}`))),
    graph.reached_limit && html("div", {}, "Dynamo has reached its recompile limit, and runs further cases in eager."),
    graph.fallback && html("div", {}, folded(graph.fallback)),
  ];
  const graphColumns = [
    { name: "Graph", cell: (graph) => data.graphs.indexOf(graph) },
    { name: "Function", style: "mono", cell: (graph) => graph.function },
    { name: "Defined at", cell: (graph) => placeOf(graph.line) },
    { name: "Operators", isNumber: true, cell: (graph) => graph.operators },
    { name: "Compile", isNumber: true, cell: (graph) => time(graph.compile_seconds) },
    { name: "Remarks", cell: remarks },
  ];
  const breakColumns = [
    { name: "Line", cell: (found) => lineLink(found.line) },
    { name: "Dynamo's reason", cell: (found) => folded(found.reason) },
  ];
  const breaks = data.graph_breaks;
  byId("compile").append(
    card(
      "Graphs",
      data.graphs.length ? "What Dynamo handed to firesteel." : "Dynamo captured no graph.",
      table(graphColumns, [...data.graphs]),
    ),
    card(
      "Graph breaks",
      breaks.length ? "Python runs between the graphs, and nothing fuses across it." : "None.",
      breaks.length > 0 && table(breakColumns, breaks),
    ),
    card("Compile time by stage", "For all graphs, forward and backward.", table(stageColumns, stages)),
  );
}
