// How a job shows in a row.

import { h } from "../dom.js";
import { duration, inPlainUnits, resources, splitMessage } from "../format.js";
import { jobLink } from "../route.js";
import { needsHelp } from "./waits.js";
import { badge, NONE, time } from "./widgets.js";

/** What the server says of a job's kind: its category, and what can be done with it. */
export const kindOf = (job, viewer) =>
  viewer.kinds.find(({ apiVersion, kind }) => apiVersion === job.apiVersion && kind === job.kind);

export const isFinished = (job) => ["Succeeded", "Failed", "Deleted"].includes(job.phase);

/** A job's likely cause once it has failed, and until then what it is doing. */
export function detail(job) {
  if (job.phase === "Queued") return inPlainUnits(job.message);
  return splitMessage((job.phase === "Failed" && job.cause?.summary) || job.message)[0];
}

export const runTime = (job) => (job.runSeconds === undefined ? null : duration(job.runSeconds));

export const podCount = (job) =>
  isFinished(job) ? String(job.pods.desired) : `${job.pods.active} of ${job.pods.desired}`;

export function nameCell(job, below = `${job.namespace} · ${job.kind}`) {
  return [h("a.row-link", { href: jobLink(job.uid) }, job.name), h("small.muted", below)];
}

export const COLUMNS = {
  name: ["Name", (job) => nameCell(job), "name"],
  phase: [
    "Phase",
    (job) => [
      badge(job.phase),
      !isFinished(job) && needsHelp(job) && h("span.flag.warning", "stuck"),
      job.deletedAt && job.phase !== "Deleted" && h("small.muted", "deleted"),
    ],
  ],
  detail: ["Detail", (job) => h(".clamped", detail(job)), "prose"],
  queue: ["Queue", (job) => job.queue ?? NONE],
  pods: ["Pods", podCount, "figure"],
  resources: ["Requests", (job) => resources(job.resources) || NONE],
  runTime: ["Run time", (job) => runTime(job) ?? NONE, "figure"],
  created: ["Created", (job) => time(job.createdAt), "figure"],
};
