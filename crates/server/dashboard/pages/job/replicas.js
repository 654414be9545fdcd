// A job's pods as they are now.

import { getMany, settled } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { isFinished } from "../../parts/jobs.js";
import { badge, card, NONE, table } from "../../parts/widgets.js";
import { jobLink, linkWith } from "../../route.js";

const MAX_REPLICAS = 1000;
const MAX_ROWS = 12;

/** `{items, isCut}`, with an `error` and no items if the pods cannot be read. */
export async function loadReplicas({ uid }) {
  const { value, error } = await settled(getMany(`jobs/${uid}/replicas`, MAX_REPLICAS));
  if (error) return { items: [], error };
  // While a Ray service upgrades, two pods have one role and index. Each then goes by its own name.
  const namesakes = Map.groupBy(value.items, format.replicaName);
  const named = (replica) =>
    namesakes.get(format.replicaName(replica)).length > 1
      ? { ...replica, alias: replica.pod }
      : replica;
  return { ...value, items: value.items.map(named) };
}

export const isLive = ({ state }) => !["Succeeded", "Failed", "Stopped"].includes(state);

export const isStuck = (replica) => isLive(replica) && Boolean(replica.advice);

export function replicaTable({ job, rights }, { items, isCut, error }, query) {
  if (error && !isFinished(job)) {
    return card("Replicas", null, h("p.card-note.muted", `They cannot be shown. ${error.message}`));
  }
  // The timeline has the attempts of pods that have ended.
  if (!items.length || (isFinished(job) && !items.some(isLive))) return null;
  const name = (replica) => {
    const text = format.replicaName(replica);
    const href = jobLink(job.uid, { tab: "logs", replica: text });
    return rights.logs ? h("a.row-link", { href, title: replica.pod }, text) : h("b", text);
  };
  const why = ({ reason, message, advice, state }) => {
    const parts = [reason !== state && reason && h("b", reason, " "), message];
    return parts.some(Boolean)
      ? [h(".clamped", { title: message }, parts), advice && h(".advice", advice)]
      : NONE;
  };
  const age = ({ state, startedAt }) =>
    state === "Running" && startedAt ? format.duration(format.secondsBetween(startedAt)) : NONE;
  const columns = [
    ["Replica", name, "name"],
    ["State", (replica) => badge(replica.state, isStuck(replica) ? "warning" : undefined)],
    ["Node", (replica) => replica.node ?? NONE],
    ["Reason", why, "prose"],
    ["Attempt", (replica) => replica.attempt, "figure"],
    ["Running for", age, "figure"],
  ];
  const counts = [...Map.groupBy(items, ({ state }) => state.toLowerCase())].map(
    ([state, own]) => `${format.number(own.length)} ${state}`,
  );
  const shown = query.replicas === "all" ? items : items.slice(0, MAX_ROWS);
  const all = `${format.number(items.length)}${isCut ? " or more" : ""}`;
  return h(
    ".compact",
    { key: "replicas" },
    card(
      "Replicas",
      h("small.muted", counts.join(" · ")),
      table(columns, shown, (replica) => replica.pod),
      (isCut || shown.length < items.length) &&
        h(
          ".pager.muted",
          `${format.number(shown.length)} of ${all}, those with trouble first`,
          shown.length < items.length &&
            h("a.more", { href: linkWith({ replicas: "all" }) }, "Show all"),
        ),
    ),
  );
}
