// The log tails that history kept, and those of the pods that are still there.

import { get, settled } from "../../api.js";
import { h } from "../../dom.js";
import { plainLog, replicaName } from "../../format.js";
import { empty, orFailure } from "../../parts/states.js";
import { card, copyAndDownload } from "../../parts/widgets.js";
import { go, jobLink } from "../../route.js";

/** The parameters that name a log, or the log of an attempt. */
export const logQuery = (of) => ({
  replica: replicaName(of),
  attempt: of.attempt ?? of.number,
  container: of.container,
});

const keyOf = (log) => Object.values(logQuery(log)).join("/");

function matches(log, wanted) {
  return Object.entries(logQuery(log)).every(
    ([name, value]) => !wanted[name] || String(value) === String(wanted[name]),
  );
}

export const logs = {
  id: "logs",
  name: "Logs",
  load: (job, { replica }) => settled(load(job, replica)),
  view: (job, loaded, query) =>
    loaded.error ? h(".card", orFailure(loaded)) : view(job, loaded.value, query),
};

async function load({ uid }, replica) {
  // Unless asked for one, the server reads only a few of a large job's pods.
  const pages = await Promise.all([
    get(`jobs/${uid}/logs`),
    replica && get(`jobs/${uid}/logs`, { replica }),
  ]);
  const all = pages.flatMap((page) => page?.items ?? []);
  return [...new Map(all.map((log) => [keyOf(log), log])).values()];
}

function view(job, all, query) {
  const blamed = job.cause?.attempt && all.find((log) => matches(log, logQuery(job.cause.attempt)));
  const wanted = { ...query, replica: query.replica?.toLowerCase() };
  const chosen = query.replica ? all.findLast((log) => matches(log, wanted)) : (blamed ?? all[0]);
  const entry = (log) =>
    h(
      "a.row-link",
      {
        key: keyOf(log),
        href: jobLink(job.uid, { tab: "logs", ...logQuery(log) }),
        "aria-current": log === chosen && "true",
      },
      h("span", replicaName(log), log === blamed && h("span.flag", "first")),
      h("small.muted", `Attempt ${log.attempt} · ${log.container}`),
    );
  const onsubmit = (event) => {
    event.preventDefault();
    go(jobLink(job.uid, { tab: "logs", replica: event.target.elements.replica.value.trim() }));
  };
  const finder = h(
    "form",
    { onsubmit },
    h("input", { name: "replica", "aria-label": "Replica", placeholder: "Go to: worker-12" }),
  );
  const why =
    "History keeps the end of the leader's log and of each failed container's. Other logs go with their pods.";
  const missing = h(
    ".card",
    empty("code", query.replica ? `No such log of ${query.replica}` : "No logs", why),
  );
  if (!all.length) return missing;
  return h(
    ".logs",
    h(".card.log-list", finder, h("nav", { "aria-label": "Logs" }, all.map(entry))),
    chosen ? viewer(chosen) : missing,
  );
}

function viewer(log) {
  const source = [
    log.live ? "Read from the pod" : "Kept in history",
    log.cut && "the beginning is missing",
  ];
  const aside = [
    h("span.muted.fill", source.filter(Boolean).join("; ")),
    copyAndDownload(log.text, `${log.pod}-${log.attempt}.log`),
  ];
  const onscroll = ({ target }) =>
    (target.isReadingBack = target.scrollHeight - target.scrollTop - target.clientHeight > 8);
  const lines = () =>
    h(
      "pre.code.log",
      { key: keyOf(log), tabindex: 0, onscroll },
      plainLog(log.text).map((line) => h("span.line", `${line}\n`)),
    );
  return card(log.pod, aside, log.text ? lines() : empty("code", "It has printed nothing"));
}

/** A log shows its end as it grows, unless the reader has scrolled away from there. */
export function scrollLog() {
  const log = document.querySelector(".log");
  if (log && !log.isReadingBack) log.scrollTop = log.scrollHeight;
}
