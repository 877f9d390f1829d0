
"use strict";
// Draws the report from the JSON that page.py puts into the page.
// All text goes into the page through `make`, as text nodes: none of it is ever parsed as markup.

const { runs, stride } = JSON.parse(document.getElementById("data").textContent);
const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();

const COLOURS = ["#3b6fe0", "#e8833a", "#22a57a", "#c94f9b", "#8a63d2", "#d4a514", "#2aa7c9", "#d9534f"];
const JOB_COLOUR = "#98a2b3";
const SVG_TAGS = ["svg", "path", "line", "rect", "circle", "text", "title"];
const PHASES = ["rollout", "update", "sync", "eval", "checkpoint", "load", "export", "mine", "teacher"];
const MAIN_METRICS = [
  "reward",
  "eval_accuracy",
  "eval_loss",
  "target_kl",
  "no_signal_share",
  "entropy",
  "response_length",
  "grad_norm",
  "logprob_gap",
  "tokens_per_second",
];
// Any other name with a slash, such as a loop's "curriculum/level", is a main one too.
const OTHER_MAIN_METRICS = /^(?!(eval|outcome|critic|cost_critic|process)\/).+\/|^eval\/.*\/accuracy$/;
const SHARES = /accuracy|share|pass[_@]|^outcome\//; // the metrics that lie between 0 and 1
// The 97.5% points of Student's t, for 1 to 10 degrees of freedom.
const STUDENT_T = [12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];

// A chart's size, and the edges of its plot, in the units of its SVG.
const CHART = { width: 280, height: 144, left: 46, right: 272, top: 6, bottom: 126 };
const MAX_POINTS_WITH_DOTS = 12;
const MAX_SERIES_IN_READOUT = 4;
const TIMELINE = { width: 1200, left: 170, laneHeight: 22, blockHeight: 16 };
const FIRST_GROUPS = 20;
const MORE_GROUPS = 100;
const MAX_EPISODE_DOTS = 32;

// ---- Helpers ----

const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const ascending = (a, b) => a - b;

// A loop, since `Math.min(...values)` fails for a long list.
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}

function formatNumber(value) {
  const size = Math.abs(value);
  if (size > 0 && size < 1e-3) return value.toExponential(1);
  const notation = size < 1e4 ? "standard" : "compact";
  return value.toLocaleString("en", { maximumSignificantDigits: 3, notation });
}

function formatDuration(seconds) {
  if (seconds < 120) return `${formatNumber(seconds)} s`;
  if (seconds < 7200) return `${formatNumber(seconds / 60)} min`;
  return `${formatNumber(seconds / 3600)} h`;
}

// The Swedish locale writes 2026-01-31 14:05:00.
const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString("sv");

// Makes an element. Each child is a node, a string, or a list of those.
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

const quiet = (text) => make("span", { class: "quiet" }, text);

function legendKey(fill, text) {
  const dot = make("i", { class: "dot", style: `background:${fill}` });
  return make("span", {}, dot, text);
}

// ---- Findings and the table of runs ----

function showTitle() {
  const title = runs.length > 1 ? `${runs.length} runs` : runs[0].name;
  document.title = title;
  byId("title").textContent = title;
}

// There is one card for each kind of finding, however many runs have it. Problems come first.
function showFindings() {
  const findings = new Map();
  for (const run of runs) {
    for (const [kind, title, text] of run.findings) {
      const key = kind + title;
      if (!findings.has(key)) findings.set(key, { kind, title, text, runNames: [] });
      findings.get(key).runNames.push(run.name);
    }
  }
  const all = [...findings.values()];
  const problems = all.filter((finding) => finding.kind === "problem");
  const others = all.filter((finding) => finding.kind !== "problem");
  byId("finding-list").append(...problems.map(findingCard), ...others.map(findingCard));
}

function findingCard({ kind, title, text, runNames }) {
  const [first, ...others] = runNames;
  let where = runs.length > 1 ? first : "";
  if (others.length) where += `; also ${others.join(", ")}`;
  return make(
    "div",
    { class: `card finding ${kind}` },
    make("h3", {}, title),
    make("p", {}, text),
    make("p", { class: "quiet" }, where),
  );
}

function tableRow(tag, texts) {
  const cells = texts.map((text) => make(tag, {}, text));
  return make("tr", {}, cells);
}

