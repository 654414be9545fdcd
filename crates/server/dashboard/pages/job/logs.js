// Chooses among a job's logs: those of its present pods, and the tails that history kept.

import { get, settled } from "../../api.js";
import { h } from "../../dom.js";
import { count, number, replicaName } from "../../format.js";
import { empty, failure } from "../../parts/states.js";
import { card, externalLink, switcher, tone } from "../../parts/widgets.js";
import { go, jobLink } from "../../route.js";
import { heldLog, logQuery, viewer } from "./log-viewer.js";
import { isStuck, loadReplicas } from "./replicas.js";

const LEADERS = ["launcher", "master", "chief", "head"];
const MAX_ATTEMPTS = 12;

export const logs = {
  id: "logs",
  name: "Logs",
  load: ({ job }, query) => settled(load(job, query)),
  view: ({ job }, { value, error }, { refresh }) =>
    error ? h(".card", failure(error)) : view(job, value, refresh),
};

/** Every log of a pod, with no text yet. Its main container's comes first. */
const logsOf = ({ role, index, alias, attempt, pod, containers, initContainers }) =>
  [...containers, ...initContainers].map((container) => ({
    role,
    index,
    alias,
    attempt,
    pod,
    container,
    isInit: initContainers.includes(container),
  }));

const isSame = (log, other) =>
  Object.entries(logQuery(other)).every(([name, value]) => logQuery(log)[name] === value);

function matches(log, { replica, attempt, container }) {
  return (
    [replicaName(log), log.role.toLowerCase()].includes(replica.toLowerCase()) &&
    (!attempt || log.attempt === Number(attempt)) &&
    (!container || log.container === container)
  );
}

function byLeaderFirst(a, b) {
  const rank = ({ role }) => (LEADERS.includes(role.toLowerCase()) ? 0 : 1);
  return rank(a) - rank(b) || a.role.localeCompare(b.role) || a.index - b.index;
}

async function load(job, query) {
  const path = `jobs/${job.uid}/logs`;
  // Unless asked for one, the server reads only a few of a large job's pods.
  const [replicas, some, asked] = await Promise.all([
    loadReplicas(job),
    get(path),
    query.replica && get(path, { replica: query.replica, container: query.container }),
  ]);
  const aliases = new Map(replicas.items.map(({ pod, alias }) => [pod, alias]));
  const named = (log) => ({ ...log, alias: aliases.get(log.pod) });
  const read = [...(asked?.items ?? []), ...some.items].map(named);
  const known = [...replicas.items.flatMap(logsOf), ...read].sort(
    (a, b) => byLeaderFirst(a, b) || b.attempt - a.attempt,
  );
  const blamed =
    job.cause?.attempt && known.find((log) => matches(log, logQuery(job.cause.attempt)));
  const byDefault = () =>
    job.phase === "Failed" && blamed ? logQuery(blamed) : { replica: replicaName(known[0]) };
  const candidates = known.filter((log) => matches(log, query.replica ? query : byDefault()));
  const textOf = (wanted) => read.find((log) => isSame(log, wanted));
  // Of an attempt's containers, the one that has printed may be an init container.
  const latest = candidates.filter((log) => log.attempt === candidates[0].attempt);
  const chosen = latest.find(textOf) ?? latest[0];
  const readNow = async ({ pod, container }) =>
    (await get(path, { pod, container })).items
      .map(named)
      .findLast((log) => log.container === container);
  const log = chosen && (textOf(chosen) ?? (await readNow(chosen)));
  const isPartial = replicas.isCut || Boolean(replicas.error && some.nextPageToken);
  return { replicas, known, blamed, chosen, log, isPartial, asked: query.replica };
}

function view(job, { replicas, known, blamed, isPartial, asked, ...loaded }, refresh) {
  const why =
    "History keeps the first and last lines of some containers. Other logs go with their pods.";
  const missing = h(".card", empty("code", asked ? `No such log of ${asked}` : "No logs", why));
  if (!known.length) return missing;
  const log = heldLog() ?? loaded.log;
  const chosen = heldLog() ?? loaded.chosen;
  const link = (query) => jobLink(job.uid, { tab: "logs", ...query });
  const pods = new Map(replicas.items.map((replica) => [replicaName(replica), replica]));
  const byReplica = Map.groupBy(known, replicaName);
  const entry = ([name, [latest]]) => {
    const pod = pods.get(name);
    const isBlamed = job.phase === "Failed" && blamed && replicaName(blamed) === name;
    return h(
      "a.row-link",
      {
        key: name,
        class: !pod ? "idle" : isStuck(pod) ? "warning" : tone(pod.state),
        href: link(isBlamed ? logQuery(blamed) : { replica: name }),
        "aria-current": chosen && name === replicaName(chosen) && "true",
      },
      h("span", name, isBlamed && h("span.flag.bad", "first")),
      h(
        "small.muted",
        `${pod?.state ?? (latest.live ? "Present" : "Gone")} · attempt ${latest.attempt}`,
      ),
    );
  };
  const onsubmit = (event) => {
    event.preventDefault();
    go(link({ replica: event.target.elements.replica.value.trim() }));
  };
  const finder = h(
    "form",
    { onsubmit },
    h("input", { name: "replica", "aria-label": "Replica", placeholder: "Go to: worker-12" }),
  );
  const note = `${number(byReplica.size)} of ${count(job.pods.desired, "replica")} are listed. Name any other above.`;
  const content = () => {
    const controls = choices(byReplica.get(replicaName(chosen)) ?? [chosen], chosen, link);
    if (log) return viewer(log, controls, refresh);
    const pod = pods.get(replicaName(chosen));
    const whole = externalLink(pod?.logUrl, "Whole log", "button");
    return card(
      chosen.pod,
      whole,
      controls,
      empty("clock", `Container ${chosen.container} has no log yet`, pod?.message),
    );
  };
  return h(
    ".logs",
    h(
      ".card.log-list",
      finder,
      h("nav", { "aria-label": "Logs" }, [...byReplica].map(entry)),
      isPartial && h("small.muted", note),
    ),
    chosen ? content() : missing,
  );
}

/** The other attempts of a replica, and the other containers of an attempt. */
function choices(own, chosen, link) {
  const { replica, attempt } = logQuery(chosen);
  const latest = [...new Set(own.map((log) => log.attempt))].slice(0, MAX_ATTEMPTS);
  const attempts = [...new Set([...latest, attempt])].sort((a, b) => a - b);
  const containers = Map.groupBy(
    own.filter((log) => log.attempt === attempt),
    (log) => log.container,
  );
  const group = (name, options) =>
    options.length > 1 && h("", h("span.muted", name), switcher("segments", name, options));
  return h(
    ".log-choices",
    group(
      "Attempt",
      attempts.map((each) => [each, link({ replica, attempt: each }), each === attempt]),
    ),
    group(
      "Container",
      [...containers].map(([container, [{ isInit }]]) => [
        isInit ? `${container} (init)` : container,
        link({ replica, attempt, container }),
        container === chosen.container,
      ]),
    ),
  );
}
