// How far a job has got: what its program reports, and where its time went.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { isFinished } from "../../parts/jobs.js";
import { lineChart } from "../../parts/line-chart.js";
import { card, facts, meter, time } from "../../parts/widgets.js";

const MAX_CHARTS = 9;
const SHARES = [
  ["startingSeconds", "Starting", "accent"],
  ["runningSeconds", "Running", "active"],
  ["restartingSeconds", "Lost to restarts", "warning"],
  ["stalledSeconds", "Stalled", "bad"],
];

/** A program may report any text as a value, and `NaN` when it diverges. */
const asNumber = (text) => (typeof text === "string" && text.trim() ? Number(text) : NaN);

export function progress(job, reports) {
  const last = reports.at(-1);
  if (!last) return null;
  const metrics = [...new Set(reports.flatMap((report) => Object.keys(report.metrics)))].sort();
  const series = metrics.map((name) => {
    const own = reports.filter((report) => Object.hasOwn(report.metrics, name));
    const latest = own.at(-1).metrics[name];
    const points = own
      .map((report) => ({ time: Date.parse(report.time), value: asNumber(report.metrics[name]) }))
      .filter(({ value }) => Number.isFinite(value));
    const value = asNumber(latest);
    return { name, points, text: Number.isFinite(value) ? format.measure(value) : latest };
  });
  const drawn = series.filter(({ points }) => points.length > 1).slice(0, MAX_CHARTS);
  const listed = series.filter((each) => !drawn.includes(each));
  const chart = ({ name, points, text }) =>
    h(
      ".metric",
      { key: name },
      h(".metric-head", h("span.muted", name), h("strong", text)),
      lineChart(name, points),
    );
  const { percent, remainingSeconds } = last;
  const left =
    job.phase === "Running" && remainingSeconds ? `${format.duration(remainingSeconds)} left` : "";
  return h(
    "",
    { key: "progress" },
    card(
      "Progress",
      h("small.muted", "reported ", time(last.time)),
      (percent !== null || left) &&
        h(
          ".meters",
          meter(
            percent !== null && h("b", `${percent}%`),
            left,
            percent / 100,
            isFinished(job) && percent < 100 ? "idle" : "accent",
          ),
        ),
      drawn.length > 0 && h(".metrics", drawn.map(chart)),
      listed.length > 0 && facts(listed.map(({ name, text }) => [name, text])),
    ),
  );
}

export function timeSplit({ time: split }) {
  const total = SHARES.reduce((sum, [field]) => sum + (split?.[field] ?? 0), 0);
  if (total < 1) return null;
  const part = ([field, , colour]) =>
    split[field] > 0 && h("", { class: colour, style: { "flex-grow": split[field] / total } });
  const figure = ([field, name, colour]) =>
    h(
      "li",
      { class: colour },
      name,
      h("b", format.duration(split[field])),
      h("span.share", `${Math.round((100 * split[field]) / total)}%`),
    );
  return card(
    "Where the time went",
    h("small.muted", `${format.duration(total)} holding resources`),
    h(".split", h(".split-bar", SHARES.map(part)), h("ul.legend", SHARES.map(figure))),
  );
}
