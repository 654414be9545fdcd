// What led to an image or a piece of work: a chain back to the code and who submitted it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { dateTime, shortDigest } from "../format.js";
import { codeDownload } from "../parts/artifacts.js";
import { icon } from "../parts/icons.js";
import { kindOf } from "../parts/jobs.js";
import { empty } from "../parts/states.js";
import { badge, facts, heading } from "../parts/widgets.js";
import { jobLink } from "../route.js";

const SYMBOLS = { build: "box", service: "network", cluster: "node" };

const frame = ({ query }) => heading("Lineage", query.image && h("code", shortDigest(query.image)));

export const lineage = {
  title: () => "Lineage",
  section: () => "builds",
  frame,
  load: ({ namespace, query }) => get("lineage", { namespace, image: query.image }),
  view: (found, context) => [frame(context), chain(found, context.viewer)],
};

export function chain({ steps, incomplete }, viewer) {
  if (!steps.length)
    return h(".card", empty("search", "No build that you may see made this image"));
  const category = (step) => kindOf(step.job, viewer)?.category;
  const link = (step, at) => {
    const isByImage =
      at > 0 && category(steps[at - 1]) !== "build" && runsImage(steps[at - 1].job, step);
    return h(
      "li",
      { key: step.job.uid },
      at > 0 && h(".relation.muted", isByImage ? "runs the image of" : "came after"),
      stepCard(step, SYMBOLS[category(step)] ?? "code"),
    );
  };
  const hint =
    "Nothing is known to have come before it. Work names what it follows with slipway.dev/after.";
  return h(
    "ol.chain",
    { "aria-label": "Lineage" },
    steps.map(link),
    incomplete &&
      h(
        "li",
        h(".relation.muted", "came after work that you may not see, or that history no longer has"),
      ),
    !incomplete && steps.length === 1 && h("li.muted.chain-note", hint),
  );
}

/** Whether `work` names the image of a build's run, by its digest or by its tag. */
function runsImage({ after, details: { image } }, { job, run }) {
  if (!image || !run?.image) return false;
  const [tagged, digest] = run.image.split("@");
  // Only its image can have led to a build that it did not come after.
  return after?.uid !== job.uid || image === tagged || image.endsWith(`@${digest}`);
}

function stepCard({ job, run }, symbol) {
  const image = run?.image ?? job.details.image;
  const finishedAt = run?.finishedAt ?? job.finishedAt;
  return h(
    ".card.step",
    h(".emblem", icon(symbol)),
    h(
      "",
      h(
        ".title",
        h("a.row-link", { href: jobLink(job.uid) }, job.name),
        badge(run?.phase ?? job.phase),
      ),
      h(
        "small.muted",
        `${job.namespace} · ${job.kind}`,
        job.deletedAt && " · deleted, kept in history",
      ),
      facts([
        ["Submitted by", job.submitter],
        [finishedAt ? "Finished" : "Created", dateTime(finishedAt ?? job.createdAt)],
        ["Bento", run?.bentoTag],
        ["Code", codeDownload(job)],
        ["Image", image && h("code", image)],
      ]),
    ),
  );
}
