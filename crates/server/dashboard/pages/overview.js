// The overview page: unfinished work, and recent outcomes and usage.

import { get, settled } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { columnChart, roundUp, roundUpSeconds } from "../parts/chart.js";
import { COLUMNS, detail, nameCell } from "../parts/jobs.js";
import { empty, orFailure } from "../parts/states.js";
import { card, heading, meter, NONE, select, switcher, table, time } from "../parts/widgets.js";
import { go, linkTo, linkWith } from "../route.js";

const RANGES = [
  { name: "24h", label: "24 hours", period: "hour", steps: 24, step: 3600_000 },
  { name: "7d", label: "7 days", period: "day", steps: 7, step: 86400_000 },
  { name: "30d", label: "30 days", period: "day", steps: 30, step: 86400_000 },
];
const ROWS = 6;
const COLOURS = ["accent", "waiting", "warning", "good"];
const LOSSES = new Map([
  ["Memory", "Restarts: out of memory"],
  ["GpuMemory", "Restarts: out of GPU memory"],
  ["Hardware", "Restarts: hardware faults"],
  ["Collective", "Restarts: lost peers"],
  ["Image", "Restarts: images"],
  ["Node", "Restarts: pods taken away"],
  ["Program", "Restarts: the program failed"],
  ["Other", "Restarts: other causes"],
]);

const rangeOf = (query) => RANGES.find(({ name }) => name === query.range) ?? RANGES[0];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function frame({ namespace, query }) {
  const choices = RANGES.map((range) => [
    range.label,
    linkWith({ range: range.name }),
    range === rangeOf(query),
  ]);
  return heading(
    "Overview",
    namespace ? `Namespace ${namespace}` : "All namespaces",
    switcher("segments", "Range", choices),
  );
}

export const overview = {
  title: () => "Overview",
  frame,
  async load({ namespace, query }) {
    const { period, steps, step } = rangeOf(query);
    const from = new Date((Math.floor(Date.now() / step) - steps + 1) * step).toJSON();
    const [stats, usage, running, failed] = await Promise.all([
      get("stats", { namespace, period, from }),
      settled(get("usage", { namespace, from, groupBy: "namespace", period: "day" })),
      get("jobs", { namespace, phase: "Running", pageSize: ROWS }),
      get("jobs", { namespace, phase: "Failed", sort: "finished", pageSize: ROWS }),
    ]);
    return { stats, usage, running: running.items, failed: failed.items };
  },
  view({ stats, usage, running, failed }, context) {
    const range = rangeOf(context.query);
    const label = (start) =>
      range.period === "hour" ? format.clock(start, "short") : format.day(start);
    const points = (values) =>
      stats.series.map(({ start, tally }) => ({
        start,
        label: label(start),
        values: values(tally),
      }));
    return [
      frame(context),
      tiles(stats),
      h(
        ".grid.thirds",
        outcomes(stats.total, points),
        waiting(stats.total, points),
        use(usage, points, context.query),
      ),
      lostTime(stats.lost),
      h(
        ".grid.halves",
        h(".stack", runningNow(running), stats.nodes.length > 0 && nodes(stats.nodes)),
        failures(failed),
      ),
    ];
  },
};

function tiles({ total, now }) {
  const inPhase = (...phases) => sum(phases.map((phase) => now.phases[phase] ?? 0));
  const tile = (name, value, note, query) =>
    h(
      "a.card.tile",
      { href: linkTo("jobs", query) },
      h("span.muted", name),
      h("strong", value),
      h("small.muted", note),
    );
  const others = ["Pending", "Starting", "Restarting", "Upgrading", "Degraded", "Suspended"]
    .filter((phase) => inPhase(phase) > 0)
    .map((phase) => `${format.number(inPhase(phase))} ${phase.toLowerCase()}`);
  const { successRate, succeeded, failed, waitSeconds: wait } = total;
  return h(
    ".grid.quarters",
    tile(
      "Running",
      format.number(inPhase("Running")),
      format.resources(now.resources) || "Nothing is requested",
      { phase: "Running" },
    ),
    tile(
      "Queued",
      format.number(inPhase("Queued")),
      others.join(" · ") || "Nothing is starting or suspended",
      { phase: "Queued" },
    ),
    tile(
      "Success rate",
      successRate === undefined ? NONE : `${format.number(Math.floor(successRate * 1000) / 10)}%`,
      `${format.number(succeeded)} succeeded · ${format.number(failed)} failed`,
      { sort: "finished" },
    ),
    tile(
      "Median wait",
      wait ? format.duration(wait.p50) : NONE,
      wait ? `95% started within ${format.duration(wait.p95)}` : "No job has started",
      {},
    ),
  );
}

function outcomes({ succeeded, failed, deleted }, points) {
  const chart = () =>
    columnChart({
      series: [
        { name: "Succeeded", colour: "good" },
        { name: "Failed", colour: "bad" },
        { name: "Deleted", colour: "idle" },
      ],
      points: points((tally) => [tally.succeeded, tally.failed, tally.deleted]),
      format: format.number,
      step: (value) => roundUp(Math.max(1, value)),
    });
  const content =
    succeeded + failed + deleted ? chart() : empty("check", "No job ended in this range");
  return card("Outcomes", h("small.muted", "jobs that ended"), content);
}

