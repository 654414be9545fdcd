// The list of all jobs, and one for each other category of kinds. They differ in their columns.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { isImage } from "../parts/artifacts.js";
import { COLUMNS, nameCell } from "../parts/jobs.js";
import { empty } from "../parts/states.js";
import { heading, NONE, select, table } from "../parts/widgets.js";
import { currentRoute, go, linkTo, linkWith } from "../route.js";

const PAGE_SIZE = 50;
const FILTERS = ["search", "name", "labelSelector", "queue", "phase", "kind", "within"];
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
  columns: ["name", "phase", "detail", "queue", "pods", "runTime", "created"].map(
    (name) => COLUMNS[name],
  ),
});

export const builds = list({
  title: "Builds",
  text: "Model images, built from BentoRequests.",
  noun: "build",
  symbol: "box",
  hint: "slipway submit -f bento-request.yaml",
  category: "build",
  phases: ["Pending", "Running", "Succeeded", "Failed", "Deleted"],
  columns: [
    shortName,
    COLUMNS.phase,
    ["Step", (job) => job.reason || NONE],
    COLUMNS.detail,
    COLUMNS.runTime,
    COLUMNS.created,
  ],
});

const RAY_COLUMNS = [
  shortName,
  COLUMNS.phase,
  COLUMNS.detail,
  COLUMNS.pods,
  COLUMNS.resources,
  COLUMNS.created,
];

export const services = list({
  title: "Ray services",
  text: "Ray Serve applications, and the clusters that keep them up.",
  noun: "Ray service",
  symbol: "network",
  hint: "slipway submit -f ray-service.yaml",
  category: "service",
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
  columns: RAY_COLUMNS,
});

export const clusters = list({
  title: "Ray clusters",
  text: "The Ray clusters that are not part of a service.",
  noun: "Ray cluster",
  symbol: "node",
  hint: "slipway submit -f ray-cluster.yaml",
  category: "cluster",
  phases: ["Pending", "Starting", "Running", "Degraded", "Suspended", "Failed", "Deleted"],
  columns: RAY_COLUMNS,
});

/** The one kind that a list shows, or nothing for the list of all jobs. */
const onlyKind = (shape, viewer) =>
  viewer.kinds.find(({ category }) => category === shape.category);

function list(shape) {
  const frame = (context) => [heading(shape.title, shape.text), filters(shape, context)];
  return {
    title: () => shape.title,
    frame,
    load({ namespace, query, viewer }) {
      const { search, name, labelSelector, queue, phase, sort, pageToken } = query;
      const kind = query.kind ?? onlyKind(shape, viewer)?.kind;
      const hours = parseFloat(query.within);
      const createdAfter = hours ? new Date(Date.now() - hours * 3600_000).toJSON() : null;
      const chosen = { namespace, search, name, labelSelector, queue, phase, kind, createdAfter };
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

function filters(shape, { query, viewer }) {
  const kind = onlyKind(shape, viewer);
  const apply = (event) => {
    event.preventDefault();
    const fields = [...new FormData(event.currentTarget)].map(([name, value]) => [
      name,
      value.trim(),
    ]);
    const chosen = Object.fromEntries(fields);
    go(isImage(chosen.search) ? linkTo("lineage", { image: chosen.search }) : linkWith(chosen));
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
    input("search", "Search", "Part of a name, or an image digest"),
    query.name && input("name", "Exact name"),
    input("labelSelector", "Labels", "Labels: team=vision"),
    (!kind || kind.canQueue) && input("queue", "Queue"),
    menu("phase", "Phase", anyOr("Any phase", shape.phases)),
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
