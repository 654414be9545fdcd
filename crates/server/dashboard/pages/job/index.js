// One job: its heading, what can be done to it, and its tabs.

import { get } from "../../api.js";
import { h } from "../../dom.js";
import { BUILD, SERVICE } from "../../parts/jobs.js";
import { badge, switcher, time } from "../../parts/widgets.js";
import { jobLink, linkTo } from "../../route.js";
import { actions } from "./actions.js";
import { logs, scrollLog } from "./logs.js";
import { manifest } from "./manifest.js";
import { summary } from "./summary.js";

const TABS = [summary, logs, manifest];

const listOf = (job) =>
  ({ [BUILD]: ["builds", "Builds"], [SERVICE]: ["services", "Ray services"] })[job?.kind] ?? [
    "jobs",
    "Jobs",
  ];

export const job = {
  title: (data) => data?.job.name ?? "Job",
  section: (data) => listOf(data?.job)[0],
  drawn: scrollLog,
  async load({ uid, query }) {
    const tab = TABS.find(({ id }) => id === query.tab) ?? summary;
    const job = await get(`jobs/${uid}`);
    return { job, tab, content: await tab.load(job, query) };
  },
  view({ job, tab, content }, { refresh, query }) {
    const [list, listName] = listOf(job);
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
        actions(job, refresh),
      ),
      switcher("tabs", "Views of the job", choices),
      h(".stack", { key: tab.name }, tab.view(job, content, query)),
    ];
  },
};
