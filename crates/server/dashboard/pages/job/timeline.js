// A job's phases, and under them each replica's attempts, on one time axis.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { legend } from "../../parts/chart.js";
import { isFinished } from "../../parts/jobs.js";
import { badge, card, NONE, table, tone } from "../../parts/widgets.js";
import { jobLink } from "../../route.js";
import { logQuery } from "./logs.js";

const MAX_LANES = 32;
const MAX_BARS = 100;
const MAX_ROWS = 50;

const keyOf = (attempt) => `${format.replicaName(attempt)}/${attempt.number}`;
const isTrouble = ({ outcome }) => outcome === "Failed" || outcome === "Disrupted";
const instant = (time) => new Date(time).getTime();

export function timeline(job, events, { items, isCut }) {
  const blamed = job.cause?.attempt && keyOf(job.cause.attempt);
  const rank = (attempt) => (keyOf(attempt) === blamed ? 0 : isTrouble(attempt) ? 1 : 2);
  const attempts = [...items];
  if (blamed && !attempts.some((attempt) => rank(attempt) === 0)) attempts.push(job.cause.attempt);
  const byRelevance = attempts.toSorted(
    (a, b) => rank(a) - rank(b) || instant(a.finishedAt) - instant(b.finishedAt),
  );
  const replicas = [...new Set(byRelevance.map(format.replicaName))];
  const shown = new Set(replicas.slice(0, MAX_LANES));
  const lanes = [...Map.groupBy(attempts, format.replicaName)].filter(([name]) => shown.has(name));

  const phases = phaseSpans(job, events);
  const start = instant(job.createdAt);
  const ends = [
    ...phases.map(({ to }) => to),
    ...attempts.map(({ finishedAt }) => instant(finishedAt)),
  ];
  const length = Math.max(1000, ...ends.map((end) => end - start));
  const place = (from, to) => ({
    "--from": `${(100 * Math.max(0, from - start)) / length}%`,
    "--length": `${(100 * Math.max(0, to - from)) / length}%`,
  });
  const logLink = (attempt) => jobLink(job.uid, { tab: "logs", ...logQuery(attempt) });
  const phaseBar = ({ phase, from, to }) =>
    h(
      ".span.faint",
      {
        class: tone(phase),
        style: place(from, to),
        title: `${phase} for ${format.duration((to - from) / 1000)}`,
      },
      h("span", phase),
    );
  const attemptBar = (attempt) => {
    const { number, outcome, reason, startedAt, finishedAt } = attempt;
    const title = `${format.replicaName(attempt)}, attempt ${number}: ${outcome}${reason ? ` (${reason})` : ""}`;
    const style = place(instant(startedAt ?? finishedAt), instant(finishedAt));
    return h(
      "a.span",
      {
        class: tone(outcome),
        style,
        title,
        "aria-label": title,
        href: logLink(attempt),
        tabindex: -1,
      },
      h("span", `#${number} ${(isTrouble(attempt) && reason) || outcome}`),
    );
  };
  const lane = (name, bars, isBlamed) =>
    h(
      ".lane",
      { key: name },
      h(".lane-name", h("span", name), isBlamed && h("span.flag", "first")),
      h(".track", bars),
    );
  const marks = [0, 0.25, 0.5, 0.75, 1].map((part) => start + part * length);
  const notes = [
    !isFinished(job) &&
      job.pods.active > 0 &&
      `${format.count(job.pods.active, "pod")} active. An attempt is drawn when it ends.`,
    replicas.length > shown.size &&
      `${shown.size} of ${format.number(replicas.length)} replicas are drawn, those with trouble first.`,
    attempts.length > MAX_ROWS &&
      `The table has ${MAX_ROWS} of ${format.number(attempts.length)}${isCut ? " or more" : ""} attempts.`,
  ].filter(Boolean);
  const outcomes = [...new Set(attempts.map(({ outcome }) => outcome))].map((name) => ({
    name,
    colour: tone(name),
  }));

  return h(
    "",
    { key: "timeline" },
    card(
      "Timeline",
      legend(outcomes),
      h(
        ".timeline",
        lane("Phase", phases.map(phaseBar)),
        lanes.map(([name, own]) =>
          lane(
            name,
            own.slice(-MAX_BARS).map(attemptBar),
            own.some((attempt) => rank(attempt) === 0),
          ),
        ),
        h(
          ".lane",
          { key: "axis" },
          h(""),
          h(
            ".axis",
            marks.map((at) =>
              h("span", length > 86400_000 ? format.dateTime(at) : format.clock(at)),
            ),
          ),
        ),
      ),
      attempts.length > 0 && attemptTable(byRelevance.slice(0, MAX_ROWS), logLink),
      notes.length > 0 && h(".pager.muted", notes.join(" ")),
    ),
  );
}

/** From each change of phase to the next. The phase in which a job ended has no length. */
function phaseSpans(job, events) {
  const changes = events.filter(({ data }, at) => data.phase !== events[at - 1]?.data.phase);
  const spans = changes.map(({ time, data }, at) => ({
    phase: data.phase,
    from: instant(time),
    to: instant(changes[at + 1]?.time ?? Date.now()),
  }));
  return (isFinished(job) ? spans.slice(0, -1) : spans).slice(-MAX_BARS);
}

function attemptTable(attempts, logLink) {
  const columns = [
    [
      "Replica",
      (attempt) => h("a.row-link", { href: logLink(attempt) }, format.replicaName(attempt)),
    ],
    ["Attempt", (attempt) => attempt.number],
    ["Outcome", (attempt) => badge(attempt.outcome)],
    ["Reason", (attempt) => attempt.reason || NONE],
    ["Exit code", (attempt) => attempt.exitCode ?? NONE],
    ["Node", (attempt) => attempt.node ?? NONE],
    [
      "Ran for",
      ({ startedAt, finishedAt }) =>
        startedAt ? format.duration(format.secondsBetween(startedAt, finishedAt)) : NONE,
      "figure",
    ],
    [
      "Ended",
      (attempt) =>
        h("time", { title: format.dateTime(attempt.finishedAt) }, format.clock(attempt.finishedAt)),
      "figure",
    ],
  ];
  return h(".compact", table(columns, attempts, keyOf));
}
