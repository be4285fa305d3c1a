// Fills the page.

const VIEWS = { Graphs: drawGraphs, Kernels: drawKernels, Memory: drawMemory, Compile: drawCompile };
const drawn = new Set();

/** A view is drawn when it is first shown. */
function showView(chosen) {
  Object.keys(VIEWS).forEach((name) => (byId(name.toLowerCase()).hidden = name !== chosen));
  if (!drawn.has(chosen)) VIEWS[chosen]();
  drawn.add(chosen);
}
const viewTabs = tabs(Object.keys(VIEWS).map((name) => [name, () => showView(name)]));
const showGraphs = () => viewTabs[0].click();

function drawHeader() {
  const { firesteel: ours, eager } = data.memory;
  const devices = [...new Set(steps.map((step) => step.device))].join(", ");
  const versions = Object.entries(data.versions).map((pair) => pair.join(" "));
  const native = sum(steps, (step) => (step.kind === "library" ? 0 : step.total));
  document.title = `${data.title} – firesteel report`;
  byId("title").textContent = data.title;
  byId("setting").textContent = [...versions, devices, counted(data.threads, "thread")].filter(Boolean).join(" · ");
  byId("figures").append(
    figure("Graphs", data.graphs.length),
    figure("Breaks", data.graph_breaks.length),
    figure("Recompiles", data.graphs.filter((graph) => graph.recompile_reasons.length).length),
    figure("In our code", stepSeconds ? percent(native / stepSeconds) : "–"),
    figure("Peak memory", size(ours.peak)),
    figure("Eager's peak", eager ? size(eager.peak) : "–"),
  );
  byId("tabs").append(...viewTabs);
  byId("legend").append(...Object.keys(KINDS).map(tag));
  byId("theme").addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
  });
}

drawHeader();
drawSource();
drawOverview();
showGraphs();

// The page opens on the largest cost, or on the compile if nothing ran.
if (steps.length === 0) viewTabs.at(-1).click();
else if (data.costs.length) pickCost(data.costs[0]);
