"use strict";

const RELOAD_MS = 3000;
const STALE_MS = 120000;
const DENSE_LANE_COUNT = 40;
const NAMES_SHOWN = 3;
const ROWS_SHOWN = 500;

const { status, events, samples, dropped } = JSON.parse(
  document.getElementById("data").textContent,
);
const isLive = ["pending", "running", "stopping"].includes(status.state);
const durationMs = Math.max(status.updated_ms - status.started_ms, 1);

// String children become text nodes, so a task's output is never parsed as markup.
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.flat().filter((child) => child));
  return element;
}

function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const getTaskName = (task) => `${task.role} ${task.index}`;
const toAxisPercent = (timeMs) =>
  Math.min(Math.max((timeMs - status.started_ms) / durationMs, 0), 1) * 100;

function formatDuration(ms) {
  if (ms < 60000) return `${Number((ms / 1000).toFixed(ms < 1000 ? 3 : 1))} s`;
  const seconds = Math.round(ms / 1000);
  const parts = [
    [seconds / 86400, "d"],
    [(seconds / 3600) % 24, "h"],
    [(seconds / 60) % 60, "min"],
    [seconds % 60, "s"],
  ];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => `${Math.floor(count)} ${unit}`).join(" ");
}

const formatCount = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

function formatBytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${formatCount(value / 1024 ** power)} ${units[power]}`;
}

function formatNames(names) {
  const rest = names.length - NAMES_SHOWN;
  return names.slice(0, NAMES_SHOWN).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

function renderHeader() {
  const title = status.name || status.id || "Shoal job";
  document.title = `${title}: ${status.state}`;
  const isStale = isLive && Date.now() - status.updated_ms > STALE_MS;
  const details = [
    status.id !== title && status.id,
    `${status.elastic ? "elastic" : "fixed"} job`,
    status.back_end,
    `started ${new Date(status.started_ms).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" })}`,
    "exit_status" in status && `exit status ${status.exit_status}`,
  ];
  return createElement(
    "header",
    "",
    createElement("h1", "", title),
    createElement("span", `state ${status.state}`, status.state),
    createElement("p", "muted", details.filter((detail) => detail).join(" · ")),
    status.message !== status.first_failure?.summary &&
      status.message &&
      createElement("p", "", status.message),
    isStale &&
      createElement(
        "p",
        "slow",
        `Not updated for ${formatDuration(Date.now() - status.updated_ms)}: the driver may have been killed.`,
      ),
  );
}

const getMean = (column) =>
  samples.reduce((sum, sample) => sum + sample[column], 0) / samples.length;
const getPeak = (column) => Math.max(...samples.map((sample) => sample[column]));
const blockingTasks = isLive && status.waiting_for.length > 0 ? status.waiting_for : status.slowest;

function renderMetrics() {
  const renderMetric = (label, value, className = "") =>
    createElement(
      "div",
      "metric",
      createElement("div", "muted", label),
      createElement("div", className, value),
    );
  const failures = events.filter(
    (event) => event.event === "task_ended" && event.state === "failed",
  );
  const roleWithSpares = status.roles?.find((role) => role.spares);
  return createElement(
    "div",
    "metrics",
    renderMetric("Duration", formatDuration(durationMs)),
    renderMetric("Tasks", formatCount(status.tasks.length)),
    isLive &&
      roleWithSpares &&
      renderMetric("Spares ready", `${roleWithSpares.spares_ready} of ${roleWithSpares.spares}`),
    renderMetric("Failures", formatCount(failures.length) + (dropped > 0 ? "+" : "")),
    "epoch" in status && renderMetric("View", formatCount(status.epoch)),
    samples.length > 0 &&
      renderMetric("Collectives", `${formatCount(isLive ? status.calls_per_s : getMean(1))}/s`),
    blockingTasks.length > 0 &&
      renderMetric(
        isLive ? "Others wait for" : "Others waited for",
        formatNames(blockingTasks),
        "slow",
      ),
  );
}

// Removes ANSI escapes and text overwritten after a carriage return, such as a progress bar's.
const stripTerminalCodes = (text) =>
  text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").replace(/^[^\n]*\r(?=[^\r\n])/gm, "");

