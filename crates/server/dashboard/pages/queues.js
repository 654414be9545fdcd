// Each queue's quota and budgets, and who waits for what.

import { get } from "../api.js";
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
  load: ({ namespace }) => get("queues", { namespace }),
  view({ items }) {
    const text =
      "Jobs start at once unless a Queue covers their namespace. " +
      "Without the right to list Queues, you see only those that cover the namespace.";
    return [
      frame(),
      items.length ? items.map(queue) : h(".card", empty("layers", "No queues to show", text)),
    ];
  },
};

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
  const note =
    borrowed > 0 ? `${text(borrowed)} borrowed` : `${text(Math.max(0, limit - used))} free`;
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
  const text = `${format.amount(resource, spentHours)} of ${format.amount(resource, hours)} hours`;
  const note = [`${share >= 1 ? "Spent for the" : "This"} ${period}; renews `, time(renewsAt)];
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
    ["Why", (waiter) => h(".clamped", waiter.message || waiter.reason), "prose"],
    ["Priority", (waiter) => waiter.priority, "figure"],
    ["Estimated start", estimatedStart, "figure"],
  ];
  const more = waiters.length - MAX_WAITERS;
  return [
    table(columns, waiters.slice(0, MAX_WAITERS)),
    more > 0 && h(".pager.muted", `And ${format.number(more)} more`),
  ];
}