function waiting({ waitSeconds }, points) {
  const chart = () =>
    columnChart({
      series: [
        { name: "Median", colour: "waiting" },
        { name: "95th percentile", colour: "waiting-faint" },
      ],
      points: points(({ waitSeconds }) => [waitSeconds?.p50, waitSeconds?.p95]),
      format: format.duration,
      step: roundUpSeconds,
      isCumulative: true,
    });
  const content = waitSeconds ? chart() : empty("clock", "No job started in this range");
  return card("Waiting", h("small.muted", "from submission to start"), content);
}

function use(usage, points, query) {
  const names = [...new Set(usage.value?.items.map((row) => row.resource))].sort(format.byScarcity);
  const resource = names.includes(query.resource) ? query.resource : names[0];
  const unit = (name) =>
    `${format.isBytes(name) ? `${format.resourceName(name)}, ` : ""}${format.hoursUnit(name)}`;
  const onchange = ({ target }) => go(linkWith({ resource: target.value }));
  const picker =
    resource &&
    select(
      { class: "quiet", "aria-label": "Resource", onchange },
      names.map((name) => [name, unit(name)]),
      resource,
    );
  return card(
    "Use",
    picker,
    orFailure(usage, ({ items }) => {
      if (!resource) return empty("gauge", "Nothing was used in this range");
      const rows = items.filter((row) => row.resource === resource);
      const hours = (rows) => format.inHours(resource, sum(rows.map((row) => row.hours)));
      const groups = largestNamespaces(rows);
      // Usage comes by the day, so a single day is divided by namespace alone.
      if (rangeOf(query).period === "hour") {
        const bar = ({ name, colour, rows: own }) =>
          meter(name, format.number(hours(own)), hours(own) / hours(rows), colour);
        return h(".meters", groups.map(bar));
      }
      const on = (start) =>
        groups.map((group) =>
          hours(group.rows.filter((row) => row.from.slice(0, 10) === start.slice(0, 10))),
        );
      const days = points(() => []).map((point) => ({ ...point, values: on(point.start) }));
      return columnChart({ series: groups, points: days, format: format.number });
    }),
  );
}

/** The namespaces that used most, each with its rows, and then the rest as one. */
function largestNamespaces(rows) {
  const total = ([, rows]) => sum(rows.map((row) => row.hours));
  const all = [...Map.groupBy(rows, (row) => row.group.namespace)].sort(
    (left, right) => total(right) - total(left),
  );
  const named = all
    .slice(0, COLOURS.length)
    .map(([name, rows], at) => ({ name, rows, colour: COLOURS[at] }));
  const rest = all.slice(COLOURS.length).flatMap(([, rows]) => rows);
  return rest.length ? [...named, { name: "Others", rows: rest, colour: "idle" }] : named;
}

/** Nothing where no GPU was held. */
function lostTime({ byCause, byNode }) {
  if (!byCause.length) return null;
  const total = sum(byCause.map((loss) => loss.gpuHours));
  const bars = (losses, label, colour) =>
    losses
      .slice(0, ROWS + 2)
      .map(({ name, gpuHours }) =>
        meter(label(name), format.number(gpuHours), gpuHours / losses[0].gpuHours, colour(name)),
      );
  const part = (title, content) => h(".meters", h("h3.muted", title), content);
  return card(
    "GPU-hours lost",
    h("small.muted", `${format.number(total)} in all, held by jobs that were not running`),
    h(
      ".grid.halves",
      part(
        "By cause",
        bars(
          byCause,
          (name) => LOSSES.get(name) ?? format.words(name),
          (name) =>
            ({ Starting: "accent", Preempted: "waiting", Stalled: "bad" })[name] ?? "warning",
        ),
      ),
      part(
        "By node",
        byNode.length
          ? bars(byNode, String, () => "warning")
          : h("p.muted", "No node caused a restart."),
      ),
    ),
  );
}

const seeAll = (query) => h("a.more", { href: linkTo("jobs", query) }, "See all");

function runningNow(jobs) {
  const columns = [COLUMNS.name, COLUMNS.resources, COLUMNS.pods, COLUMNS.runTime];
  return card(
    "Running now",
    seeAll({ phase: "Running" }),
    jobs.length ? table(columns, jobs) : empty("play", "Nothing is running"),
  );
}

function failures(jobs) {
  const columns = [
    ["Name", (job) => nameCell(job, job.namespace), "name"],
    ["Likely cause", (job) => h(".clamped", detail(job)), "prose"],
    ["Failed", (job) => time(job.finishedAt), "figure"],
  ];
  const content = jobs.length ? table(columns, jobs) : empty("check", "No job has failed");
  return card("Latest failures", seeAll({ phase: "Failed", sort: "finished" }), content);
}

function nodes(ranked) {
  const bar = ({ node, jobs }) =>
    meter(node, format.count(jobs, "job"), jobs / ranked[0].jobs, "bad");
  return card("Nodes where jobs failed first", null, h(".meters", ranked.slice(0, 5).map(bar)));
}
