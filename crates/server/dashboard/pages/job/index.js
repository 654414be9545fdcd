// One job: its heading, what can be done to it, and its tabs.

import { get } from "../../api.js";
import { h } from "../../dom.js";
import { SECTIONS } from "../../keys.js";
import { kindOf } from "../../parts/jobs.js";
import { badge, switcher, time } from "../../parts/widgets.js";
import { jobLink, linkTo } from "../../route.js";
import { actions } from "./actions.js";
import { logs, scrollLog } from "./logs.js";
import { manifest } from "./manifest.js";
import { summary } from "./summary.js";

const TABS = [summary, logs, manifest];

/** The section that lists jobs of this kind. */
const sectionOf = (kind) => SECTIONS.find(({ category }) => category === (kind?.category ?? "job"));

export const job = {
  title: (data) => data?.job.name ?? "Job",
  section: (data) => sectionOf(data?.kind).path,
  drawn: scrollLog,
  async load({ uid, query, viewer }) {
    const tab = TABS.find(({ id }) => id === query.tab) ?? summary;
    const job = await get(`jobs/${uid}`);
    return { job, kind: kindOf(job, viewer), tab, content: await tab.load(job, query) };
  },
  view({ job, kind, tab, content }, { refresh, query }) {
    const { path: list, name: listName } = sectionOf(kind);
    const choices = TABS.map((each) => [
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
            job.deletedAt && " · gone from Kubernetes, kept in history",
          ),
        ),
        actions(job, kind, refresh),
      ),
      switcher("tabs", "Views of the job", choices),
      h(".stack", { key: tab.name }, tab.view(job, content, query)),
    ];
  },
};
