// One job: its heading, what can be done to it, and its tabs.

import { get } from "../../api.js";
import { h } from "../../dom.js";
import { SECTIONS } from "../../keys.js";
import { kindOf } from "../../parts/jobs.js";
import { loading } from "../../parts/states.js";
import { badge, switcher, time } from "../../parts/widgets.js";
import { jobLink, linkTo } from "../../route.js";
import { chain } from "../lineage.js";
import { actions } from "./actions.js";
import { scrollLog } from "./log-viewer.js";
import { logs } from "./logs.js";
import { manifest } from "./manifest.js";
import { summary } from "./summary.js";

const lineage = {
  id: "lineage",
  name: "Lineage",
  load: ({ job }) => get(`jobs/${job.uid}/lineage`),
  view: (_, found, { viewer }) => chain(found, viewer),
};

/** Each has `load(subject, query)` and `view(subject, content, context)`. */
const TABS = [summary, logs, lineage, manifest];

const tabOf = (query) => TABS.find(({ id }) => id === query.tab) ?? summary;

/** The section that lists jobs of this kind. */
const sectionOf = (kind) => SECTIONS.find(({ category }) => category === (kind?.category ?? "job"));

export const job = {
  title: (data) => data?.job.name ?? "Job",
  section: (data) => sectionOf(data?.kind).path,
  drawn: scrollLog,
  /** The heading stays while another tab loads. */
  lasting: ({ job, kind, rights }) => ({ job, kind, rights }),
  async load({ uid, query, viewer }) {
    const [job, rights] = await Promise.all([get(`jobs/${uid}`), get(`jobs/${uid}/rights`)]);
    const subject = { job, rights, kind: kindOf(job, viewer) };
    return { ...subject, content: await tabOf(query).load(subject, query) };
  },
  view({ content, ...subject }, context) {
    const { job, kind, rights } = subject;
    const tab = tabOf(context.query);
    const { path: list, name: listName } = sectionOf(kind);
    const offered = TABS.filter((each) => each !== logs || rights.logs || each === tab);
    const choices = offered.map((each) => [
      each.name,
      jobLink(job.uid, { tab: each.id }),
      each === tab,
    ]);
    return [
      h(
        "nav.crumbs",
        { "aria-label": "Breadcrumbs" },
        h("a", { href: linkTo(list) }, listName),
        h("a", { href: linkTo(list, { namespace: job.namespace }) }, job.namespace),
      ),
      h(
        ".heading",
        h(
          "",
          h(".title", h("h1", job.name), badge(job.phase)),
          h(
            "p.muted",
            `${job.kind} · created `,
            time(job.createdAt),
            job.submitter && ` by ${job.submitter.replace(/^system:serviceaccount:/, "")}`,
            job.deletedAt && " · gone from Kubernetes, kept in history",
          ),
        ),
        actions(job, kind, rights, context.refresh),
      ),
      switcher("tabs", "Views of the job", choices),
      h(".stack", { key: tab.name }, content ? tab.view(subject, content, context) : loading()),
    ];
  },
};