function renderFailure(title, failure) {
  return (
    failure &&
    createElement(
      "section",
      "failure",
      createElement("h2", "", title),
      createElement("p", "", failure.summary),
      failure.stderr && createElement("pre", "", stripTerminalCodes(failure.stderr)),
    )
  );
}

function renderAxis(label) {
  const steps = [
    1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5, 36e5,
    72e5, 216e5, 432e5,
  ];
  const minStepMs = durationMs / (innerWidth > 700 ? 8 : 3);
  const stepMs = steps.find((step) => step >= minStepMs) ?? Math.ceil(minStepMs / 864e5) * 864e5;
  const track = createElement("div", "track");
  for (let ms = 0; ms <= durationMs; ms += stepMs) {
    const tick = createElement("span", "", formatDuration(ms));
    tick.style.left = `${toAxisPercent(status.started_ms + ms)}%`;
    track.append(tick);
  }
  return createElement(
    "div",
    "row axis",
    createElement("div", ""),
    track,
    createElement("div", "", label),
  );
}

// Returns the span that `event` begins or ends in its task's lane, and the marker that it adds.
function getTimelineEffect(event) {
  switch (event.event) {
    case "task_started":
      return { begins: "task" };
    case "task_ended":
      return { ends: "task", mark: event.state === "failed" && "failed" };
    case "member_joined":
      return { begins: "member", mark: event.epoch > 0 && "joined" };
    case "member_gone":
      return { ends: "member" };
    case "member_evicted":
      return { ends: "member", mark: "evicted" };
    default:
      return {};
  }
}

function renderTrack(task, taskEvents) {
  const track = createElement("div", "track");
  const open = new Map();
  const addShape = (className, fromMs, text) => {
    const shape = createElement("div", className);
    shape.style.left = `${toAxisPercent(fromMs)}%`;
    shape.title = `${formatDuration(fromMs - status.started_ms)}: ${text}`;
    track.append(shape);
    return shape;
  };
  const beginSpan = (kind, fromMs, text) =>
    open.set(kind, [addShape(`span ${kind}`, fromMs, text), fromMs]);
  const endSpan = (kind, toMs) => {
    const [shape, fromMs] = open.get(kind);
    shape.style.width = `${toAxisPercent(toMs) - toAxisPercent(fromMs)}%`;
    open.delete(kind);
  };
  // The task started before the oldest event that the report retains.
  if (dropped > 0 && task.pid && !taskEvents.some((event) => event.event === "task_started")) {
    beginSpan("task", status.started_ms, getTaskName(task));
  }
  for (const event of taskEvents) {
    const { begins, ends, mark } = getTimelineEffect(event);
    if (begins) beginSpan(begins, event.time_ms, event.text);
    if (open.has(ends)) endSpan(ends, event.time_ms);
    // An evicted task is killed immediately, so its failure needs no second marker.
    if (mark && !(mark === "failed" && track.lastChild?.classList.contains("evicted"))) {
      addShape(`mark ${mark}`, event.time_ms, event.text);
    }
  }
  for (const kind of [...open.keys()]) endSpan(kind, status.updated_ms);
  return track;
}

function renderWaitFraction(task) {
  if (!("waiting_share" in task)) return createElement("div", "");
  const fill = createElement("div", "");
  fill.style.width = `${task.waiting_share * 100}%`;
  return createElement(
    "div",
    "wait-fraction",
    createElement("div", "meter", fill),
    `${Math.round(task.waiting_share * 100)}%`,
  );
}