function showRunTable() {
  const table = byId("run-table");
  table.append(tableRow("th", ["run", "model", "state", "step", "reward", "accuracy", "time", "GPU-hours"]));
  for (const run of runs) {
    const reward = run.curves.reward?.at(-1)[1];
    const accuracy = run.curves.eval_accuracy?.at(-1)[1];
    const cells = [
      run.name,
      run.model,
      run.state,
      `${run.step} of ${run.steps}`,
      reward === undefined ? "" : formatNumber(reward),
      accuracy === undefined ? "" : `${formatNumber(100 * accuracy)}%`,
      formatDuration(3600 * run.jobs.hours),
      formatNumber(run.jobs.gpu_hours),
    ];
    table.append(tableRow("td", cells));
  }
}

// ---- Curves ----

// A series is what gets one line in each chart: one run, or the seeds of one experiment.
function allSeries() {
  const labelOf = (run) => (byId("seeds").checked ? run.family : run.name);
  const labels = [...new Set(runs.map(labelOf))];
  return labels.map((label, index) => {
    const ownRuns = runs.filter((run) => labelOf(run) === label);
    const name = ownRuns.length > 1 ? `${label} (${ownRuns.length} seeds)` : ownRuns[0].name;
    return { name, runs: ownRuns, colour: colour(index) };
  });
}

// Returns half the width of the 95% interval for the mean of some values.
function halfInterval(values) {
  const degreesOfFreedom = values.length - 1;
  if (degreesOfFreedom === 0) return 0;
  const middle = mean(values);
  const standardError = Math.sqrt(mean(values.map((value) => (value - middle) ** 2)) / degreesOfFreedom);
  const t = STUDENT_T[degreesOfFreedom - 1] ?? 1.96 + 2.7 / degreesOfFreedom; // approximate past the table
  return standardError * t;
}

// Returns the band around the mean of some seeds' values, and its text. That is the 95% interval, or the
// seeds' own range where the interval says nothing: with two seeds, or where a share would leave 0 to 1.
function bandOf(values, metric) {
  const middle = mean(values);
  const half = halfInterval(values);
  const [low, high] = extent(values);
  if (low === high) return { low, high, text: "" };

  const isImpossible = SHARES.test(metric) && (middle - half < 0 || middle + half > 1);
  if (values.length === 2 || isImpossible) {
    const between = values.length === 2 ? "and" : "to";
    return { low, high, text: ` (${formatNumber(low)} ${between} ${formatNumber(high)})` };
  }
  return { low: middle - half, high: middle + half, text: ` ±${formatNumber(Number(half.toPrecision(2)))}` };
}

// Returns a metric's mean over the runs of a series, with its band, at each step.
function pointsOf(series, metric) {
  const valuesByStep = new Map();
  for (const run of series.runs) {
    for (const [step, value] of run.curves[metric] ?? []) {
      if (!valuesByStep.has(step)) valuesByStep.set(step, []);
      valuesByStep.get(step).push(value);
    }
  }
  return [...valuesByStep.keys()].sort(ascending).map((step) => {
    const values = valuesByStep.get(step);
    return { step, value: mean(values), band: bandOf(values, metric) };
  });
}

// Returns round numbers between two bounds, about four of them. The small constants allow for rounding.
function ticks(low, high) {
  const roughSpacing = (high - low) / 4;
  const unit = 10 ** Math.floor(Math.log10(roughSpacing));
  const spacing = unit * [1, 2, 5, 10].find((factor) => factor * unit >= roughSpacing * 0.999);
  const first = Math.ceil(low / spacing - 1e-9);
  const last = Math.floor(high / spacing + 1e-9);
  // `|| 0` turns -0, which would be shown with its sign, into 0.
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * spacing || 0);
}

// Returns a chart's ranges, and the functions from a step and a value to a place in its SVG.
function scalesOf(metric) {
  const lastStep = Math.max(1, ...runs.map((run) => run.step));
  const points = runs.flatMap((run) => run.curves[metric] ?? []);
  const [lowest, highest] = extent(points.map(([, value]) => value));
  const margin = (highest - lowest) * 0.08 || Math.abs(highest) * 0.1 || 1; // A flat curve needs one too.
  const low = lowest - margin;
  const high = highest + margin;

  const x = (step) => CHART.left + ((CHART.right - CHART.left) * step) / lastStep;
  const y = (value) => {
    const place = CHART.bottom - ((CHART.bottom - CHART.top) * (value - low)) / (high - low);
    return Math.max(CHART.top, Math.min(CHART.bottom, place)); // An interval may reach past the values.
  };
  return { lastStep, low, high, x, y };
}

