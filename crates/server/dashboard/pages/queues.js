// Each queue's quota and budgets, and who waits for what.

import { get, settled } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { icon } from "../parts/icons.js";
import { COLUMNS } from "../parts/jobs.js";
import { empty } from "../parts/states.js";
import { badge, card, heading, meter, table, time } from "../parts/widgets.js";
import { linkTo } from "../route.js";

const MAX_WAITERS = 25;
/** Admission confirms its view at least twice a minute while it runs. */
const STALE_SECONDS = 60;

const frame = () => heading("Queues", "Who holds quota, who waits for it, and for how long.");

export const queues = {
  title: () => "Queues",
  frame,
  async load({ namespace }) {
    const wrongQueue = { phase: "Queued", reason: "NoSuchQueue,QueueNotAllowed" };
    const [{ items }, strays] = await Promise.all([
      get("queues", { namespace }),
      // A reader of Queues may have no right to list jobs.
      settled(get("jobs", { namespace, ...wrongQueue, pageSize: MAX_WAITERS })),
    ]);
    if (strays.error && strays.error.status !== 403) throw strays.error;
    return { items, strays: strays.value };
  },
  view({ items, strays }) {
    const text =
      "Jobs start at once unless a Queue covers their namespace. " +
      "Without the right to list Queues, you see only those that cover the namespace.";
    return [
      frame(),
      strays?.items.length > 0 && inNoQueue(strays),
      items.length ? items.map(queue) : h(".card", empty("layers", "No queues to show", text)),
    ];
  },
};

function inNoQueue({ items, nextPageToken }) {
  const all = h("a.more", { href: linkTo("jobs", { phase: "Queued" }) }, "See all queued jobs");
  return h(
    ".queue",
    { key: "/strays" },
    card(
      "In no queue",
      [
        badge("Stuck"),
        h("span.muted.fill", "These wait until they name a queue that they may use"),
      ],
      table([COLUMNS.name, ["Why", ...COLUMNS.detail.slice(1)], COLUMNS.created], items),
      nextPageToken && h(".pager.muted", `These are the newest ${MAX_WAITERS}.`, all),
    ),
  );
}

export function estimatedStart({ estimatedStart }) {
  if (!estimatedStart) return "Unknown";
  return format.secondsBetween(estimatedStart) > -10 ? "Any moment" : time(estimatedStart);
}

function queue({
  name,
  pool,
  state,
  message,
  admitted,
  waiting,
  resources,
  budgets = [],
  waiters,
  observedAt,
}) {
  const summary = [pool && `Pool ${pool}`, `${admitted} admitted`, `${waiting} waiting`]
    .filter(Boolean)
    .join(" · ");
  const jobs = h("a.more", { href: linkTo("jobs", { queue: name }) }, "See jobs");
  const isStale = format.secondsBetween(observedAt) > STALE_SECONDS;
  const notice =
    message ||
    (isStale && `Admission last confirmed this ${format.relative(observedAt)}, and may be down.`);
  return h(
    ".queue",
    { key: name },
    card(
      name,
      [badge(state), h("span.muted.fill", summary), jobs],
      notice && h(".notice", icon("alert"), notice),
      h(
        ".meters.across",
        resources.toSorted((a, b) => format.byScarcity(a.resource, b.resource)).map(quota),
        budgets.map(budget),
      ),
      waiters.length > 0 && waitingList(waiters),
    ),
  );
}

const named = ({ resource, flavor }) =>
  format.resourceName(resource) + (flavor ? ` (${flavor})` : "");

function quota(status) {
  const [used, limit, borrowed] = [status.used, status.quota, status.borrowed].map(format.quantity);
  const text = (value) => format.amount(status.resource, value);
  const lent = format.quantity(status.lent ?? "0");
  const free = `${text(Math.max(0, limit - used - lent))} free`;
  const note =
    borrowed > 0 ? `${text(borrowed)} borrowed` : [free, lent > 0 && ` · ${text(lent)} lent`];
  return meter(
    named(status),
    `${text(used)} of ${text(limit)}`,
    used / limit,
    borrowed > 0 ? "warning" : "accent",
    note,
  );
}

function budget(status) {
  const { resource, spentHours, hours, period, renewsAt } = status;
  const share = spentHours / hours;
  const span = period === "day" ? "Today" : `This ${period}`;
  const [spent, all] = [spentHours, hours].map((it) => format.number(format.inHours(resource, it)));
  const text = `${spent} of ${all} ${format.hoursUnit(resource)}`;
  const note = [`${share >= 1 ? `Spent for the ${period}` : span}; renews `, time(renewsAt)];
  return meter(
    `${named(status)} budget`,
    text,
    share,
    share >= 1 ? "bad" : share >= 0.8 ? "warning" : "good",
    note,
  );
}

function waitingList(waiters) {
  const columns = [
    ["#", (waiter) => waiter.position, "position"],
    ["Waiting job", ...COLUMNS.name.slice(1)],
    [
      "Why",
      (waiter) => h(".clamped", format.inPlainUnits(waiter.message) || waiter.reason),
      "prose",
    ],
    ["Priority", (waiter) => waiter.priority, "figure"],
    ["Estimated start", estimatedStart, "figure"],
  ];
  const more = waiters.length - MAX_WAITERS;
  return [
    table(columns, waiters.slice(0, MAX_WAITERS)),
    more > 0 && h(".pager.muted", `And ${format.number(more)} more`),
  ];
}
