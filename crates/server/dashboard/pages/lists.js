// The lists of jobs, builds and Ray services. They differ only in their kind and columns.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { BUILD, COLUMNS, nameCell, SERVICE } from "../parts/jobs.js";
import { empty } from "../parts/states.js";
import { heading, NONE, select, table } from "../parts/widgets.js";
import { currentRoute, go, linkTo, linkWith } from "../route.js";

const PAGE_SIZE = 50;
const FILTERS = ["name", "labelSelector", "queue", "phase", "kind", "within"];
const SORTS = [
  ["", "Newest first"],
  ["oldest", "Oldest first"],
  ["name", "By name"],
  ["finished", "Last finished"],
];
const AGES = [
  ["", "Any time"],
  ["1h", "Past hour"],
  ["24h", "Past day"],
  ["168h", "Past week"],
  ["720h", "Past 30 days"],
];
const shortName = ["Name", (job) => nameCell(job, job.namespace), "name"];

export const jobs = list({
  title: "Jobs",
  text: "Everything that runs or has run, also after Kubernetes has forgotten it.",
  noun: "job",
  symbol: "list",
  hint: "slipway submit -f job.yaml",
  phases: [
    "Pending",
    "Queued",
    "Starting",
    "Running",
    "Restarting",
    "Suspended",
    "Succeeded",
    "Failed",
    "Deleted",
  ],
  columns: ["name", "phase", "story", "queue", "pods", "runTime", "created"].map(
    (name) => COLUMNS[name],
  ),
});

export const builds = list({
  title: "Builds",
  text: "Model images, built from BentoRequests.",
  noun: "build",
  symbol: "box",
  hint: "slipway submit -f bento-request.yaml",
  kind: BUILD,
  phases: ["Pending", "Running", "Succeeded", "Failed", "Deleted"],
  columns: [
    shortName,
    COLUMNS.phase,
    ["Step", (job) => job.reason || NONE],
    COLUMNS.story,
    COLUMNS.runTime,
    COLUMNS.created,
  ],
});

export const services = list({
  title: "Ray services",
  text: "Ray Serve applications, and the clusters that keep them up.",
  noun: "Ray service",
  symbol: "network",
  hint: "slipway submit -f ray-service.yaml",
  kind: SERVICE,
  phases: [
    "Pending",
    "Starting",
    "Running",
    "Upgrading",
    "Degraded",
    "Suspended",
    "Failed",
    "Deleted",
  ],
  columns: [
    shortName,
    COLUMNS.phase,
    COLUMNS.story,
    COLUMNS.pods,
    COLUMNS.resources,
    COLUMNS.created,
  ],
});

function list(shape) {
  const frame = (context) => [heading(shape.title, shape.text), filters(shape, context)];
  return {
    title: () => shape.title,
    frame,
    load({ namespace, query }) {
      const { name, labelSelector, queue, phase, sort, pageToken, kind = shape.kind } = query;
      const hours = parseFloat(query.within);
      const createdAfter = hours ? new Date(Date.now() - hours * 3600_000).toJSON() : null;
      const chosen = { namespace, name, labelSelector, queue, phase, kind, createdAfter };
      return get("jobs", { ...chosen, sort, pageToken, pageSize: PAGE_SIZE });
    },
    view: (page, context) => [
      frame(context),
      h(
        ".card",
        page.items.length
          ? [table(shape.columns, page.items), pager(shape, page, context)]
          : nothing(shape, context),
      ),
    ],
  };
}

function filters({ kind, phases }, { query, viewer }) {
  const apply = (event) => {
    event.preventDefault();
    const fields = [...new FormData(event.currentTarget)].map(([name, value]) => [
      name,
      value.trim(),
    ]);
    go(linkWith(Object.fromEntries(fields)));
  };
  const input = (name, label, placeholder = label) =>
    h("input", {
      name,
      "aria-label": label,
      placeholder,
      value: query[name] ?? "",
      spellcheck: "false",
      autocomplete: "off",
    });
  // A link may hold a value that is not on offer, and the control must not hide that it applies.
  const menu = (name, label, options) => {
    const isKnown = options.some(([value]) => value === (query[name] ?? ""));
    return select(
      { name, "aria-label": label },
      isKnown ? options : [...options, [query[name], query[name]]],
      query[name],
    );
  };
  const anyOr = (any, names) => [["", any], ...[...new Set(names)].map((name) => [name, name])];
  return h(
    "form.filters",
    { role: "search", onsubmit: apply, onchange: apply },
    input("name", "Name", "Exact name"),
    input("labelSelector", "Labels", "Labels: team=vision"),
    !kind && input("queue", "Queue"),
    menu("phase", "Phase", anyOr("Any phase", phases)),
    !kind && menu("kind", "Kind", anyOr("Any kind", viewer.kinds.map(({ kind }) => kind).sort())),
    menu("within", "Created", AGES),
    menu("sort", "Order", SORTS),
    h("button", { hidden: true }, "Apply"),
  );
}

function pager({ noun }, { items, nextPageToken }, { query }) {
  return h(
    ".pager",
    h(
      "span.muted",
      count(items.length, noun),
      (nextPageToken || query.pageToken) && " on this page",
    ),
    h(
      ".actions",
      query.pageToken && h("a.button", { href: linkWith({}) }, "First page"),
      nextPageToken &&
        h(
          "a.button",
          { href: linkWith({ pageToken: nextPageToken }), onclick: () => scrollTo(0, 0) },
          "Next page",
        ),
    ),
  );
}

function nothing({ noun, symbol, hint }, { query, namespace }) {
  if ([...FILTERS, "pageToken"].some((name) => query[name]) || query.sort === "finished") {
    const clear = h("a.button", { href: linkTo(currentRoute().path) }, "Clear filters");
    return empty("search", `No ${noun} matches`, "Try fewer filters, or another namespace.", clear);
  }
  const title = `No ${noun}s ${namespace ? `in ${namespace}` : "yet"}`;
  return empty(symbol, title, "Submit one, and it appears here at once.", h("code.command", hint));
}
