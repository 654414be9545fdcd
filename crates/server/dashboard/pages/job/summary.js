// A job's first tab: how it stands, what happened to it, and its details.

import { get, getMany, settled } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { codeDownload, digest, imageLink, workLink } from "../../parts/artifacts.js";
import { podCount, runTime } from "../../parts/jobs.js";
import { needsHelp } from "../../parts/waits.js";
import { badge, card, facts, NONE, table, time, tone } from "../../parts/widgets.js";
import { linkTo } from "../../route.js";
import { callouts } from "./callouts.js";
import { logQuery } from "./log-viewer.js";
import { progress, timeSplit } from "./progress.js";
import { loadReplicas, replicaTable } from "./replicas.js";
import { timeline } from "./timeline.js";

const MAX_EVENTS = 100;
const MAX_RUNS = 20;

export const summary = {
  name: "Summary",
  async load({ job, kind, rights }) {
    const path = `jobs/${job.uid}`;
    const isBuild = kind?.category === "build";
    const [events, attempts, replicas, reports, runs, log, queues] = await Promise.all([
      getMany(`${path}/events`),
      getMany(`${path}/attempts`),
      loadReplicas(job),
      kind?.category === "job" && get(`${path}/progress`),
      isBuild && get(`${path}/runs`, { pageSize: MAX_RUNS }),
      rights.logs && logOfCause(job, isBuild),
      job.phase === "Queued" && settled(get("queues", { namespace: job.namespace })),
    ]);
    const waiter = queues?.value?.items
      .flatMap((queue) => queue.waiters)
      .find(({ uid }) => uid === job.uid);
    return {
      events: events.items,
      attempts,
      replicas,
      reports: reports.items ?? [],
      runs,
      log,
      waiter,
    };
  },
  view(subject, content, { query, namespace }) {
    const { job } = subject;
    const { events, attempts, replicas, reports, runs } = content;
    return [
      callouts(subject, content),
      progress(job, reports),
      replicaTable(subject, replicas, query),
      runs.items?.length > 0 && runTable(runs, namespace),
      timeline(subject, events, attempts, replicas.items),
      h(
        ".grid.halves",
        { key: "details" },
        card("Events", null, eventList(events)),
        h(".stack", timeSplit(job), card("Details", null, details(job, events, namespace))),
      ),
    ];
  },
};

async function logOfCause({ uid, phase, reason, cause }, isBuild) {
  // A build has no attempts. One that failed at another step has only earlier runs' logs.
  const isOfBuild = isBuild && phase === "Failed" && reason === "BuildFailed";
  if (!cause?.attempt && !isOfBuild) return null;
  const { value } = await settled(
    get(`jobs/${uid}/logs`, isOfBuild ? {} : logQuery(cause.attempt)),
  );
  return value?.items.at(isOfBuild ? -1 : 0);
}

function runTable({ items, nextPageToken }, namespace) {
  const took = ({ startedAt, finishedAt }) =>
    startedAt ? format.duration(format.secondsBetween(startedAt, finishedAt)) : NONE;
  const columns = [
    ["Bento", (run) => h("b", run.bentoTag), "name"],
    ["Outcome", (run) => badge(run.phase)],
    ["How", (run) => format.words(run.reason)],
    ["Image", (run) => (run.image ? imageLink(run.image, namespace) : NONE), "prose"],
    ["After", (run) => (run.after ? workLink(run.after) : NONE)],
    ["Took", took, "figure"],
    ["Ended", (run) => time(run.finishedAt), "figure"],
  ];
  return h(
    "",
    { key: "runs" },
    card(
      "Runs",
      h("small.muted", "each edit of the request starts one"),
      table(columns, items, (run) => run.finishedAt),
      nextPageToken && h(".pager.muted", `These are the latest ${MAX_RUNS}.`),
    ),
  );
}

function eventList(events) {
  const item = ({ id, type, time, data }) => {
    const name = type.split(".").pop();
    const isWarning = name === "waiting" || needsHelp(data);
    const colour =
      name === "deleted" ? "idle" : isWarning && name !== "failed" ? "warning" : tone(data.phase);
    return h(
      "li",
      { key: id, class: colour },
      h("b", name),
      h("time.muted", { datetime: time }, format.dateTime(time)),
      data.message && h("p.muted", format.inPlainUnits(format.splitMessage(data.message)[0])),
      data.missedTransitions &&
        h(
          "p.muted",
          `An outage lost ${format.count(data.missedTransitions, "step")} before this one.`,
        ),
    );
  };
  const hidden = events.length - MAX_EVENTS;
  return h(
    "ol.events",
    hidden > 0 && h("li.idle.muted", format.count(hidden, "earlier event")),
    events.slice(-MAX_EVENTS).map(item),
  );
}

function details(job, events, namespace) {
  const firstRun = events.find(({ data }) => data.phase === "Running");
  const label = ([key, value]) =>
    h("a.chip", { href: linkTo("jobs", { labelSelector: `${key}=${value}` }) }, `${key}=${value}`);
  const labels = Object.entries(job.labels).map(label);
  const { code: _, image, ...others } = job.details;
  const other = ([key, value]) => [
    format.words(key),
    value.startsWith("sha256:") ? digest(value) : value,
  ];
  return facts([
    ["Kind", `${job.kind} (${job.apiVersion})`],
    ["After", job.after && workLink(job.after)],
    ["Code", codeDownload(job)],
    ["Image", image && imageLink(image, namespace)],
    ["Queue", job.queue && h("a", { href: linkTo("queues") }, job.queue)],
    ["Pods", podCount(job)],
    ["Requests", format.resources(job.resources)],
    [
      "Waited to run",
      firstRun && format.duration(format.secondsBetween(job.createdAt, firstRun.time)),
    ],
    ["Run time", runTime(job)],
    ["Retries used", job.retries],
    ...Object.entries(others).map(other),
    ["Labels", labels.length > 0 && h(".chips", labels)],
    ["UID", h("code", job.uid)],
  ]);
}
