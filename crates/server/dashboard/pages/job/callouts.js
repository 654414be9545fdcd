// What a reader must know first: why a job waits, is stuck or has failed.

import { h } from "../../dom.js";
import * as format from "../../format.js";
import { workLink } from "../../parts/artifacts.js";
import { icon } from "../../parts/icons.js";
import { detail, isFinished } from "../../parts/jobs.js";
import { needsHelp } from "../../parts/waits.js";
import { facts, time, tone } from "../../parts/widgets.js";
import { jobLink } from "../../route.js";
import { estimatedStart } from "../queues.js";
import { logQuery } from "./log-viewer.js";
import { isLive, isStuck } from "./replicas.js";

const LAST_LINES = 8;
const MAX_HEADING = 130;
const CAUSES = {
  Memory: [
    "memory",
    "Out of memory",
    "Raise the container's memory limit, or use smaller batches.",
  ],
  GpuMemory: ["memory", "Out of GPU memory", "Use smaller batches, or GPUs with more memory."],
  Hardware: ["alert", "Hardware", "The first few such faults move the job, and use no retry."],
  Collective: ["network", "Its peers", "Look for a rank that hung, or a fault in the network."],
  Image: ["box", "Image", "Check the image's name, its tag and the pull secret."],
  Node: ["node", "Node", "The cluster took the pod away. That uses none of the job's retries."],
  Program: ["code", "The program"],
};

export function callouts({ job }, { events, replicas, waiter, log }) {
  const stuck = replicas.items.filter(isStuck);
  if (isFinished(job)) return [cause(job, log), leftRunning(replicas.items.filter(isLive))];
  // The reason of a build is its step, so only its last event can say that the step is blocked.
  const last = events.at(-1)?.data;
  const help = needsHelp(job) ?? (last?.message === job.message && needsHelp(last));
  const present = stuck.length
    ? stuckReplicas(stuck)
    : help
      ? stuckJob(job, help, waiter)
      : status(job, waiter);
  // The cause of a job that cannot pull its image, for one, only repeats its message.
  const isRepeat = job.cause?.summary === job.message;
  return [present, !isRepeat && cause(job, log, job.phase === "Running" && !stuck.length && !help)];
}

function callout(name, colour, symbol, ...content) {
  return h(
    "section.callout",
    { key: name, class: colour, "aria-label": name },
    h(".emblem", icon(symbol)),
    h("", content),
  );
}

/** A message as a heading. A long one keeps only its first clause there. */
function statement(text) {
  const [, head, rest] = (text.length > MAX_HEADING && text.match(/^(.{30,}?)[.:] (.+)$/)) || [];
  return head ? [h("h2", head), h("p.muted", rest)] : h("h2", text);
}

const excerpt = (text) =>
  text && h("pre.excerpt", format.plainLog(text).slice(-LAST_LINES).join("\n"));

function waitFacts(job, waiter) {
  const pairs = [
    ["Waits for", job.reason === "WaitingForPredecessor" && job.after && workLink(job.after)],
    ["Queue", waiter && job.queue],
    ["Position", waiter?.position],
    ["Estimated start", waiter && estimatedStart(waiter)],
  ];
  return pairs.some(([, value]) => value) && facts(pairs);
}

const whatItLacks = (job, waiter) =>
  waiter?.message
    ? format.inPlainUnits(waiter.message).replace(/^./, (letter) => letter.toUpperCase())
    : detail(job);

function status(job, waiter) {
  const isAtEase = job.phase === "Running" && ["", "Running", "Ready"].includes(job.reason);
  if (isAtEase || !job.message) return null;
  return callout(
    "Status",
    tone(job.phase),
    { Suspended: "pause", Degraded: "alert", Restarting: "repeat" }[job.phase] ?? "clock",
    h(".eyebrow", format.words(job.reason || job.phase)),
    statement(whatItLacks(job, waiter)),
    waitFacts(job, waiter),
    excerpt(format.splitMessage(job.message)[1]),
  );
}

function stuckJob(job, [title, advice], waiter) {
  return callout(
    "Status",
    "warning",
    "alert",
    h(".eyebrow", `Needs attention · ${job.reason}`),
    h("h2", title),
    advice && h("p.advice", advice),
    h("p.muted", whatItLacks(job, waiter)),
    waitFacts(job, waiter),
    excerpt(format.splitMessage(job.message)[1]),
  );
}

function stuckReplicas([first, ...rest]) {
  const who = rest.length ? `and ${format.count(rest.length, "other replica")} are` : "is";
  const why = needsHelp(first)?.[0].replace(/^./, (letter) => `: ${letter.toLowerCase()}`);
  return callout(
    "Status",
    "warning",
    "alert",
    h(".eyebrow", `Needs attention · ${first.reason}`),
    h("h2", `${format.replicaName(first)} ${who} stuck`, why),
    h("p.advice", first.advice),
    h("p.muted", first.message),
  );
}

function leftRunning(live) {
  if (!live.length) return null;
  const isStopping = live.every(({ state }) => state === "Terminating");
  return callout(
    "Pods left",
    "warning",
    "alert",
    h(".eyebrow", "It has ended"),
    h(
      "h2",
      `${format.count(live.length, "pod")} ${live.length === 1 ? "is" : "are"} still ${isStopping ? "stopping" : "running"}`,
    ),
    h("p.muted", "Pods keep what they requested until they stop."),
    !isStopping && h("p.advice", "Delete the job to stop them. Its history stays."),
  );
}

function cause({ uid, phase, cause }, log, hasRecovered) {
  if (!cause) return null;
  const { category, summary, attempt } = cause;
  const [symbol, name, advice] = CAUSES[category] ?? ["alert"];
  const [headline, quoted] = format.splitMessage(summary);
  const title = phase === "Failed" ? "Likely cause" : hasRecovered ? "Recovered" : "Latest trouble";
  const logLink =
    log &&
    h(
      "a.more",
      { href: jobLink(uid, { tab: "logs", ...logQuery(log) }) },
      `Open the log of ${format.replicaName(log)}`,
    );
  if (hasRecovered) {
    const when = attempt && [" · ", time(attempt.finishedAt)];
    return callout(title, "idle", "check", h(".eyebrow", title, when), h("p", headline), logLink);
  }
  return callout(
    title,
    phase === "Failed" ? "bad" : "warning",
    symbol,
    h(".eyebrow", title, name && ` · ${name}`),
    statement(headline),
    advice && h("p.muted", advice),
    attempt &&
      facts([
        ["Pod", attempt.pod],
        ["Container", attempt.container],
        ["Reason", attempt.reason],
        ["Exit code", attempt.exitCode],
        ["Ended", format.dateTime(attempt.finishedAt)],
      ]),
    excerpt(log?.text || attempt?.message || quoted),
    logLink,
  );
}