function renderTimeline() {
  const eventsByTask = new Map(status.tasks.map((task) => [getTaskName(task), []]));
  for (const event of events) eventsByTask.get(getTaskName(event))?.push(event);
  const slow = new Set(blockingTasks);
  const isDense = status.tasks.length > DENSE_LANE_COUNT;
  // In a dense timeline, slow and failed tasks are listed first.
  const isNotable = (task) =>
    slow.has(getTaskName(task)) ||
    eventsByTask.get(getTaskName(task)).some((event) => event.state === "failed");
  const tasks = [...status.tasks].sort((a, b) => (isDense ? isNotable(b) - isNotable(a) : 0));
  const lanes = tasks.map((task) =>
    createElement(
      "div",
      slow.has(getTaskName(task)) ? "row lane slow" : "row lane",
      createElement("div", "", getTaskName(task), task.spare && " (spare)"),
      renderTrack(task, eventsByTask.get(getTaskName(task))),
      renderWaitFraction(task),
    ),
  );
  const keys = [
    ["span task", "running"],
    ["span member", "in the group"],
    ["mark joined", "joined"],
    ["mark failed", "failed"],
    ["mark evicted", "evicted"],
  ];
  return createElement(
    "section",
    isDense ? "dense" : "",
    createElement("h2", "", "Timeline"),
    createElement(
      "div",
      "legend",
      keys.map(([className, label]) =>
        createElement("span", "", createElement("span", className), label),
      ),
    ),
    renderAxis(status.tasks.some((task) => "waiting_share" in task) && "Time spent waiting"),
    lanes,
    isDense && renderAxis(),
  );
}

function renderChart(label, column, format) {
  const top = getPeak(column) * 1.08 || 1;
  const points = samples.map((sample) => [
    toAxisPercent(sample[0]),
    100 - (sample[column] / top) * 100,
  ]);
  const svg = createSvgElement("svg", {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": label,
  });
  const baseline = [
    [points.at(-1)[0], 100],
    [points[0][0], 100],
  ];
  svg.append(
    createSvgElement("polygon", { points: [...points, ...baseline].join(" ") }),
    createSvgElement("polyline", { points: points.join(" ") }),
  );
  return createElement(
    "div",
    "row chart",
    createElement("div", "", label),
    svg,
    createElement(
      "div",
      "",
      createElement("div", "", `peak ${format(getPeak(column))}/s`),
      createElement("div", "", `mean ${format(getMean(column))}/s`),
    ),
  );
}

function renderThroughput() {
  return (
    samples.length > 1 &&
    createElement(
      "section",
      "",
      createElement("h2", "", "Throughput"),
      renderChart("Collectives", 1, formatCount),
      renderChart("Bytes", 2, formatBytes),
      renderAxis(),
    )
  );
}

// The URL fragment records which tables are open, because a live page reloads itself.
function renderTable(id, title, headings, rows) {
  const renderRow = (tag, cells) =>
    createElement(
      "tr",
      "",
      cells.map((cell) => createElement(tag, "", String(cell ?? ""))),
    );
  const details = createElement(
    "details",
    "",
    createElement("summary", "", title),
    createElement(
      "table",
      "",
      renderRow("th", headings),
      rows.map((cells) => renderRow("td", cells)),
    ),
  );
  details.id = id;
  details.open = location.hash.slice(1).split("+").includes(id);
  details.ontoggle = () => {
    const opened = [...document.querySelectorAll("details[open]")].map((element) => element.id);
    history.replaceState(null, "", `#+${opened.join("+")}`);
  };
  return createElement("section", "", details);
}

function renderTaskTable() {
  const rows = status.tasks.map((task) => [
    getTaskName(task),
    task.spare ? `${task.state} (spare)` : task.state,
    task.attempt,
    task.host,
    task.pid,
    task.rank,
    task.exit_status,
    task.calls && formatCount(task.calls),
    task.bytes && formatBytes(task.bytes),
  ]);
  return renderTable(
    "tasks",
    "Tasks",
    ["Task", "State", "Attempt", "Host", "Pid", "Rank", "Exit status", "Calls", "Bytes"],
    rows,
  );
}

function renderEventTable() {
  const withText = events.filter((event) => event.text);
  const rows = withText
    .slice(-ROWS_SHOWN)
    .map((event) => [formatDuration(event.time_ms - status.started_ms), event.text]);
  return renderTable(
    "events",
    rows.length < withText.length ? `The last ${rows.length} events` : "Events",
    ["Time", "Event"],
    rows,
  );
}

document.body.prepend(
  createElement(
    "main",
    "",
    renderHeader(),
    renderMetrics(),
    renderFailure("First failure", status.first_failure),
    renderFailure("The failure that ended the job", status.final_failure),
    renderThroughput(),
    renderTimeline(),
    renderTaskTable(),
    renderEventTable(),
  ),
);
for (const output of document.querySelectorAll("pre")) output.scrollTop = output.scrollHeight;
if (isLive) setTimeout(() => location.reload(), RELOAD_MS);
