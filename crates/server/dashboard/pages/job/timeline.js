// A job's phases, and under them each replica's attempts, on one time axis.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { legend } from "../../parts/chart.js";
import { isFinished } from "../../parts/jobs.js";
import { badge, card, NONE, table, tone } from "../../parts/widgets.js";
import { jobLink } from "../../route.js";
import { logQuery } from "./log-viewer.js";
import { isLive, isStuck } from "./replicas.js";

const MAX_LANES = 32;
const MAX_BARS = 100;
const MAX_ROWS = 50;

const keyOf = (attempt) => `${format.replicaName(attempt)}/${attempt.number}`;
const isTrouble = ({ outcome }) => ["Failed", "Disrupted", "Stuck"].includes(outcome);
const instant = (time) => new Date(time).getTime();

/** The attempts that are under way, in the shape of ended ones. */
function underWay(replicas, ended) {
  const lastEnded = new Map(ended.map((attempt) => [format.replicaName(attempt), attempt]));
  return replicas.filter(isLive).flatMap((replica) => {
    const last = lastEnded.get(format.replicaName(replica));
    if (last?.number >= replica.attempt) return [];
    const since = Math.max(instant(replica.createdAt), instant(last?.finishedAt ?? 0));
    const { role, index, attempt: number, reason } = replica;
    const outcome = isStuck(replica) ? "Stuck" : replica.state;
    const [startedAt, finishedAt] = [Math.max(since, instant(replica.startedAt ?? 0)), Date.now()];
    return { role, index, number, outcome, reason, startedAt, finishedAt, isLive: true };
  });
}

export function timeline({ job, rights }, events, { items, isCut }, pods) {
  const blamed = job.cause?.attempt && keyOf(job.cause.attempt);
  const rank = (attempt) => (keyOf(attempt) === blamed ? 0 : isTrouble(attempt) ? 1 : 2);
  const attempts = [...items];
  if (blamed && !attempts.some((attempt) => rank(attempt) === 0)) attempts.push(job.cause.attempt);
  attempts.push(...underWay(pods, attempts));
  const byRelevance = attempts.toSorted(
    (a, b) => rank(a) - rank(b) || instant(a.finishedAt) - instant(b.finishedAt),
  );
  const replicas = [...new Set(byRelevance.map(format.replicaName))];
  const shown = new Set(replicas.slice(0, MAX_LANES));
  const lanes = [...Map.groupBy(attempts, format.replicaName)]
    .filter(([name]) => shown.has(name))
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
  const ended = byRelevance.filter((attempt) => !attempt.isLive);

  const phases = phaseSpans(job, events);
  const start = instant(job.createdAt);
  const ends = [
    ...phases.map(({ to }) => to),
    ...attempts.map(({ finishedAt }) => instant(finishedAt)),
  ];
  const length = Math.max(1000, ...ends.map((end) => end - start));
  const place = (from, to) => ({
    "--from": `${(100 * Math.max(0, from - start)) / length}%`,
    "--length": `${(100 * Math.max(0, to - Math.max(from, start))) / length}%`,
  });
  const logLink = (attempt) =>
    rights.logs && jobLink(job.uid, { tab: "logs", ...logQuery(attempt) });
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
      attempt.isLive ? "a.span.open" : "a.span",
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
      h(".lane-name", h("span", name), isBlamed && h("span.flag.bad", "first")),
      h(".track", bars),
    );
  const marks = [0, 0.25, 0.5, 0.75, 1].map((part) => start + part * length);
  const notes = [
    replicas.length > shown.size &&
      `${shown.size} of ${format.number(replicas.length)} replicas are drawn, those with trouble first.`,
    ended.length > MAX_ROWS &&
      `The table has ${MAX_ROWS} of ${format.number(ended.length)}${isCut ? " or more" : ""} ended attempts.`,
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
            job.phase === "Failed" && own.some((attempt) => rank(attempt) === 0),
          ),
        ),
        h(
          ".lane",
          { key: "axis" },
          h(""),
          h(
            ".axis",
            marks.map((at) => h("span", format.clockOrDate(at, length))),
          ),
        ),
      ),
      ended.length > 0 && attemptTable(ended.slice(0, MAX_ROWS), logLink),
      notes.length > 0 && h(".pager.muted", notes.join(" ")),
    ),
  );
}

/** From each change of phase to the next. The phase in which a job ended has no length. */
function phaseSpans(job, events) {
  const steps = withStart(
    job,
    events.map(({ time, data }) => ({ time, phase: data.phase })),
  );
  const changes = steps.filter(({ phase }, at) => phase !== steps[at - 1]?.phase);
  const spans = changes.map(({ time, phase }, at) => ({
    phase,
    from: instant(time),
    to: instant(changes[at + 1]?.time ?? Date.now()),
  }));
  const lasting = (isFinished(job) ? spans.slice(0, -1) : spans).filter(
    ({ from, to }) => to > from,
  );
  return lasting.slice(-MAX_BARS);
}

/** Adds the step from Pending to Starting, which has an event only if a queue admits the job. */
function withStart({ startedAt, time }, steps) {
  const pending = steps.findIndex(({ phase }) => phase !== "Pending");
  const next = pending < 0 ? steps.length : pending;
  if (next === 0 || ["Queued", "Suspended", "Starting"].includes(steps[next]?.phase)) return steps;
  const until = instant(steps[next]?.time ?? Date.now());
  // Ray's kinds have no start time until they are ready.
  const isKnown = startedAt && instant(startedAt) < until;
  const start = isKnown ? instant(startedAt) : until - 1000 * (time?.startingSeconds ?? 0);
  const step = { time: Math.max(start, instant(steps[0].time)), phase: "Starting" };
  return start < until ? steps.toSpliced(next, 0, step) : steps;
}

function attemptTable(attempts, logLink) {
  const columns = [
    [
      "Replica",
      (attempt) => h("a.row-link", { href: logLink(attempt) }, format.replicaName(attempt)),
      "name",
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
