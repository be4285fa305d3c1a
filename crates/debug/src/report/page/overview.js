// The three answers above the views: whether compiling helped, where the time goes, and what to do next.

const cell = (classes, ...content) => html("td", { class: classes }, ...content);

function drawVerdict() {
  if (!data.timing) return card("Did it help?", "No step could be timed.");
  const { firesteel, eager, scope } = data.timing;
  const sides = [
    ["firesteel", "ours", firesteel],
    ["eager", "eager", eager],
  ].filter(([, , side]) => side);
  const longest = largest(sides, ([, , side]) => side.seconds);
  const rows = sides.map(([name, style, { seconds }]) =>
    html("tr", {}, cell(null, name), cell("grows", bar(seconds / longest, style)), cell("right", time(seconds))),
  );
  const onDevice = ([name, , { device_seconds: busy, waiting_seconds: waiting }]) =>
    busy != null && html("p", {}, `${name}: ${time(busy)} on the GPU, ${time(waiting)} waiting for the host`);
  return card(
    "Did it help?",
    null,
    html("p", { class: "verdict" }, capitalized(data.verdict.replace(/(\d)x/, "$1×"))),
    html("table", { "aria-label": "Time of one step" }, rows),
    data.repayment && html("p", {}, `${capitalized(data.repayment).replace(/ (\w+)$/, "\u00a0$1")}.`),
    sides.map(onDevice),
    scope === "graphs" && html("p", {}, "The times leave out what the script does between its graphs."),
  );
}

const stepOf = ({ place: [graph, program, step] }) => data.graphs[graph].programs[program].steps[step];

function pickCost(cost) {
  showGraphs();
  const { program, name, line } = stepOf(cost);
  const alike = originals.filter((it) => it.program === program && it.name === name && keyOf(it.line) === keyOf(line));
  if (line) pickLine(keyOf(line), true);
  mark(alike, line ? [keyOf(line)] : []);
  showStep(alike.sort((a, b) => boxSeconds(b) - boxSeconds(a))[0], true);
}

function drawCosts() {
  const rows = data.costs.map((cost) => {
    const step = stepOf(cost);
    const name = link(clipped(step.label.replace(/_backward$/, ""), 20), () => pickCost(cost));
    return html(
      "tr",
      {},
      cell("optional", bar(cost.seconds / data.costs[0].seconds, step.kind)),
      cell("right", percent(cost.seconds / stepSeconds)),
      cell("right optional", time(cost.seconds)),
      cell("right", cost.count > 1 && `${cost.count}×`),
      cell("grows", name, html("span", { class: "faint" }, ` ${step.program.side}`)),
      cell("right", lineLink(cost.line)),
    );
  });
  return card("Largest costs", rows.length ? null : "No kernel has run.", html("table", {}, rows));
}

function drawAdvice() {
  const items = data.advice.map(({ kind, title, line, cause, remedy, seconds }) =>
    html(
      "li",
      {},
      seconds != null && html("span", { class: "price" }, time(seconds), kind === "recompile" ? " in all" : " a step"),
      html("strong", {}, kind === "recompile" ? title : capitalized(title)),
      line && [" at ", lineLink(line)],
      html("p", {}, html("span", { class: "faint" }, `${cause.replace(/\.$/, "")}. `), `${remedy}.`),
    ),
  );
  const nothing = data.graphs.length
    ? "Nothing to fix: there is no avoidable graph break, and no recompile, fallback or slow library call."
    : "Nothing was compiled.";
  return card("What would help most", items.length ? null : nothing, html("ol", {}, items));
}

function drawOverview() {
  byId("overview").append(drawVerdict(), drawCosts(), drawAdvice());
}