function drawAxes({ lastStep, low, high, x, y }) {
  const elements = [];
  for (const value of ticks(low, high)) {
    const rule = { class: "rule", x1: CHART.left, x2: CHART.right, y1: y(value), y2: y(value) };
    const label = { x: CHART.left - 5, y: y(value) + 4, "text-anchor": "end" };
    elements.push(make("line", rule), make("text", label, formatNumber(value)));
  }
  for (const step of ticks(0, lastStep).filter(Number.isInteger)) {
    const label = { x: x(step), y: CHART.height - 3, "text-anchor": "middle" };
    elements.push(make("text", label, formatNumber(step)));
  }
  return elements;
}

function drawLine({ points, colour }, { x, y }) {
  const place = (step, value) => `${x(step).toFixed(1)} ${y(value).toFixed(1)}`;
  const path = (places) => `M${places.join("L")}`;
  const middle = points.map(({ step, value }) => place(step, value));
  const upper = points.map((point) => place(point.step, point.band.high));
  const lower = points.map((point) => place(point.step, point.band.low));

  const band = { class: "band", fill: colour, opacity: 0.15, d: path([...upper, ...lower.reverse()]) };
  const stroke = { stroke: colour, "stroke-width": 1.7, "stroke-linejoin": "round" };
  const curve = { class: "curve", d: path(middle), fill: "none", ...stroke };
  const elements = [make("path", band), make("path", curve)];
  if (points.length <= MAX_POINTS_WITH_DOTS) {
    for (const { step, value } of points) {
      elements.push(make("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour }));
    }
  }
  return elements;
}

// Returns a line's value at the point that is nearest to a step.
function reading({ points, colour }, step) {
  let nearest = points[0];
  for (const point of points) {
    if (Math.abs(point.step - step) < Math.abs(nearest.step - step)) nearest = point;
  }
  const text = ` ${formatNumber(nearest.value)}${nearest.band.text}`;
  return make("span", { style: `color:${colour}`, title: `step ${nearest.step}` }, text);
}

function chart(metric, seriesList) {
  const lines = seriesList
    .map((series) => ({ colour: series.colour, points: pointsOf(series, metric) }))
    .filter((line) => line.points.length);
  const scales = scalesOf(metric);
  const svg = make(
    "svg",
    { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": metric },
    drawAxes(scales),
    lines.flatMap((line) => drawLine(line, scales)),
  );

  // The readout follows the pointer, and otherwise shows the last step.
  const readout = quiet("");
  const showStep = (step) => {
    const readings = lines.slice(0, MAX_SERIES_IN_READOUT).map((line) => reading(line, step));
    readout.replaceChildren(...readings);
  };
  svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    const x = ((event.clientX - box.left) / box.width) * CHART.width;
    showStep(((x - CHART.left) / (CHART.right - CHART.left)) * scales.lastStep);
  };
  svg.onpointerleave = () => showStep(scales.lastStep);
  showStep(scales.lastStep);

  const heading = make("div", { class: "bar" }, make("h3", {}, metric), readout);
  return make("div", { class: "card chart" }, heading, svg);
}

function shownMetrics() {
  const isSupervised = !metrics.includes("reward");
  const main = isSupervised ? ["loss", ...MAIN_METRICS] : MAIN_METRICS;
  const names = main.filter((name) => metrics.includes(name));
  names.push(...metrics.filter((name) => OTHER_MAIN_METRICS.test(name)));
  if (byId("every").checked) names.push(...metrics);
  return [...new Set(names)];
}

function showCurves() {
  const seriesList = allSeries();
  byId("legend").replaceChildren(...seriesList.map((series) => legendKey(series.colour, series.name)));
  byId("charts").replaceChildren(...shownMetrics().map((metric) => chart(metric, seriesList)));
}

// A leading apostrophe keeps a spreadsheet from running the text as a formula.
function csvText(text) {
  const harmless = text.replace(/^[=+\-@]/, "'$&");
  return `"${harmless.replaceAll('"', '""')}"`;
}

function exportCsv() {
  const rows = [["run", "step", ...metrics].map(csvText)];
  for (const run of runs) {
    const columns = metrics.map((name) => new Map(run.curves[name]));
    const steps = new Set(columns.flatMap((column) => [...column.keys()]));
    for (const step of [...steps].sort(ascending)) {
      rows.push([csvText(run.name), step, ...columns.map((column) => column.get(step))]);
    }
  }
  const text = rows.map((row) => `${row.join(",")}\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  make("a", { href, download: "metrics.csv" }).click();
}

// ---- Timelines ----

// An unknown phase has the index -1, and so the last colour.
const phaseColour = (phase) => colour(PHASES.indexOf(phase) + COLOURS.length);

// The phases have the first lane, and each job has one of the others.
function drawTimeline(jobs) {
  const { width, left, laneHeight, blockHeight } = TIMELINE;
  const [start, end] = extent(jobs.lanes.flatMap(([, spans]) => spans.flat()));
  const x = (time) => left + ((width - left) * (time - start)) / (end - start || 1);
  const laneNames = ["phases", ...jobs.lanes.map(([name]) => name)];
  const height = laneHeight * laneNames.length;
  const svg = make("svg", { viewBox: `0 0 ${width} ${height + 12}` });

  function addBlock(lane, from, to, fill, name) {
    const blockWidth = Math.max(0.5, x(to) - x(from));
    const box = { x: x(from), y: laneHeight * lane, width: blockWidth, height: blockHeight, fill };
    svg.append(make("rect", box, make("title", {}, `${name}: ${formatDuration(to - from)}`)));
  }

  for (const [lane, name] of laneNames.entries()) {
    svg.append(make("text", { y: laneHeight * lane + 12 }, name));
  }
  for (const [phase, from, seconds] of jobs.phases) {
    addBlock(0, from, from + seconds, phaseColour(phase), phase);
  }
  for (const [index, [name, spans]] of jobs.lanes.entries()) {
    for (const [from, to] of spans) addBlock(index + 1, from, to, JOB_COLOUR, name);
  }
  svg.append(make("text", { x: left, y: height + 8 }, formatTime(start)));
  svg.append(make("text", { x: width, y: height + 8, "text-anchor": "end" }, formatTime(end)));
  return svg;
}

function timelineCard({ name, jobs }) {
  const legend = make("div", { class: "legend" });
  for (const phase of PHASES.filter((phase) => phase in jobs.totals)) {
    legend.append(legendKey(phaseColour(phase), `${phase} ${formatDuration(jobs.totals[phase])}`));
  }
  if (jobs.phases.length < jobs.all_phases) {
    legend.append(`The longest ${jobs.phases.length} of ${jobs.all_phases} phases are drawn.`);
  }

  const card = make("div", { class: "card" });
  if (runs.length > 1) card.append(make("h3", {}, name));
  card.append(drawTimeline(jobs), legend);
  return card;
}

// ---- Episodes ----

// Returns the CSS class that colours an episode.
function tone({ score }) {
  if (!score) return "";
  if (score.correct) return "good";
  return score.reward > 0 ? "note" : "problem";
}

// It is NaN if no episode has a score.
function meanReward(group) {
  const scored = group.episodes.filter((episode) => episode.score);
  return mean(scored.map((episode) => episode.score.reward));
}

// Each image is on the page once, with the first group that was found to have it.
const thumbnails = new Map(
  runs
    .flatMap((run) => Object.values(run.groups).flatMap(([groups]) => groups))
    .flatMap((group) => Object.entries(group.thumbnails ?? {}))
    .filter(([, source]) => source),
);

function picture(url) {
  if (!thumbnails.has(url)) return quiet(`${url} is not on this page.`);
  return make("img", { src: thumbnails.get(url), alt: url, title: url });
}

function messageRow([role, text, ...images]) {
  const row = make("div", { class: "message" }, quiet(role), make("pre", {}, text));
  if (images.length) row.append(make("div", { class: "pictures" }, images.map(picture)));
  return row;
}

function episodeCard(episode) {
  const { score, advantage, tokens, outcome, error, messages, turns } = episode;
  const reward = score ? `reward ${formatNumber(score.reward)}` : "no score";
  const facts = [`advantage ${formatNumber(advantage)}`, `${tokens} tokens`, outcome];
  for (const [name, value] of Object.entries(score?.parts ?? {})) {
    facts.push(`${name} ${formatNumber(value)}`);
  }
  const heading = make("div", { class: "bar" }, make("b", {}, reward), facts.map(quiet));

  const rows = [...messages];
  if (turns.length) rows.push(["turns", turns.map(formatNumber).join(", ")]);
  if (score?.explanation) rows.push(["score", score.explanation]);
  if (error) rows.push(["error", error]);
  return make("div", { class: `talk ${tone(episode)}` }, heading, rows.map(messageRow));
}

// Shows what a group's episodes have in common.
function taskCard(group) {
  const rows = [["task", group.task], ...group.messages, ["reference", group.reference]];
  for (const snippet of group.snippets) {
    const size = `${snippet.rows} rows, ${formatNumber(snippet.lines)} lines`;
    rows.push(["snippet", `${size}, groupability ${formatNumber(snippet.groupability)}\n${snippet.preview}`]);
  }
  return make("div", { class: "talk" }, rows.map(messageRow));
}

function groupCard(group) {
  const reward = meanReward(group);
  const dotOf = (episode) => make("i", { class: `dot ${tone(episode)}` });
  const summary = make(
    "summary",
    {},
    quiet(`step ${group.step} ${group.set}`),
    make("span", { class: "title" }, group.title),
    make("span", {}, group.episodes.slice(0, MAX_EPISODE_DOTS).map(dotOf)),
    Number.isNaN(reward) ? "none" : reward.toFixed(2),
  );
  const card = make("details", { class: "card" }, summary);

  // The episodes are megabytes of text, so they are made only when a group is first opened.
  const fill = () => card.append(taskCard(group), ...group.episodes.map(episodeCard));
  card.addEventListener("toggle", fill, { once: true });
  return card;
}

// Tells whether a value lies between the inputs NAME-min and NAME-max. An empty input is no bound.
function isWithin(name, value) {
  const low = byId(`${name}-min`).value;
  const high = byId(`${name}-max`).value;
  return (low === "" || value >= Number(low)) && (high === "" || value <= Number(high));
}

function matchesFilters(group) {
  if (!isWithin("step", group.step) || !isWithin("reward", meanReward(group))) return false;
  const words = byId("task").value.trim().toLowerCase();
  const texts = [group.task, group.set, group.title, ...group.messages.map(([, text]) => text)];
  return texts.some((text) => text.toLowerCase().includes(words));
}

function showGroups(count = FIRST_GROUPS) {
  const run = runs[byId("run").value];
  const [groups, total] = run.groups[byId("kind").value];
  const matches = groups.filter(matchesFilters).reverse();

  let held = `all ${total}`;
  if (groups.length < total) {
    held = `a random ${groups.length.toLocaleString("en")} of the run's ${total.toLocaleString("en")}`;
  }
  byId("sampled").textContent = `${matches.length} match, newest first. This page holds ${held} groups.`;
  byId("groups").replaceChildren(...matches.slice(0, count).map(groupCard));
  byId("more").hidden = matches.length <= count;
  byId("more").onclick = () => showGroups(count + MORE_GROUPS);
}

// ---- The page ----

showTitle();
showFindings();
showRunTable();

const families = new Set(runs.map((run) => run.family));
byId("seeds-label").hidden = families.size === runs.length;
byId("seeds").onchange = showCurves;
byId("every").onchange = showCurves;
byId("csv").onclick = exportCsv;
showCurves();
if (stride > 1) {
  const note = `The curves and the CSV have one training step in ${stride}; metrics.jsonl has them all.`;
  byId("thinned").textContent = note;
}

byId("timelines").append(...runs.filter((run) => run.jobs.lanes.length).map(timelineCard));

byId("run").append(...runs.map((run, index) => make("option", { value: index }, run.name)));
const [, trainingGroups] = runs[0].groups.train;
if (trainingGroups === 0) byId("kind").value = "eval";
byId("filters").oninput = () => showGroups();
showGroups();
